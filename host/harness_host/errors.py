"""The error tree, so that a program needs only `harness_host`."""

from harness_protocol.errors import *  # noqa: F403
