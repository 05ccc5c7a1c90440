"""What a tool's function returns, as a result for the model."""

import mimetypes
from pathlib import Path

from harness_host.tools._types import to_json
from harness_protocol import Media, ToolResult, plain_json, run_in_thread

MAX_FILE_BYTES = 32 << 20


async def as_result(value: object) -> ToolResult:
    """Text stays text, media and paths are attached, and anything else becomes JSON."""
    if isinstance(value, ToolResult):
        return value
    if value is None:
        return ToolResult()
    parts = value if isinstance(value, (list, tuple)) else (value,)
    if not any(isinstance(part, (Media, Path)) for part in parts):
        return ToolResult(_text(value))
    texts: list[str] = []
    media: list[Media] = []
    for part in parts:
        if isinstance(part, Path):
            media.append(await run_in_thread(_read, part, abandon_on_cancel=True))
        elif isinstance(part, Media):
            media.append(part)
        else:
            texts.append(_text(part))
    return ToolResult("\n".join(texts), tuple(media))


def _text(value: object) -> str:
    # Make a plain `str`, since a subclass could not be stored. `str(value)` would not do: it gives
    # the name of a `(str, Enum)` member, not its value.
    if isinstance(value, str):
        return str.__str__(value)
    try:
        return to_json(value)
    except (UnicodeEncodeError, RecursionError):  # The tool has run, and must not seem to fail.
        return to_json(plain_json(value))


def _read(path: Path) -> Media:
    if not path.is_file():
        raise ValueError(f"the tool returned {path}, which is not a file")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"the tool returned {path}, which is over {MAX_FILE_BYTES >> 20} MiB")
    mime_type = mimetypes.guess_type(path.name)[0] or "application/octet-stream"
    return Media(path.read_bytes(), mime_type, path.name)
