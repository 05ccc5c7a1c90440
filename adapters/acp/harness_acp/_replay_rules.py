"""What a replay must know of ACP."""

from collections.abc import Sequence
from typing import Any

from harness_protocol.transport import Head, ReplayRules

Json = dict[str, Any]


class AcpRules(ReplayRules):
    prompts = ("session/prompt",)
    interrupts = ("session/cancel",)
    cues = ("_session/steering",)
    openings = ("session/new", "session/resume", "session/load")

    def is_greeting(self, head: Head) -> bool:
        return isinstance(head.params, dict) and "clientCapabilities" in head.params

    def describe(self, prompt: Head, messages: Sequence[Json]) -> Json:
        facts = {"prompt": "".join(part.get("text", "") for part in prompt.params["prompt"])}
        for message in messages:
            if message.get("params") is prompt.params:
                break
            match message:
                case {"params": {"cwd": str(cwd)}}:
                    facts["workspace"] = cwd
                case {"result": {"configOptions": list(options)}} if model := _model_in(options):
                    facts["model"] = model
                case {"result": {"models": {"currentModelId": str(model)}}}:
                    facts["model"] = model
                case {"params": {"modelId": str(model)}}:
                    facts["model"] = model
        if "/" in facts.get("model", ""):
            facts["provider"], facts["model"] = facts["model"].split("/", 1)
        return facts


def _model_in(options: list[Any]) -> str | None:
    for option in options:
        match option:
            case {"category": "model", "currentValue": str(model)}:
                return model
    return None
