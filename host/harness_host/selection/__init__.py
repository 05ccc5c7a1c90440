"""Deciding which provider serves a model and which runtime runs it. It starts no process."""
