"""Helpers that the host and harnesses both use. `harness_protocol` exports the public ones."""
