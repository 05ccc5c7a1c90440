"""What a replay must know of Codex's wire."""

from collections.abc import Sequence

from harness_codex._wire import Json
from harness_protocol.transport import Head, ReplayRules

_ACCESS = {"readOnly": "read-only", "dangerFullAccess": "full"}


class CodexRules(ReplayRules):
    prompts = ("turn/start", "thread/compact/start")
    interrupts = ("turn/interrupt",)
    cues = ("turn/steer",)
    openings = ("thread/start", "thread/resume", "thread/fork")
    sandboxes_itself = True

    def head(self, message: Json) -> Head:
        head = super().head(message)
        match head.params:
            case {"serviceName": "harness-host-hooks"}:  # A replay installs no hooks.
                return head._replace(method="thread/start for hooks")
        return head

    def edit(self, message: Json) -> Json:
        match message:
            case {"result": {"thread": {"path": _} as thread} as result}:
                return message | {"result": {**result, "thread": {**thread, "path": None}}}
        return message

    def describe(self, prompt: Head, messages: Sequence[Json]) -> Json:
        facts: Json = {"api": "openai-responses", "compacts": prompt.method != "turn/start"}
        for message in messages:
            match message:
                case {"params": {"model": str(model), "cwd": str(cwd)}}:
                    facts |= {"model": model, "workspace": cwd}
            if message.get("params") is prompt.params:
                break
        match prompt.params:
            case {"sandboxPolicy": {"type": str(policy)}}:
                facts["access"] = _ACCESS.get(policy, "workspace-write")
        texts = (part.get("text", "") for part in prompt.params.get("input", ()))
        return facts | {"prompt": "".join(texts)}
