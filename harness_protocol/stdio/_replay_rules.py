"""What a replay must know of Harness Protocol 1."""

from collections.abc import Sequence

from harness_protocol.transport._recording import Head, Json, ReplayRules


class StdioRules(ReplayRules):
    prompts = ("turn/run", "session/compact")
    interrupts = ("turn/interrupt",)
    cues = ("turn/steer",)
    own_ids = ("attemptId",)
    sandboxes_itself = True

    def is_greeting(self, head: Head) -> bool:
        return isinstance(head.params, dict) and "protocolVersions" in head.params

    def describe(self, prompt: Head, messages: Sequence[Json]) -> Json:
        attempt: Json = prompt.params
        route = {name: attempt["route"].get(name) for name in ("provider", "model", "api")}
        kept = ("prompt", "session", "workspace", "access", "outputSchema")
        facts = {name: attempt[name] for name in kept if name in attempt}
        return facts | route | {"compacts": prompt.method != "turn/run"}
