"""`Place`, the path of keys to a value in the config, and the error messages that name one."""

import json
from collections.abc import Iterable

from harness_protocol.errors import ConfigError

Place = tuple[str | int, ...]


def spell(place: Place) -> str:
    """A place as one would write it: `agents.list[0].models["openai/gpt-5.5"]`."""
    return "".join(map(_step, place)).removeprefix(".") or "the top level"


def _step(key: str | int) -> str:
    if isinstance(key, str) and key.replace("-", "_").removeprefix("$").isidentifier():
        return f".{key}"
    return f"[{json.dumps(key)}]"


def mistake(place: Place, problem: str) -> ConfigError:
    return ConfigError(f"{spell(place)}: {problem}")


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else all of them."""
    from difflib import get_close_matches

    names = sorted(known)
    if near := get_close_matches(word, names, n=1):
        return f"did you mean {near[0]!r}?"
    return f"choose from {', '.join(names)}" if names else "there are none"
