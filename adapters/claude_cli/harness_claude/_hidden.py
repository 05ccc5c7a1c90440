"""Keeping the CLI's file tools out of the host's state directory, which holds every session.

The CLI's own deny rules would not do. They allow no exception, and the CLI has the model read its
large tool results back from the thread's folder, which is in that directory.

The file tools also run outside the sandbox, so with one they are kept from the keys that it hides.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from harness_claude._launch import Launch
from harness_claude._tools import our_name, subject
from harness_claude._wire import Json, ToolRequest
from harness_protocol import HarnessContext

_SEARCHES = ("Glob", "Grep")
# The CLI splits a glob at white space and commas, and ripgrep gives the others a meaning.
_SPECIAL_IN_GLOB = re.compile(r"[\s\ufeff,*?\[\]{}\\]+")


class HiddenState:
    """Judges the paths of one attempt's calls. `own` is its thread's folder, which it may read."""

    def __init__(self, context: HarnessContext, launch: Launch, own: Path) -> None:
        self._states, self._harnesses = context.state_dirs, context.state_dir.parent
        self._launch, self._workspace, self._own = launch, launch.workspace, own
        self._keys = (*launch.sandbox.keys, "/proc") if launch.sandbox else ()

    def forbids(self, request: ToolRequest) -> bool:
        """Whether the call names a file, or a folder to search, that is hidden."""
        name = our_name(request.tool_name)
        if name not in ("read", "apply_patch"):
            return False
        return self._hides(self._target(request), reading=name == "read")

    def narrowed(self, request: ToolRequest) -> Json | None:
        """New arguments for a Grep of a folder that holds hidden paths, to leave those out."""
        if request.tool_name != "Grep":
            return None
        target, hidden = self._target(request), (*map(str, self._states), *self._keys)
        if not (ways := [parts for path in hidden if (parts := _way_down(target, path))]):
            return None
        # Of ripgrep's globs the last one wins, and a leading slash stands for the searched folder.
        exclusions = ("!/" + _SPECIAL_IN_GLOB.sub("*", "/".join(parts)) for parts in ways)
        given = request.tool_input.get("glob") or ""
        return request.tool_input | {"glob": f"{given} {' '.join(exclusions)}".lstrip()}

    def filtered(self, request: ToolRequest) -> Json | None:
        """A Glob's result without the hidden files, if it had any. Glob takes no exclusion."""
        found = request.tool_response["filenames"]
        shown = [f for f in found if not self._hides(self._absolute(f, request), reading=True)]
        if shown == found:
            return None
        counts = {"numFiles": len(shown), "totalMatches": len(shown)}
        return {**request.tool_response, "filenames": shown, **counts}

    def _target(self, request: ToolRequest) -> str:
        tool, arguments = request.tool_name, request.tool_input
        given = str(arguments.get("path") or "") if tool in _SEARCHES else subject(tool, arguments)
        return self._absolute(given, request)

    def _absolute(self, path: str, request: ToolRequest) -> str:
        """The path as the CLI reads it."""
        path = path.strip().strip("\ufeff")
        if path == "~" or path.startswith("~/"):
            path = os.path.expanduser(path)
        return os.path.normpath(os.path.join(request.cwd or self._workspace, path))

    def _hides(self, path: str, *, reading: bool) -> bool:
        if any(_way_down(key, path) is not None for key in self._keys):
            return True
        return any(self._is_in(state, path, reading=reading) for state in self._states)

    def _is_in(self, state: Path, path: str, *, reading: bool) -> bool:
        if _way_down(state, path) is None:
            return False
        if _way_down(self._harnesses, path) is not None:
            return not (reading and _way_down(self._own, path) is not None)
        given = (self._workspace, *self._launch.writable)
        given += self._launch.readable if reading else ()
        inside = (folder for folder in given if _way_down(state, folder))
        return all(_way_down(folder, path) is None for folder in inside)


def _way_down(folder: str | Path, path: str | Path) -> tuple[str, ...] | None:
    """The names that lead from the folder down to the path, or None if it is not in there.

    This compares the folders themselves, since links, mounts and a file system that ignores case
    all give one folder several names.
    """
    real = Path(os.path.realpath(path))
    for ancestor in (real, *real.parents):
        with suppress(OSError):
            if ancestor.samefile(folder):
                return real.relative_to(ancestor).parts
    return None
