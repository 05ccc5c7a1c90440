"""`Origin`, which tells when something that a child was started from has changed."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from harness_protocol._kit.files import file_version
from harness_protocol.transport._child import inherited_environment

_SCRIPTS = (".py", ".pyz", ".js", ".mjs", ".cjs", ".ts", ".rb", ".sh", ".jar")


class Origin:
    """What a long-lived child read when it started, and will not read again.

    From the outset that is its program, the script that the program runs, its working folder and
    the variables that it inherits. An adapter adds the rest, such as a login or a settings file,
    before the child starts.
    """

    def __init__(self, command: Sequence[str], env: Mapping[str, str], cwd: str | None) -> None:
        self._readings: list[tuple[Callable[[], object], object]] = []
        self.add(inherited_environment)
        # A relative path means the same file even if the host changes its own folder later.
        locate = partial(os.path.join, cwd or os.curdir)
        program = os.path.abspath(locate(command[0])) if os.sep in command[0] else command[0]
        self.add(lambda: file_version(shutil.which(program, path=env.get("PATH")) or program))
        if script := next((word for word in command[1:] if word.endswith(_SCRIPTS)), None):
            self.add_file(os.path.abspath(locate(script)))
        if cwd is not None:
            self.add(lambda: file_version(cwd)[:2])  # The same folder, whatever it holds now.

    def add(self, read: Callable[[], object]) -> None:
        """Depend on what `read` returns. It runs before each turn, so it must be quick."""
        self._readings.append((read, read()))

    def add_file(self, path: str | os.PathLike[str]) -> None:
        """Depend on a file, or on its absence."""
        self.add(partial(file_version, path))

    def has_changed(self) -> bool:
        return any(read() != first for read, first in self._readings)
