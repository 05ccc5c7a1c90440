"""Fitting a request's settings to the model: from what we know of it, then from its refusals."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace

from harness_embedded._apis import LEVELS, Api, Request, effort
from harness_protocol import Route, Thinking

_OF_THE_LEVEL = re.compile(
    r"effort|thinking\.type|think(ing)? (value|level)|support.{0,20}(thinking|reasoning)"
    r"|(thinking|reasoning)\b.{0,40}not (supported|enabled|allowed)|cannot be disabled"
    r"|\b(parameter|argument|field)\W+(thinking|reasoning)\W*$",
    re.IGNORECASE,
)
_OF_THE_MESSAGES = re.compile(r"messages\W+\d|input\W+\d|signature|encrypted|reasoning input", re.I)
_NO_SUCH_SETTING = re.compile(
    r"(unsupported|unknown|unrecognized|unexpected|extra) (request )?(param|argument|field|input)"
    r"|does not support (thinking|reasoning|parameter)\b(?![.\w]\w| ?(effort|level))",
    re.IGNORECASE,
)
_USUAL: tuple[Thinking, ...] = ("low", "medium", "high")


class Adjustments:
    """The thinking level and the quirks with which one attempt's requests are sent.

    No table can list every model behind every server, so a refusal that names a setting changes
    that setting. The user is warned whenever the level is not the one that was asked for.
    """

    def __init__(self, api: Api, route: Route, warn: Callable[[str], None]) -> None:
        self._api, self._route, self._warn = api, route, warn
        self._levels = set(api.levels(route))
        self._quirks: set[str] = set()
        self._warned: set[Thinking | None] = set()

    def apply(self, request: Request) -> Request:
        asked = request.thinking
        level = _nearest(asked, self._levels) if asked else None
        # A model without levels may not think at all. If it does, `note_reasoning` says so.
        if level != asked and (level or asked != "off") and level not in self._warned:
            self._warned.add(level)
            limit = self._api.levels_limited_by(self._route)
            self._warn(
                f"{self._route.ref} cannot take the thinking level {asked}{limit}, "
                f"so it runs with {level or 'its default'}"
            )
        return replace(request, thinking=level, quirks=frozenset(self._quirks))

    def note_reasoning(self, sent: Request, asked: Thinking | None) -> None:
        """The reply to `sent` came with reasoning."""
        if asked == "off" and not self._warned and "between_tools" not in sent.quirks:
            self._warned.add(sent.thinking)
            self._warn(f"{self._route.ref} thinks although the thinking level is off")

    def learn(self, sent: Request, said: str) -> bool:
        """Take the hint in a refusal of `sent`. Returns whether the next request will differ."""
        for quirk, words in self._api.quirks.items():
            if quirk not in self._quirks and re.search(words, said):
                self._quirks.add(quirk)
                return True
        if sent.thinking is None or not _blames(said, sent.thinking):
            return False
        self._levels.remove(sent.thinking)
        if listed := {each for each in self._levels if re.search(rf"\b{effort(each)}\b", said)}:
            self._levels = listed
        elif sent.thinking in _USUAL or _NO_SUCH_SETTING.search(said):
            self._levels.clear()
        elif sent.thinking == "off":
            self._levels.discard("minimal")
        return True


def _blames(said: str, level: Thinking) -> bool:
    names_it = _OF_THE_LEVEL.search(said) or re.search(f"""['"`]{effort(level)}['"`]""", said)
    return bool(names_it) and not _OF_THE_MESSAGES.search(said)


def _nearest(asked: Thinking, levels: Collection[Thinking]) -> Thinking | None:
    """The lower of two that are as near. Any level of thinking is nearer to another than `off`."""

    def distance(level: Thinking) -> tuple[bool, int, int]:
        place = LEVELS.index(level)
        return level == "off" != asked, abs(place - LEVELS.index(asked)), place

    return min(levels, key=distance, default=None)
