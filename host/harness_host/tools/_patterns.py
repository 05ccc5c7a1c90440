"""JSON Schema's regular expressions, which are those of ECMA-262, run on the `regex` package.

Unlike `re` and the ECMA-262 engines, it has a time limit and lets other threads run. It also knows
what people write for Python and for pydantic, such as `(?P<name>...)`. But it reads some of the
shared syntax as Python does: `$` allows a final newline, and `\\d` any script's digits.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

# The processor time that one match may take, and as much again for each million characters.
_MAX_SECONDS = 1.0
# The engine makes a copy of an expression for each repetition that is required.
_MAX_COPIES = 200_000

_ESCAPE = r"""\\(?:
      [pPNux]\{[^}]*\} | [pP][A-Z] | u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w
    | u\w{4} | U\w{8} | x\w\w | c[A-Za-z] | k<[^>]+> | [0-9]+ | .
)"""
_POSIX_SET = r"\[:\^?[a-z]+:\]"
# `[]` and `[^]` are whole classes, unless a spare `]` follows, as in Python's `[^]]`.
_CLASS = rf"\[\^?\] (?:\\.|[^][\\])* \[?\] | \[ (?:\\.|{_POSIX_SET}|[^]\\])* \]"
_GROUP = r"\(\?P?<[^=!>][^>]*> | \(\?\#[^)]*\) | \(\?[a-z]*-?[a-z]+[:)]"
_COUNT = r"\{ (?:\d+,?\d*|,\d+) \}"
_TOKEN = re.compile(f"{_ESCAPE} | {_CLASS} | {_GROUP} | {_COUNT} | .", re.S | re.X)
_MEMBER = f"({_ESCAPE} | {_POSIX_SET} | .)"
_RANGE = re.compile(f"{_MEMBER} (?: - {_MEMBER} )?", re.S | re.X)
_IS_SET = re.compile(r"\\[dDwWsSpP]|\[:")

_SETS = {
    r"\d": "0-9",
    r"\D": r"\x00-/:-\U0010ffff",
    r"\s": r"\t-\r\p{Zs}\u2028\u2029\ufeff",
    r"\S": r"\x00-\x08\x0e-\x1f!-\x9f\xa1-\u167f\u1681-\u1fff\u200b-\u2027\u202a-\u202e"
    r"\u2030-\u205e\u2060-\u2fff\u3001-\ufefe\uff00-\U0010ffff",
}
_ASCII_SETS = {**_SETS, r"\w": "0-9A-Z_a-z", r"\W": r"\x00-/:-@\[-\^`{-\U0010ffff"}


class _EcmaPattern(str):
    """A pattern of a schema that names its draft, which pydantic's schemas never do."""


def read_pattern(pattern: str, names_draft: bool) -> str:
    """The pattern as `matches` takes it. Raises `ValueError` if it cannot be run."""
    _compiled(pattern, True)
    return _EcmaPattern(pattern) if names_draft else pattern


def matches(pattern: str, text: str) -> bool:
    """Whether the pattern matches anywhere in the text. Raises `TimeoutError` if that takes long.

    To ECMA-262, `\\w` and `\\b` know only ASCII. To pydantic, which copies a pattern into its
    schema unchanged, they know every script. A text may match in either way, unless its schema
    names a draft.
    """
    only_ascii = text.isascii() or isinstance(pattern, _EcmaPattern)
    seconds = _MAX_SECONDS * (1 + len(text) / 1e6)
    try:
        return any(
            _compiled(pattern, is_ascii).search(text, timeout=seconds, concurrent=True)
            for is_ascii in ((True,) if only_ascii else (True, False))
        )
    except TimeoutError:
        raise TimeoutError(f"matching the pattern {pattern!r} takes too long") from None


@lru_cache(maxsize=1024)
def _compiled(pattern: str, is_ascii: bool) -> Any:
    import regex  # type: ignore[import-untyped]

    tokens = _TOKEN.findall(pattern)
    try:
        if _copies(tokens) > _MAX_COPIES:
            raise ValueError("it requires too many repetitions")
        return regex.compile("".join(_translate(tokens, is_ascii)), regex.VERSION0)
    except (regex.error, ValueError, OverflowError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise ValueError(f"its pattern {pattern!r} cannot be checked: {reason}") from None


def _translate(tokens: list[str], is_ascii: bool) -> Iterator[str]:
    sets = _ASCII_SETS if is_ascii else _SETS
    for token, flags in _with_flags(tokens):
        if token.startswith("(?<"):
            yield token.replace("$", "_S")
        elif reference := re.fullmatch(r"\\k<(.*)>|\\([1-9][0-9]?)", token):
            group = (reference[1] or reference[2]).replace("$", "_S")
            yield rf"(?({group})\g<{group}>)"  # A group that has not matched counts as empty.
        elif token == "$" and "m" not in flags:
            yield r"\Z"
        elif token == "." and "s" not in flags:
            yield r"[^\n\r\u2028\u2029]"
        elif token == "{":  # To the engine, `{e}` would allow for errors in the text.
            yield r"\{"
        elif token in (r"\b", r"\B") and is_ascii:
            yield f"(?a:{token})"
        elif token.startswith("[") and len(token) > 1:
            yield _character_class(token[1:-1], sets)
        elif token in sets:
            yield f"[{sets[token]}]"
        else:
            yield _escape(token)


def _with_flags(tokens: list[str]) -> Iterator[tuple[str, set[str]]]:
    """Each token with the flags in force there, which `(?s)` and `(?s:...)` set."""
    scopes: list[set[str]] = [set()]
    for token in tokens:
        if _opens_group(token):
            scopes.append(scopes[-1])
        elif token == ")" and len(scopes) > 1:
            scopes.pop()
        if change := re.fullmatch(r"\(\?([a-z]*)-?([a-z]*)[:)]", token):
            scopes[-1] = scopes[-1].union(change[1]).difference(change[2])
        yield token, scopes[-1]


def _opens_group(token: str) -> bool:
    return token.startswith("(") and not token.endswith(")")


def _character_class(body: str, sets: dict[str, str]) -> str:
    def member(token: str) -> str:
        return sets.get(token) or (_escape(token) if len(token) > 1 else re.escape(token))

    if body in ("", "^"):
        return "(?s:.)" if body else "(?!)"
    members = []
    for first, last in _RANGE.findall(body.removeprefix("^")):
        members.append(member(first))
        if last:
            is_range = not (_IS_SET.match(first) or _IS_SET.match(last))  # As `[\w-.]` is not.
            members += ("-" if is_range else r"\-", member(last))
    return f"[{'^' * body.startswith('^')}{''.join(members)}]"


def _escape(token: str) -> str:
    """The token, with the escapes for a character that Python lacks written in its way."""
    if token.startswith(r"\c") and len(token) > 2:
        return f"\\x{ord(token[2]) % 32:02x}"
    if token.startswith((r"\u{", r"\x{")):
        return f"\\U{int(token[3:-1], 16):08x}"
    if token.count(r"\u") == 2:
        return bytes.fromhex(token.replace(r"\u", "")).decode("utf-16-be")
    return token


def _copies(tokens: list[str]) -> int:
    """About how many parts the pattern has once its required repetitions are written out."""
    sizes, last = [0], 0
    for token in tokens:
        if _opens_group(token):
            sizes.append(0)
            continue
        if count := re.match(r"\{(\d+)|\+", token):
            last *= int(count[1] or 1)
        else:
            last = sizes.pop() if token == ")" and len(sizes) > 1 else 1
        sizes[-1] += last
    return sum(sizes)
