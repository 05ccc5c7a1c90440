"""The thinking levels as the CLI's flags, and the notice for one that a model does not have."""

import re
from collections.abc import Mapping

from harness_claude._variables import is_on
from harness_claude._wire import Model
from harness_protocol import Thinking

# A model takes an effort, a budget or both; the CLI sends what fits.
_LEVELS: dict[Thinking, tuple[str, int]] = {
    "minimal": ("low", 1024),
    "low": ("low", 4096),
    "medium": ("medium", 10_000),
    "high": ("high", 20_000),
    "xhigh": ("xhigh", 31_999),
    "max": ("max", 31_999),
}
# The CLI does not say which models cannot think at all.
_CANNOT_THINK = re.compile(r"claude-3-(?!7)")


def thinking_flags(level: Thinking | None) -> tuple[str, ...]:
    if level is None:
        return ()
    if level == "off":
        return ("--thinking=disabled",)
    effort, budget = _LEVELS[level]
    return f"--effort={effort}", f"--max-thinking-tokens={budget}"


def thinking_notice(
    level: Thinking, model: Model, effort: str | None, env: Mapping[str, str]
) -> str | None:
    """What to say if the model will not think as asked. `effort` is the one that the CLI sends."""
    name = model.resolved_model or model.value
    if level == "off":
        if model.supports_thinking_off:
            return None
        return f"thinking cannot be turned off on {name}; it thinks at {effort} effort"
    if _CANNOT_THINK.search(name):
        return f"{name} cannot think, so the thinking level {level} has no effect"
    if is_on(env.get("CLAUDE_CODE_DISABLE_THINKING", "")):
        return f"CLAUDE_CODE_DISABLE_THINKING is set, which overrules the thinking level {level}"
    if effort is None or effort == _LEVELS[level][0]:
        return None
    return f"the thinking level {level} is not available on {name}; using {effort}"
