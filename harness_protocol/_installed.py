"""Whether a program is there to be run. Nothing here starts one."""

import shutil
from collections.abc import Mapping

from harness_protocol._attempt import Route
from harness_protocol._context import HarnessSettings
from harness_protocol._harness import Support


def is_installed(program: str, env: Mapping[str, str]) -> bool:
    """Whether a child with these extra variables would find the program."""
    return shutil.which(program, path=env.get("PATH")) is not None


def configured_support(
    id: str, settings: HarnessSettings, route: Route, *, pinned: bool
) -> Support:
    """The answer of a harness with a `kind`. One that names no provider takes any that pins it."""
    if route.provider not in settings.providers and (settings.providers or not pinned):
        return Support(False, reason=f"harnesses.{id}.providers lacks {route.provider}")
    missing = None
    if not is_installed(program := settings.command[0], settings.env):
        missing = f"{program} is not an executable; install it, or correct harnesses.{id}.command"
    return Support(True, settings.priority, f"serves {route.provider}", missing)
