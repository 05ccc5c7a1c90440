"""Reads the file that `harness-host run --record` writes."""

import json
from pathlib import Path

from harness_codex.testing._steps import Json


def read_recording(path: Path) -> list[list[Json]]:
    """The entries of each recorded Codex process, in order. Raises `ValueError` on a bad file."""
    children: dict[object, list[Json]] = {}
    others: list[tuple[int, str]] = []
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise type(error)(f"cannot read the recording {path}: {error.strerror}") from None
    for number, line in enumerate(lines, 1):
        try:
            entry = json.loads(line)
        except (ValueError, RecursionError):
            entry = None
        match entry:
            case {"harness": "codex", "child": child, "from": "host" | "harness"}:
                children.setdefault(child, []).append(entry)
            case {"harness": str(runtime)} if runtime != "codex":
                others.append((number, runtime))  # A turn may have fallen back from it to Codex.
            case _ if line.strip():
                raise ValueError(f"{path}:{number} is not a line that `run --record` writes")
    if others and not children:
        number, runtime = others[0]
        raise ValueError(
            f"{path}:{number} was recorded on the runtime {runtime!r}; "
            "the file holds no traffic of Codex"
        )
    if not children:
        raise ValueError(f"{path} holds no traffic of Codex")
    return list(children.values())
