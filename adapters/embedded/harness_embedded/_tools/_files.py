"""`read`, `write` and `edit`, which never leave the workspace."""

import mimetypes
import os
from pathlib import Path
from typing import Annotated

import anyio

from harness_embedded._tools._native import (
    MAX_OUTPUT_CHARS,
    Done,
    NativeTool,
    Refused,
    Site,
    described,
)
from harness_protocol import Media

MAX_FILE_BYTES = 32 << 20
MAX_IMAGE_BYTES = 3 << 20  # In base64 it must stay under Anthropic's 5 MB.
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp")


class _FileTool(NativeTool):
    path: Annotated[str, described("Relative to the workspace.")]

    @property
    def title(self) -> str:
        return self.path

    async def run(self, site: Site) -> Done:
        return await anyio.to_thread.run_sync(lambda: self._apply(self._resolve(site)))

    def _resolve(self, site: Site) -> Path:
        root = Path(os.path.realpath(site.workspace))
        path = Path(os.path.realpath(root / self.path))
        if not path.is_relative_to(root):
            raise Refused(f"{self.path} is outside the workspace.")
        # Git runs what its hooks and config name, which would be a way to run code unasked.
        in_git = ".git" in (part.lower() for part in path.relative_to(root).parts)
        if in_git and self.needs_write_access and site.access != "full":
            raise Refused("Changing .git needs full access.")
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise ValueError(f"{self.path} is not a regular file.")
        return path

    def _apply(self, path: Path) -> Done:
        raise NotImplementedError

    def _bytes(self, path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
        if path.stat().st_size > limit:
            raise ValueError(f"{self.path} is over the limit of {limit >> 20} MiB.")
        return path.read_bytes()


class Read(_FileTool):
    """Read a text file or an image, or list a directory."""

    name = policy_name = "read"

    offset: Annotated[int, described("The first line, from 1.", ge=1)] = 1
    limit: Annotated[int, described("How many lines at most.", ge=1)] = 2000

    def _apply(self, path: Path) -> Done:
        if path.is_dir():
            return self._page(sorted(f"{p.name}{'/' * p.is_dir()}\n" for p in path.iterdir()))
        if path.suffix.lower() in _IMAGE_SUFFIXES:
            mime_type = mimetypes.guess_type(path.name)[0] or "image/webp"
            return Done(
                self.path, (Media(self._bytes(path, MAX_IMAGE_BYTES), mime_type, path.name),)
            )
        data = self._bytes(path)
        if b"\0" in data:
            raise ValueError(f"{self.path} is not a text file.")
        return self._page([line.decode(errors="replace") for line in data.splitlines(True)])

    def _page(self, lines: list[str]) -> Done:
        text, following = "", self.offset
        for line in lines[self.offset - 1 :][: self.limit]:
            if text and len(text) + len(line) > MAX_OUTPUT_CHARS:
                break
            text += line if len(line) <= MAX_OUTPUT_CHARS else f"{line[:MAX_OUTPUT_CHARS]} [cut]\n"
            following += 1
        if following <= len(lines):
            text += f"[{len(lines)} lines in all; go on with offset {following}]"
        return Done(text)


class Write(_FileTool):
    """Create a file, or replace all of it. Missing directories are made."""

    name = "write"
    policy_name = "apply_patch"
    needs_write_access = True

    content: str

    def _apply(self, path: Path) -> Done:
        data = self.content.encode()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        return Done(f"Wrote {len(data)} bytes to {self.path}.")


class Edit(_FileTool):
    """Replace a piece of text in a file."""

    name = "edit"
    policy_name = "apply_patch"
    needs_write_access = True

    old_text: Annotated[
        str, described("Must occur exactly once, white space included.", min_length=1)
    ]
    new_text: str

    def _apply(self, path: Path) -> Done:
        data, old, new = self._bytes(path), self.old_text.encode(), self.new_text.encode()
        if old not in data and b"\r\n" in data:  # Models write plain newlines whatever they read.
            old, new = old.replace(b"\n", b"\r\n"), new.replace(b"\n", b"\r\n")
        if (count := data.count(old)) != 1:
            raise ValueError(f"old_text occurs {count} times in {self.path}; it must occur once.")
        path.write_bytes(data.replace(old, new))
        return Done(f"Edited {self.path}.")
