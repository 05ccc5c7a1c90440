"""`harness-host adapter`: one runtime, served on stdin and stdout. It is a launcher's far side."""

from harness_host._adapter._process import serve_adapter

__all__ = ["serve_adapter"]
