"""A snapshot of a git workspace, kept in a repository of our own.

That repository borrows the user's objects and starts from a copy of the user's index, so git reads
only the files that have changed, and writes nothing of the user's. Of the user's config it has
only a few plain settings. An agent may have written that, and git would run the filters and hooks
in it outside any sandbox. `git add` would read a submodule's config, so we use plumbing commands.

A turn waits for each command, so those that can run side by side do. The snapshot is only an index,
and becomes a tree once something is known to have changed.
"""

import os
import re
import shutil
import stat
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import anyio

from harness_host._scratch import Scratch
from harness_protocol import run_in_thread

A = TypeVar("A")
B = TypeVar("B")

MOST_FILE_BYTES = 1 << 20  # A bigger file is reported as a binary one.
MOST_PATCH_BYTES = 4 << 20  # Past this, a patch only names its files.

_CONFIG = f"""\
[core]
repositoryFormatVersion = 1
quotePath = false
compression = 1
bigFileThreshold = {MOST_FILE_BYTES}
[extensions]
objectFormat = {{}}
"""
_ANY_OWNER = ("-c", "safe.directory=*")  # The workspace may belong to another user. We only read.
_LOCATE = (
    *_ANY_OWNER,
    *("rev-parse", "--show-toplevel", "--absolute-git-dir", "--git-common-dir"),
    "--show-object-format",
)
# These say which files are ignored, and how a file relates to what the index has of it.
_KEPT_SETTING = re.compile(r"core\.(excludesfile|autocrlf|eol|filemode|symlinks|ignorecase)(\n|$)")
_CONFIG_VARIABLES = ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM")
_NO_CONFIG = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull}
_NEXT_FILE = re.compile(rb"^(?=diff --git )", re.MULTILINE)


class GitError(Exception):
    """Why there is no snapshot or no diff."""


@contextmanager
def within(seconds: float) -> Iterator[None]:
    """Raise `GitError` if the block takes longer than this, or cannot use a file."""
    try:
        with anyio.fail_after(seconds):
            yield
    except TimeoutError:
        raise GitError(f"git took over {seconds:g} s; add big folders to .gitignore") from None
    except OSError as error:
        raise GitError(str(error)) from None
    except ExceptionGroup:  # From the task that was writing to git.
        raise GitError("git ended before it had read its input") from None


class Snapshot:
    """The files of a workspace that git does not ignore, as they were at `take`."""

    def __init__(
        self, workspace: str, top: str, state_dirs: Sequence[Path], flags: Sequence[str]
    ) -> None:
        self._workspace, self._top, self._flags = os.path.realpath(workspace), top, flags
        self._hidden = tuple(os.path.join(os.path.realpath(each), "") for each in state_dirs)
        # An agent in a sandbox may write in the temp directory, but not in the state directory.
        self._scratch = Scratch(state_dirs[0] / "scratch")
        self._home, self._stand_ins = self._scratch.path, self._scratch.path / "stand-ins"

    @staticmethod
    async def take(workspace: str, state_dirs: Sequence[Path]) -> "Snapshot":
        """The `state_dirs` are left out. The first is our own, and gets the repository."""
        located, flags = await _side_by_side(
            partial(_git, _LOCATE, workspace, _NO_CONFIG), partial(_kept_settings, workspace)
        )
        if len(found := os.fsdecode(located).splitlines()) != 4:
            raise GitError("the repository's path has a line break in it")
        top, own, common, hashing = found
        snapshot = await run_in_thread(Snapshot, workspace, top, state_dirs, flags)
        try:
            await run_in_thread(snapshot._borrow, Path(own), Path(workspace, common), hashing)
            if listed := await snapshot._list_changed():
                await snapshot._update_index(listed)
        except BaseException:
            with anyio.CancelScope(shield=True):
                await run_in_thread(snapshot.close)
            raise
        return snapshot

    async def diff(self) -> str:
        """What has changed since, with paths relative to the workspace."""
        if not (listed := await self._list_changed()):
            return ""
        await run_in_thread(self._copy_index, before := "index-before")
        tree, _ = await _side_by_side(
            partial(self._run, "write-tree", "--missing-ok", index=before),
            partial(self._update_index, listed),
        )
        compare = ("diff-index", "--cached", "--patch", "--relative", tree.decode().strip())
        patch = await self._run(*compare)
        return b"".join(_shortened(patch)).decode(errors="replace")

    def close(self) -> None:
        """Remove our repository. This blocks."""
        self._scratch.close()

    def _borrow(self, own: Path, common: Path, hashing: str) -> None:
        for folder in ("refs", "info", "objects/info"):
            (self._home / folder).mkdir(parents=True)
        (self._home / "HEAD").write_text("ref: refs/heads/main\n")
        (self._home / "config").write_text(_CONFIG.format(hashing))
        (self._home / "objects/info/alternates").write_bytes(bytes(common.resolve() / "objects"))
        # Git compares each file's time with that of the index, so the copy must keep it.
        copies = {file: file.name for file in (own / "index", *own.glob("sharedindex.*"))}
        for file, name in (copies | {common / "info/exclude": "info/exclude"}).items():
            if file.is_file():
                shutil.copy2(file, self._home / name)

    def _copy_index(self, name: str) -> None:
        with suppress(FileNotFoundError):  # To git, a missing index is an empty one.
            shutil.copy2(self._home / "index", self._home / name)

    async def _list_changed(self) -> bytes:
        """The paths at which the workspace differs from our index."""
        return await self._run("ls-files", "-z", "--modified", "--others", "--exclude-standard")

    async def _update_index(self, listed: bytes) -> None:
        gone, small, big = await run_in_thread(self._sort, listed)
        add = ("update-index", "-z", "--add", "--remove", "--replace", "--stdin")
        if gone:
            await self._run("update-index", "-z", "--force-remove", "--stdin", paths=gone)
        if small:
            await self._run(*add, paths=small)
        if big:
            await self._run(*add, paths=big, top=str(self._stand_ins))

    def _sort(self, listed: bytes) -> tuple[list[str], list[str], list[str]]:
        """The listed paths that git cannot store, those that it can, and those with a stand-in."""
        gone, small, big = [], [], []
        shutil.rmtree(self._stand_ins, ignore_errors=True)  # A file may have become a folder.
        for name in dict.fromkeys(os.fsdecode(listed).split("\0")[:-1]):
            path = os.path.join(self._workspace, name)
            if path.startswith(self._hidden) or _is_repository(path):
                continue
            if (found := _storable(path)) is None:
                gone.append(name)
            elif stat.S_ISLNK(found.st_mode) or (
                found.st_size <= MOST_FILE_BYTES and os.access(path, os.R_OK)
            ):
                small.append(name)
            else:  # Its size and time stand in for its content, which could take minutes to read.
                stand_in = Path(self._place_in(str(self._stand_ins)), name)
                stand_in.parent.mkdir(parents=True, exist_ok=True)
                stand_in.write_text(f"\0{found.st_size} {found.st_mtime_ns}")
                big.append(name)
        return gone, small, big

    def _place_in(self, top: str) -> str:
        return os.path.join(top, os.path.relpath(self._workspace, self._top))

    async def _run(
        self, *command: str, paths: Sequence[str] = (), top: str = "", index: str = "index"
    ) -> bytes:
        env = {**_NO_CONFIG, "GIT_DIR": str(self._home), "GIT_WORK_TREE": top or self._top}
        env["GIT_INDEX_FILE"] = str(self._home / index)
        given = os.fsencode("".join(f"{path}\0" for path in paths))
        return await _git((*self._flags, *command), self._place_in(top or self._top), env, given)


async def _side_by_side(
    first: Callable[[], Awaitable[A]], second: Callable[[], Coroutine[Any, Any, B]]
) -> tuple[A, B]:
    """The results of both. If one fails, the other is cancelled, and that failure is raised."""
    try:
        async with anyio.create_task_group() as group:
            other = group.start_soon(second)
            own = await first()
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return own, other.return_value


async def _kept_settings(workspace: str) -> list[str]:
    """The flags that give our repository the user's settings, of those that run nothing."""
    env = {name: os.environ[name] for name in _CONFIG_VARIABLES if name in os.environ}
    listed = os.fsdecode(await _git((*_ANY_OWNER, "config", "--list", "-z"), workspace, env))
    kept = filter(_KEPT_SETTING.match, listed.split("\0"))
    return [word for setting in kept for word in ("-c", setting.replace("\n", "=", 1))]


async def _git(command: Sequence[str], cwd: str, env: dict[str, str], given: bytes = b"") -> bytes:
    # With the home, git finds the user's own list of files to ignore in its default place.
    kept = {n: os.environ[n] for n in ("PATH", "HOME", "XDG_CONFIG_HOME") if n in os.environ}
    ran = await anyio.run_process(
        ("git", *command),
        input=given,
        cwd=cwd,
        env=kept | env,
        check=False,
        start_new_session=True,  # Git must not get the Ctrl-C that interrupts the turn.
    )
    if ran.returncode:
        said = ran.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise GitError(f"git failed ({said or f'exit code {ran.returncode}'})")
    return ran.stdout


def _is_repository(path: str) -> bool:
    return not os.path.islink(path) and os.path.exists(os.path.join(path, ".git"))


def _storable(path: str) -> os.stat_result | None:
    """None for a path that is gone, is behind a symbolic link, or is not a file or a link."""
    with suppress(OSError):
        mode = (found := os.lstat(path)).st_mode
        is_direct = os.path.realpath(folder := os.path.dirname(path)) == folder
        if is_direct and (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
            return found
    return None


def _shortened(patch: bytes) -> Iterator[bytes]:
    room = MOST_PATCH_BYTES
    for of_file in _NEXT_FILE.split(patch):
        if len(of_file) > room:
            of_file = of_file.partition(b"\n--- ")[0].rstrip(b"\n") + b"\n"
        room -= len(of_file)
        yield of_file
