"""What a model's name tells about it. Gateways put prefixes and suffixes around the name."""

import re
from typing import get_args

from harness_protocol import Thinking

LEVELS: tuple[Thinking, ...] = get_args(Thinking)

# From 4.6 on, Claude takes an effort. Older models, and other makers', take a budget.
NEW_CLAUDE = re.compile(r"claude-[a-z]+-(4[-.][6-9]|[5-9])\b")

_DATED = r"(-20[\d-]+)?$"
# The first match counts. A model that is not here is offered every level, and may refuse it.
_LACKS: dict[str, tuple[Thinking, ...]] = {
    r"claude-(fable|mythos)": ("off", "minimal"),
    r"claude-[a-z]+-4[-.]6\b": ("minimal", "xhigh"),
    NEW_CLAUDE.pattern: ("minimal",),
    r"gpt-(3\.5|4o?)\b": LEVELS,
    rf"o[134](-mini|-pro)?{_DATED}|gpt-oss": ("off", "minimal", "xhigh", "max"),
    rf"gpt-5(-mini|-nano)?{_DATED}": ("off", "xhigh", "max"),
    rf"gpt-5\.1{_DATED}": ("minimal", "xhigh", "max"),
    r"gpt-5\.[1-5]\b": ("minimal", "max"),
    r"gpt-(5\.[6-9]|6)\b": ("minimal",),
}


def levels_of(model: str) -> list[Thinking]:
    """The thinking levels that a model is not known to lack."""
    lacks = next(
        (v for name, v in _LACKS.items() if re.search(rf"(?<![^/.])(?:{name})", model)), ()
    )
    return [level for level in LEVELS if level not in lacks]
