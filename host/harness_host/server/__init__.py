"""The host itself, over JSON-RPC on stdin and stdout."""

from harness_host.server._lifetime import serve_stdio
from harness_host.server._messages import METHODS

__all__ = ["METHODS", "serve_stdio"]
