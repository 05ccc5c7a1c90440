"""Turns with nothing to show: by accident (an outcome), or on purpose (`NO_REPLY`)."""

import re
import unicodedata

from harness_protocol._result import Outcome

SILENT_TOKEN = "NO_REPLY"

_TAGS = ("think", "thinking", "thought")
_TAG = f"(?:{'|'.join(_TAGS)})"
_OPENERS = (*(f"<{tag}>" for tag in _TAGS), "thinking:")
_THOUGHTS = re.compile(rf"(?:\s*<{_TAG}>.*?</{_TAG}>)+|\s*thinking:[^\n]*\n", re.I | re.S)
_OPEN_THOUGHT = re.compile(rf"\s*(?:<{_TAG}>|thinking:)", re.I)
_ENVELOPE = '{"action":"NO_REPLY"}'


def classify_outcome(*, text: str, reasoning: str = "", plan: str = "") -> Outcome | None:
    """Why a completed turn has nothing to show, or None if it has. `NO_REPLY` is an answer."""
    if text.strip():
        return None
    if plan.strip():
        return "planning-only"
    return "reasoning-only" if reasoning.strip() else "empty"


def is_silent(text: str, *, has_media: bool = False) -> bool:
    """Whether the text is a deliberate `NO_REPLY`, with nothing else to deliver."""
    if has_media or SILENT_TOKEN not in text.upper():
        return False
    if thought := _THOUGHTS.match(text) or _OPEN_THOUGHT.match(text):
        text = text[thought.end() :]
    words = _trim(text).upper().split()
    return set(words) == {SILENT_TOKEN} or "".join(text.split()) == _ENVELOPE


def may_become_silent(text: str) -> bool:
    """Whether the start of a message could still turn out to be `NO_REPLY`."""
    if thought := _THOUGHTS.match(text):
        text = text[thought.end() :]
    if _OPEN_THOUGHT.match(text):
        return True
    if any(opener.startswith(text.lstrip().lower()) for opener in _OPENERS):
        return True
    if _ENVELOPE.startswith("".join(text.split())):
        return True
    *whole, last = _trim(text).upper().split() or [""]
    return set(whole) <= {SILENT_TOKEN} and SILENT_TOKEN.startswith(last)


def _trim(text: str) -> str:
    """Strip white space and punctuation. Backticks and angle brackets are symbols, and stay."""
    edging = (c for c in set(text) if c.isspace() or unicodedata.category(c).startswith("P"))
    return text.strip("".join(edging))
