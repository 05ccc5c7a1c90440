"""The runtime's own tools, and the running of a reply's calls."""

from harness_embedded._tools._toolbox import Toolbox

__all__ = ["Toolbox"]
