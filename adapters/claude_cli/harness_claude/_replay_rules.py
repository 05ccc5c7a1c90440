"""What a replay must know of the CLI's wire."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from harness_claude._wire import ControlDialect, Json
from harness_protocol.transport import Head, ReplayRules, RequestId


class ClaudeRules(ReplayRules):
    dialect = ControlDialect()
    prompts = ("user",)
    interrupts = ("interrupt",)
    own_ids = ("uuid",)
    defaults: ClassVar[Mapping[str, object]] = {"get_settings": {}}

    def head(self, message: Json) -> Head:
        match message:
            case {"type": "control_request", "request_id": id, "request": {"subtype": method}}:
                return Head(method, id, message["request"])
            case {"type": "control_response", "response": {"request_id": id, "subtype": outcome}}:
                return Head(id=id, is_error=outcome != "success")
        return Head(message.get("type"), params=message)

    def with_id(self, reply: Json, id: RequestId) -> Json:
        return reply | {"response": reply["response"] | {"request_id": id}}

    def describe(self, prompt: Head, messages: Sequence[Json]) -> Json:
        content = prompt.params["message"]["content"]
        facts = {
            "api": "anthropic-messages",
            "prompt": content if isinstance(content, str) else content[-1].get("text", ""),
            "compacts": not prompt.params.get("client_composed"),
        }
        for message in messages:
            match message:
                case {"subtype": "init", "model": str(model), "cwd": str(cwd)}:
                    return facts | {"model": model, "workspace": cwd}
        return facts
