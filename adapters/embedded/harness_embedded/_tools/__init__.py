"""The embedded runtime's native tools, and the `Toolbox` that runs a model's tool calls."""

from harness_embedded._tools._toolbox import Toolbox

__all__ = ["Toolbox"]
