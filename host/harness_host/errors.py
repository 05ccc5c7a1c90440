"""The error tree, so that a program needs only `harness_host`."""

from harness_protocol.errors import *  # noqa: F403
from harness_protocol.errors import __all__ as __all__
