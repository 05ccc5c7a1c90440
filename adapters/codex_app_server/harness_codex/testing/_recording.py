"""Reads the file that `harness-host run --record` writes."""

import json
from pathlib import Path

from harness_codex.testing._steps import Json


def read_recording(path: Path) -> list[list[Json]]:
    """The entries of each recorded Codex process, in order. Raises `ValueError` on a bad file."""
    children: dict[object, list[Json]] = {}
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            entry = json.loads(line)
        except ValueError:
            entry = None
        match entry:
            case {"harness": "codex", "child": child, "from": "host" | "harness"}:
                children.setdefault(child, []).append(entry)
            case {"harness": str(), "from": "host" | "harness"}:
                pass
            case _ if line.strip():
                raise ValueError(f"{path}:{number} is not a line that `run --record` writes")
    if not children:
        raise ValueError(f"{path} holds no traffic of Codex")
    return list(children.values())
