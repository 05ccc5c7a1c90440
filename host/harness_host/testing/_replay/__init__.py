"""Playing a recording through the real adapter, with no program, key or network."""

from harness_host.testing._replay._replay import Replay

__all__ = ["Replay"]
