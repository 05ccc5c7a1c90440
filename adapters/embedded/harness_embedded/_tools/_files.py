"""`read`, `write` and `edit`, which go only where the attempt's `Folders` let them."""

import io
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from msgspec import UNSET
from msgspec.structs import replace

from harness_embedded._disk import as_text, list_folder, read_start, replace_file
from harness_embedded._folders import Refused
from harness_embedded._tools._native import (
    MAX_OUTPUT_CHARS,
    CallContext,
    NativeResult,
    NativeTool,
    described,
)
from harness_protocol import FileChange, Media, ToolCall, run_in_thread
from harness_protocol.events import ToolStarted

MAX_FILE_BYTES = 32 << 20
_LARGEST_DIFFED_FILE = 1 << 20
MAX_IMAGE_BYTES = 3 << 20  # In base64 it must stay under Anthropic's 5 MB.
# Images are recognised by content, not by name, because a provider refuses the whole request if an
# image has the wrong media type.
_IMAGE = re.compile(
    rb"(?s)(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)"
)


class _FileTool(NativeTool):
    path: Annotated[str, described("Absolute, or relative to the workspace.")]

    @property
    def title(self) -> str:
        return self.path

    def start_event(self, call: ToolCall) -> ToolStarted:
        started = replace(super().start_event(call), paths=(self.path,))
        return replace(started, kind="edit" if self.needs_write_access else UNSET)

    async def run(self, context: CallContext) -> NativeResult:
        def work() -> NativeResult:
            return self._apply(context.folders.resolve(self.path, to_write=self.needs_write_access))

        # A stopped turn waits for the thread, so that no file changes after the turn has ended.
        return await run_in_thread(work)

    def _apply(self, path: Path) -> NativeResult:
        raise NotImplementedError

    def _bytes(self, path: Path) -> bytes:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"{self.path} is over the limit of {MAX_FILE_BYTES >> 20} MiB.")
        return read_start(path, MAX_FILE_BYTES)


class _WritingTool(_FileTool):
    policy_name = "apply_patch"
    needs_write_access = True

    async def planned_changes(self, context: CallContext) -> tuple[FileChange, ...]:
        with suppress(Refused, OSError, ValueError):  # The call itself will report that.
            return await run_in_thread(
                lambda: self._plan(context.folders.resolve(self.path, to_write=True))[1]
            )
        return ()

    def _plan(self, path: Path) -> tuple[bytes, tuple[FileChange, ...]]:
        """The file's new content, and the same as a change, if that can be shown."""
        raise NotImplementedError

    def _report(self, data: bytes) -> str:
        raise NotImplementedError

    def _apply(self, path: Path) -> NativeResult:
        data, changes = self._plan(path)
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise ValueError(f"{self.path} is not a writable file.")
        replace_file(path, data)
        return NativeResult(self._report(data), changes=changes)

    def _change(self, before: bytes, after: bytes) -> FileChange:
        old, new = before.decode(errors="replace"), after.decode(errors="replace")
        return FileChange.between(self.path, old, new)


class Read(_FileTool):
    """Read a text file or an image, or list a directory."""

    name = policy_name = "read"

    offset: Annotated[int, described("The first line, from 1.", ge=1)] = 1
    limit: Annotated[int, described("How many lines at most.", ge=1)] = 2000

    def _apply(self, path: Path) -> NativeResult:
        if path.is_dir():
            return self._page(sorted(f"{name}\n" for name in list_folder(path)))
        data = self._bytes(path)
        if image := _IMAGE.match(data):
            if len(data) > MAX_IMAGE_BYTES:
                raise ValueError(f"{self.path} is over the limit of {MAX_IMAGE_BYTES >> 20} MiB.")
            return NativeResult(self.path, (Media(data, f"image/{image.lastgroup}", path.name),))
        if (text := as_text(data)) is None:
            raise ValueError(f"{self.path} is not a text file.")
        return self._page(list(io.StringIO(text, newline="")))

    def _page(self, lines: list[str]) -> NativeResult:
        if self.offset > max(len(lines), 1):
            raise ValueError(f"{self.path} has only {len(lines)} lines.")
        text, following = "", self.offset
        for line in lines[self.offset - 1 :][: self.limit]:
            if text and len(text) + len(line) > MAX_OUTPUT_CHARS:
                break
            text += line if len(line) <= MAX_OUTPUT_CHARS else f"{line[:MAX_OUTPUT_CHARS]} [cut]\n"
            following += 1
        if following <= len(lines):
            text += f"[{len(lines)} lines in all; go on with offset {following}]"
        return NativeResult(text)


class Write(_WritingTool):
    """Create a file, or replace all of it. Missing directories are made."""

    name = "write"

    content: str

    def _plan(self, path: Path) -> tuple[bytes, tuple[FileChange, ...]]:
        data = self.content.encode()
        if not path.exists():
            return data, (FileChange(self.path, None, self.content),)
        with suppress(OSError, ValueError):  # A file that cannot be read may still be written.
            if path.stat().st_size <= _LARGEST_DIFFED_FILE:
                return data, (self._change(self._bytes(path), data),)
        return data, ()

    def _report(self, data: bytes) -> str:
        return f"Wrote {len(data)} bytes to {self.path}."


class Edit(_WritingTool):
    """Replace a piece of text in a file."""

    name = "edit"

    old_text: Annotated[
        str, described("Must occur exactly once, white space included.", min_length=1)
    ]
    new_text: str

    def _plan(self, path: Path) -> tuple[bytes, tuple[FileChange, ...]]:
        data, old, new = self._bytes(path), self.old_text.encode(), self.new_text.encode()
        if old not in data and b"\r\n" in data:  # Models write plain newlines whatever they read.
            old, new = old.replace(b"\n", b"\r\n"), new.replace(b"\n", b"\r\n")
        if (count := data.count(old)) != 1:
            raise ValueError(f"old_text occurs {count} times in {self.path}; it must occur once.")
        edited = data.replace(old, new)
        if len(data) > _LARGEST_DIFFED_FILE:
            return edited, (FileChange(self.path, old.decode(), new.decode()),)
        return edited, (self._change(data, edited),)

    def _report(self, data: bytes) -> str:
        return f"Edited {self.path}."
