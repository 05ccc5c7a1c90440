"""The checks and repairs behind `harness-host doctor`. They use the same code as a turn."""

from harness_host.doctor._checks import examine
from harness_host.doctor._finding import Finding
from harness_host.doctor._fix import Fix, fix_config

__all__ = ["Finding", "Fix", "examine", "fix_config"]
