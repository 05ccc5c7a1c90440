"""What hooks are given and may return, so that a program needs only `harness_host`."""

from harness_protocol.hooks import *  # noqa: F403
from harness_protocol.hooks import __all__ as __all__
