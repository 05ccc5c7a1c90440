"""The prompt, instructions and tools of an attempt, after the plugins have had their say."""

from collections.abc import Iterable

import msgspec

from harness_host.plugins._hooks import Hooks
from harness_host.tools._policy import matches
from harness_host.turns._request import Request
from harness_protocol import Contract
from harness_protocol.hooks import PromptEvent, TurnContext


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


async def build_prompt(
    hooks: Hooks, turn: TurnContext, request: Request, tools: Iterable[str], contract: Contract
) -> PromptEvent:
    prompt, instructions, names = request.prompt or "", request.instructions, tuple(tools)
    if request.prompt is not None:
        asked = PromptEvent(turn, prompt, instructions, names)
        # In reverse, so that the highest priority has the last word and the outermost place.
        for change in reversed(await hooks.before_prompt_build(asked)):
            prompt = paragraphs(change.prepend_context, prompt, change.append_context)
            instructions = instructions if change.instructions is None else change.instructions
            if change.tools_allow is not None:
                names = tuple(name for name in names if matches(name, change.tools_allow))
    if request.output is not None and not contract.output_schema:
        schema = msgspec.json.encode(request.output.schema).decode()
        prompt = paragraphs(prompt, f"Answer with JSON alone, matching this schema:\n{schema}")
    return PromptEvent(turn, prompt, instructions, names)
