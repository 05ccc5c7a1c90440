"""The `harness-host` command."""

from harness_host.cli._main import main

__all__ = ["main"]
