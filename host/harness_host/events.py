"""A turn's events, so that a program needs only `harness_host`."""

from harness_protocol.events import *  # noqa: F403
