"""The host's side of a launcher. `harness_host._adapter` is the far side.

- `_harness` takes the place of a harness that has a launcher.
- `_connection` is one run of the launcher, and `_visit` is one attempt's use of that.
- `messages` are what the two sides add to Harness Protocol 1.
"""

from harness_host._launcher._harness import LaunchedHarness, use_launchers
from harness_host._launcher._visit import FarChanges, Visit

__all__ = ["FarChanges", "LaunchedHarness", "Visit", "use_launchers"]
