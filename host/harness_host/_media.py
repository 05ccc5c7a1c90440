"""Reading a turn's images and files."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from harness_protocol import Media, plain_text, run_in_thread
from harness_protocol.errors import InputError

# For all of a turn's images and files together, so that in base64 they fit in one line.
MAX_MEDIA_BYTES = 32 << 20

_IMAGE_SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/webp": rb"(?s)RIFF....WEBP",
}
_SIGNATURES = {**_IMAGE_SIGNATURES, "application/pdf": rb"%PDF-"}


async def load_media(images: object, files: object) -> tuple[tuple[Media, ...], tuple[Media, ...]]:
    """A turn's images and its other files. An image that is given as a file counts as an image."""
    room = MAX_MEDIA_BYTES
    loaded: dict[str, list[Media]] = {"image": [], "file": []}
    for noun, given in (("image", images), ("file", files)):
        if isinstance(given, str | bytes) or not isinstance(given, Iterable):
            raise InputError(f"{noun}s must be a list")
        for each in given:
            if isinstance(each, Media):
                each = _checked(each, noun)
            else:
                each = await run_in_thread(_read, each, noun, room)
            if (room := room - len(each.data)) < 0:
                raise _too_big(noun)
            is_image = noun == "image" or each.mime_type in _IMAGE_SIGNATURES
            loaded["image" if is_image else "file"].append(each)
    return tuple(loaded["image"]), tuple(loaded["file"])


def _checked(given: Media, noun: str) -> Media:
    """A `Media` does not check its fields, and the store could not keep one with a bad field."""
    data, mime_type, name = given.data, given.mime_type, given.name
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InputError(f"the {noun}'s data must be bytes, not {type(data).__name__}")
    if not (isinstance(mime_type, str) and isinstance(name, str | None)):
        raise InputError(f"the {noun}'s mime_type must be a string, and its name a string or None")
    data, mime_type = bytes(data), plain_text(mime_type)
    if noun == "file":
        mime_type = _true_type(data, mime_type)
    return Media(data, mime_type, name and plain_text(name))


def _read(given: object, noun: str, room: int) -> Media:
    import mimetypes

    if not isinstance(given, str | os.PathLike):
        article = "an" if noun == "image" else "a"
        raise InputError(f"{article} {noun} must be a path or Media, not {type(given).__name__}")
    path = Path(os.path.expanduser(given))
    try:
        if path.exists() and not path.is_file():  # Opening a pipe would wait for ever.
            raise InputError(f"the {noun} {path} is not a regular file")
        if path.stat().st_size > room:
            raise _too_big(noun)
        with path.open("rb") as file:
            data = file.read(room + 1)
    except OSError as error:
        raise InputError(f"cannot read the {noun} {path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"cannot read the {noun} {given!r}: {error}") from None
    name = path.name.encode(errors="replace").decode()
    guess, compression = mimetypes.guess_type(name)
    mime_type = _true_type(data, None if compression else guess)
    if noun == "image" and mime_type not in _IMAGE_SIGNATURES:
        raise InputError(f"{path} is not a PNG, JPEG, GIF or WebP image")
    return Media(data, mime_type, name)


def _true_type(data: bytes, claimed: str | None) -> str:
    """Providers refuse a whole request for one PDF or image that is not what it claims to be."""
    for mime_type, signature in _SIGNATURES.items():
        if re.match(signature, data):
            return mime_type
    return claimed if claimed and claimed not in _SIGNATURES else "application/octet-stream"


def _too_big(noun: str) -> InputError:
    what = "images" if noun == "image" else "files and images"
    return InputError(f"the {what} are over the limit of {MAX_MEDIA_BYTES >> 20} MiB a turn")
