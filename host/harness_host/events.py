"""A turn's events, so that a program needs only `harness_host`."""

from harness_protocol.events import *  # noqa: F403
from harness_protocol.events import __all__ as __all__
