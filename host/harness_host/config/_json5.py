"""Parsing JSON5. The `json5` package takes 10 ms for each kilobyte, which every command would pay.

Most configs are JSON but for comments, bare keys and trailing commas. We rewrite those three, and
give the result to `json`. Whatever that refuses goes to `json5`, which thus reports every mistake.
"""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

# Each pattern takes a string or a comment even if it never ends, so that no text is read twice.
_STRING = r'"(?:[^"\\]|\\.)*+"?'
_COMMENT = rf"(?s){_STRING}|(//[^\n\r\u2028\u2029]*|/\*.*?\*/)|/\*.*"
_KEY = r"(?P<key>[A-Za-z_$][\w$]*+)(?=\s*+:)|[\w$]+"
_COMMA = r"[\[{]\s*+,|(?P<comma>,)(?=\s*+[\]}])"  # One that follows no value has to stay.


def loads(text: str, on_object: Callable[[Iterable[tuple[str, Any]]], Any]) -> Any:
    """Parse the text, making each object from its pairs. Raises `ValueError` if it is not JSON5."""
    with suppress(json.JSONDecodeError):
        return json.loads(text, object_pairs_hook=on_object)
    with suppress(json.JSONDecodeError):
        return json.loads(_rewritten(text), object_pairs_hook=on_object)
    import json5

    return json5.loads(text, object_pairs_hook=on_object)


def _rewritten(text: str) -> str:
    bare = re.sub(_COMMENT, lambda found: " " if found[1] else found[0], text)
    return re.sub(f"(?as){_STRING}|{_KEY}|{_COMMA}", _as_json, bare)


def _as_json(found: re.Match[str]) -> str:
    if found["key"]:
        return f'"{found["key"]}"'
    return "" if found["comma"] else found[0]
