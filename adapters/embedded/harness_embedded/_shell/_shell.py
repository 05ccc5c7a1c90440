"""`Shell`, which runs one attempt's commands, and the checks that come before the first."""

import marshal
import os
import platform
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import IO

import anyio

from harness_embedded._folders import Folders
from harness_embedded._private import real_path
from harness_embedded._shell._mounts import mount_arguments
from harness_embedded._shell._seccomp import MACHINES, seccomp_filter
from harness_protocol import Attempt, run_in_thread
from harness_protocol.errors import CrashedError, SelectionError
from harness_protocol.transport import Child, Watchdog, inherited_environment, sandbox_problem

_LAUNCHER = os.path.join(os.path.dirname(__file__), "_launcher.py")
_ARGUMENTS_FD, _FILTER_FD = 20, 21
# Under root, a sandbox would keep the capabilities with which a command can undo its mounts.
_ISOLATION = ("--unshare-all", "--cap-drop", "ALL", "--new-session", "--die-with-parent")
_TRIAL_SECONDS = 30


class Shell:
    """Runs commands in the workspace, with no input. Whatever a command starts ends with it."""

    def __init__(self, attempt: Attempt, folders: Folders, watchdog: Watchdog | None) -> None:
        self._attempt, self._folders, self._watchdog = attempt, folders, watchdog
        self.is_sandboxed = attempt.os_sandbox
        self._has_network = attempt.access == "full" if attempt.network is None else attempt.network

    @property
    def limits(self) -> str:
        """What the model should know of the sandbox, if there is one."""
        if not self.is_sandboxed:
            return ""
        network = "with" if self._has_network else "without"
        text = f"It runs in a sandbox at your access level, {network} the network."
        return text if self._attempt.access == "full" else f"{text} Each command has its own /tmp."

    async def run(self, command: str, on_output: Callable[[bytes], None]) -> int | None:
        """Returns the exit code. Cancelling kills the command.

        Raises `CrashedError`, `OSError` or `ValueError` if it cannot be started.
        """
        if "\0" in command:
            raise ValueError("A command cannot hold a NUL character.")
        launch = await run_in_thread(self._launch, command, abandon_on_cancel=True)
        child = Child(
            [sys.executable, "-IS", _LAUNCHER],
            env={},
            cwd=self._attempt.workspace,
            watchdog=self._watchdog,
        )
        with child.stdin, child.stdout:
            async with anyio.create_task_group() as group:
                group.start_soon(_write, child.stdin, launch)
                group.start_soon(_read, child.stdout, on_output)
                await child.watch()
        on_output(child.stderr_tail.encode())
        return child.status

    def sandbox_path(self) -> str:
        """The host's PATH without the folders in which a command could plant its own `bwrap`."""
        return os.pathsep.join(
            entry
            for entry in os.get_exec_path()
            if os.path.isabs(entry)
            and not any(map(real_path(entry).is_relative_to, self._plantable()))
        )

    def _plantable(self) -> list[os.PathLike[str]]:
        # A service often has the root as its workspace, only because that is where it started.
        return [root for root in self._folders.writable if root != root.parent]

    def _launch(self, command: str) -> bytes:
        """The launcher's input."""
        env = inherited_environment()
        if not self.is_sandboxed:
            argv = [shutil.which("bash") or "/bin/sh", "-c", command]
            return marshal.dumps((argv, env | self._attempt.env, {}))
        path = self.sandbox_path()
        if (bwrap := shutil.which("bwrap", path=path)) is None:
            raise ValueError("PATH has no bwrap any more, so no sandbox can start.")
        shell = shutil.which("bash", path=path) or "/bin/sh"
        argv = [bwrap, "--args", f"{_ARGUMENTS_FD}", "--", shell, "-c", command]
        options = [*_ISOLATION, *mount_arguments(self._folders), "--seccomp", f"{_FILTER_FD}"]
        options += ("--chdir", str(self._folders.workspace))
        if self._has_network:
            options.append("--share-net")
        else:  # A proxy is of no use then, and its URL can hold a password.
            env = {name: value for name, value in env.items() if "_PROXY" not in name.upper()}
        # As arguments, the variables cannot change how bubblewrap itself is loaded.
        for name, value in (env | self._attempt.env).items():
            options += ("--setenv", name, value)
        files = {
            _ARGUMENTS_FD: b"".join(os.fsencode(option) + b"\0" for option in options),
            _FILTER_FD: seccomp_filter(platform.machine()),
        }
        return marshal.dumps((argv, {}, files))


async def open_shell(attempt: Attempt, folders: Folders, watchdog: Watchdog | None) -> Shell:
    """Raises `SelectionError` if commands could not be confined as the attempt asks."""
    shell = Shell(attempt, folders, watchdog)
    if attempt.os_sandbox:
        if problem := await _trial(shell):
            # The general check knows the remedy, and the trial knows of this attempt's folders.
            problem = await sandbox_problem_here(shell.sandbox_path()) or problem
            raise SelectionError(f"runtime embedded cannot honour os_sandbox: {problem}")
    elif attempt.network is False:
        raise SelectionError(
            "runtime embedded can keep commands off the network only in a sandbox; "
            "set os_sandbox, or leave network out"
        )
    return shell


async def sandbox_problem_here(path: str | None = None) -> str | None:
    """Why no sandbox can start on this machine, and what to do about it. None if one can."""
    if sys.platform != "linux" or platform.machine() not in MACHINES:
        return f"its sandbox needs Linux on {' or '.join(MACHINES)}; pin another runtime"
    return await sandbox_problem(path=path)


async def _trial(shell: Shell) -> str | None:
    """What goes wrong with a command that does nothing, if anything."""
    output, said = bytearray(), f"it did not start within {_TRIAL_SECONDS} s"
    with anyio.move_on_after(_TRIAL_SECONDS):
        try:
            if platform.machine() in MACHINES and await shell.run(":", output.extend) == 0:
                return None
            said = output.decode(errors="replace").strip()
        except (CrashedError, OSError, ValueError) as error:
            said = str(error)
    return f"a trial command failed in the sandbox ({said}); check the turn's folders and env"


async def _write(pipe: IO[bytes], data: bytes) -> None:
    os.set_blocking(pipe.fileno(), False)
    with pipe, suppress(BrokenPipeError):  # The exit code tells of a launcher that died.
        while data:
            await anyio.wait_writable(pipe)
            data = data[os.write(pipe.fileno(), data) :]


async def _read(pipe: IO[bytes], on_output: Callable[[bytes], None]) -> None:
    while True:
        await anyio.wait_readable(pipe)
        if not (data := os.read(pipe.fileno(), 1 << 16)):
            return
        on_output(data)
