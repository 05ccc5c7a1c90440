"""A thinking level, as an effort that the model has."""

import re
from typing import get_args

from harness_codex._wire import Wire
from harness_protocol import Thinking, Waits

_LEVELS: tuple[Thinking, ...] = get_args(Thinking)
UNIVERSAL: tuple[Thinking, ...] = ("low", "medium", "high")
"""Every model has these, so they need no look at the catalogue, which Codex may have to fetch."""
# The catalogue is Codex's menu, which never offers `none`. OpenAI takes it for these models.
_CAN_BE_OFF = re.compile(r"gpt-(5\.\d|6)(-(mini|sol|terra|luna))?")


class Effort(Wire):
    reasoning_effort: str


class Model(Wire):
    model: str
    hidden: bool = False
    supported_reasoning_efforts: list[Effort] = []


class ModelPage(Wire):
    data: list[Model] = []


def effort_of(level: Thinking) -> str:
    return "none" if level == "off" else level


def nearest_level(asked: Thinking, model: str, catalogue: list[Model], *, modern: bool) -> Thinking:
    """The level to run at, with a notice if it is another. An unlisted model may have any."""
    # Like Codex, we take a dated snapshot for the model that its name starts with.
    matches = [entry for entry in catalogue if f"{model}-".startswith(f"{entry.model}-")]
    entry = max(matches, key=lambda entry: len(entry.model), default=Model(model))
    efforts = {effort.reasoning_effort for effort in entry.supported_reasoning_efforts}
    if efforts and _CAN_BE_OFF.fullmatch(entry.model):
        efforts.add("none")
    levels = [level for level in _LEVELS if effort_of(level) in efforts] or list(_LEVELS)
    if not modern and levels != ["max"]:  # Such a release refuses the word.
        levels = [level for level in levels if level != "max"]
    # On a tie the higher level wins, so `minimal` does not turn thinking off.
    level = min(reversed(levels), key=lambda each: abs(_LEVELS.index(each) - _LEVELS.index(asked)))
    if level != asked:
        Waits.current().warn(
            f"{model} has no thinking level {asked} on this Codex, so the turn runs at {level}"
        )
    return level
