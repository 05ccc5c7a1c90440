"""`Folders`, the rules for where one attempt may read and write."""

import sys
from functools import cached_property
from pathlib import Path

import harness_protocol
from harness_embedded._private import is_among, is_host_state, real_path
from harness_protocol import Attempt, HarnessContext, find_skills
from harness_protocol.transport import key_files

# In the host's process, this holds the host's environment and memory.
_PROCESSES = Path("/proc")


class Refused(Exception):
    """The call is not allowed. The message tells the model why."""


class Folders:
    """The real paths of an attempt's folders. Making and using one reads the disk, so it blocks.

    `writable` starts with the workspace, and is subject to `access`. `readable` has the further
    folders that may only be read. The `given` ones may lie inside the state directory.
    """

    def __init__(self, attempt: Attempt, context: HarnessContext) -> None:
        self.access, self._is_sandboxed, self._context = attempt.access, attempt.os_sandbox, context
        self.state_dir = context.host_state_dir and real_path(context.host_state_dir)
        self._state_dirs = list(map(real_path, context.state_dirs))
        self.workspace = real_path(attempt.workspace)
        self.writable = [self.workspace, *map(real_path, attempt.writable)]
        # A folder of skills often holds only links to them.
        self.skills = list(dict.fromkeys(map(real_path, find_skills(attempt.skills))))
        self.readable = [*map(real_path, (*attempt.readable, *attempt.skills)), *self.skills]
        # An agent may have replaced a folder with a link that leads to the runtimes' threads.
        threads, more = real_path(context.state_dir.parent), (*self.writable, *self.readable)
        self.given = [self.workspace, *(path for path in more if not path.is_relative_to(threads))]

    @cached_property
    def key_files(self) -> list[Path]:
        return key_files(self._context.private_files)

    @cached_property
    def host_code(self) -> list[Path]:
        """The host's own programs that lie inside a writable folder, such as a project's `.venv`.

        They start each sandbox, so an agent that could change them could leave it.
        """
        packages = (Path(file).parent for file in (harness_protocol.__file__, __file__))
        places = map(real_path, (Path(sys.prefix), Path(sys.base_prefix), *packages))
        return [place for place in places if any(root in place.parents for root in self.writable)]

    def is_state(self, path: Path) -> bool:
        return any(is_host_state(path, state, self.given) for state in self._state_dirs)

    def resolve(self, given: str | Path, *, to_write: bool = False) -> Path:
        """The real path of a file that may be used. Raises `Refused` or `ValueError` otherwise."""
        path = real_path(self.workspace / given)
        roots = [root for root in self.writable if path.is_relative_to(root)]
        if not roots and not any(map(path.is_relative_to, self.readable)):
            raise Refused(f"{given} is outside the workspace.")
        # At a loop, `realpath` gives up, and leaves the links after it unresolved.
        if any(part.is_symlink() for part in (path, *path.parents)):
            raise ValueError(f"{given} has a symbolic link that cannot be resolved.")
        if self.is_state(path) or path.is_relative_to(_PROCESSES):
            raise Refused(f"{given} is part of the host's state, which tools may not use.")
        if self._is_sandboxed:
            self.refuse_key_file(given, path)
        if to_write:
            self._check_write(given, path, roots)
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise ValueError(f"{given} is not a regular file.")
        return path

    def refuse_key_file(self, given: str | Path, path: Path) -> None:
        if is_among(path, self.key_files):
            raise Refused(f"{given} is a config, a login or a record, which may hold a key.")

    def _check_write(self, given: str | Path, path: Path, roots: list[Path]) -> None:
        if not roots:
            raise Refused(f"{given} may only be read.")
        if self.access == "full":
            return
        # Git runs what its hooks and config name, which would be a way to run code unasked.
        if ".git" in (part.lower() for part in path.relative_to(max(roots)).parts):
            raise Refused("Changing .git needs full access.")
        if self._is_sandboxed and is_among(path, self.host_code):
            raise Refused(f"{given} is part of the host's own program; that needs full access.")
