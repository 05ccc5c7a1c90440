"""Checking a set-up by the code that a turn uses, and bringing its config up to date."""

from harness_host.doctor._checks import examine
from harness_host.doctor._finding import Finding
from harness_host.doctor._fix import Fix, fix_config

__all__ = ["Finding", "Fix", "examine", "fix_config"]
