"""Checking what a turn is given, before anything runs or is stored."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import anyio.to_thread

from harness_host._options import check_text
from harness_protocol import Media
from harness_protocol.errors import InputError

MAX_PROMPT_CHARACTERS = 4 << 20
MAX_IMAGE_BYTES = 32 << 20  # All of a turn's images: in base64 they still fit in one line.

_SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/webp": rb"(?s)RIFF....WEBP",
}


def check_prompt(prompt: str, *, has_images: bool = False) -> None:
    check_text(prompt, "the prompt")
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise InputError(
            f"the prompt is over the limit of {MAX_PROMPT_CHARACTERS:,} characters; "
            "put the text in a file of the workspace instead"
        )
    if not prompt.strip() and not has_images:
        raise InputError("the prompt is empty")


def resolve_workspace(given: str | os.PathLike[str] | None) -> str:
    if not isinstance(given, str | os.PathLike | None):
        raise InputError(f"the workspace must be a path, not {type(given).__name__}")
    path = os.path.expanduser(given or os.curdir)
    if not os.path.isdir(path):
        raise InputError(f"the workspace {path} is not a directory; create it, or give another")
    try:
        return os.path.abspath(path)
    except FileNotFoundError:
        raise InputError("the working directory no longer exists; give a workspace") from None


async def load_images(given: Iterable[Media | str | os.PathLike[str]]) -> tuple[Media, ...]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InputError("images must be a list")
    images, room = [], MAX_IMAGE_BYTES
    for image in given:
        if not isinstance(image, Media):
            image = await anyio.to_thread.run_sync(_read_image, image, room)
        if (room := room - len(image.data)) < 0:
            raise InputError(f"the images are over the limit of {MAX_IMAGE_BYTES >> 20} MiB a turn")
        images.append(image)
    return tuple(images)


def _read_image(given: object, room: int) -> Media:
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"an image must be a path or Media, not {type(given).__name__}")
    path = Path(given).expanduser()
    try:
        if path.exists() and not path.is_file():  # Opening a pipe would wait for ever.
            raise InputError(f"the image {path} is not a regular file")
        with path.open("rb") as file:
            data = file.read(room + 1)
    except OSError as error:
        raise InputError(f"cannot read the image {path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"cannot read the image {given!r}: {error}") from None
    for mime_type, signature in _SIGNATURES.items():
        if re.match(signature, data):
            return Media(data, mime_type, path.name.encode(errors="replace").decode())
    raise InputError(f"{path} is not a PNG, JPEG, GIF or WebP image")
