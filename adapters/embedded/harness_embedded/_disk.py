"""Reading and replacing a file at a path that has been checked, without following a link.

Another session's command may put a symbolic link on the path after the check. So each folder is
opened from the one above it, and a link anywhere is an `OSError`.
"""

import codecs
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# With Linux's `O_PATH`, we can pass through a folder that we may not list.
_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
# The mark of UTF-32 starts with that of UTF-16, so it comes first.
_WIDE_ENCODINGS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def read_start(path: Path, size: int) -> bytes:
    """The first `size` bytes of a regular file."""
    with _opened(path) as descriptor:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise ValueError(f"{path} is not a regular file.")
        with open(descriptor, "rb", closefd=False) as file:
            return file.read(size)


def list_folder(path: Path) -> list[str]:
    """The names in a folder. That of a folder ends with a slash."""
    with _opened(path) as descriptor:
        names = os.listdir(descriptor)
    return [name + "/" * os.path.isdir(path / name) for name in names]


def replace_file(path: Path, data: bytes) -> None:
    """Write a temporary file, and rename it over `path`. Missing folders are made.

    So a full disk leaves the old content intact, and a hard link to the file, which may be outside
    the workspace, is not written through.
    """
    draft = f".{uuid.uuid4().hex}.tmp"
    with _folder_of(path, make=True) as folder:
        old = None
        with suppress(FileNotFoundError):
            old = os.stat(path.name, dir_fd=folder, follow_symlinks=False)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        try:
            with open(os.open(draft, flags, 0o600 if old else 0o666, dir_fd=folder), "wb") as file:
                file.write(data)
                if old:
                    os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
                    with suppress(PermissionError):
                        os.fchown(file.fileno(), old.st_uid, old.st_gid)
            os.replace(draft, path.name, src_dir_fd=folder, dst_dir_fd=folder)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft, dir_fd=folder)


def as_text(data: bytes) -> str | None:
    """The text of a file, or of its start, as editors save it. None if it is not text."""
    for encoding, marks in _WIDE_ENCODINGS.items():
        if data.startswith(marks):
            text = data.decode(encoding, errors="replace")
            break
    else:
        text = data.decode("utf-8-sig", errors="replace")
        # With no character that is valid UTF-8 beyond ASCII, the file is likely from Windows.
        if "\ufffd" in text and text.replace("\ufffd", "").isascii() and _is_broken(data):
            text = data.decode("cp1252", errors="replace")
    return None if "\0" in text else text


def _is_broken(data: bytes) -> bool:
    """Whether the data is not UTF-8. A character that is cut off at its end does not count."""
    try:
        codecs.getincrementaldecoder("utf-8")().decode(data)
    except UnicodeDecodeError:
        return True
    return False


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    with _folder_of(path) as folder:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # Opening a pipe would wait for ever.
        descriptor = os.open(path.name or ".", flags, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _folder_of(path: Path, *, make: bool = False) -> Iterator[int]:
    folder = os.open("/", _FOLDER)
    try:
        for name in path.parent.parts[1:]:
            if make:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
            above, folder = folder, os.open(name, _FOLDER, dir_fd=folder)
            os.close(above)
        yield folder
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # It named only one part.
    finally:
        os.close(folder)
