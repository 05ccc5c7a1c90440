"""A harness that puts the questions which its prompt describes, and says the answers backwards.

At the prompt "Stop", it fails as a harness does that keeps to its budget by itself.
"""

import json

import msgspec

from harness_protocol import AttemptResult, Contract, Harness, Question, Support, events, serve
from harness_protocol.errors import BudgetError


class Asker(Harness):
    id, version = "asker", "1.0"
    contract = Contract(access=("read-only",), questions=True)

    def supports(self, route, *, pinned):
        return Support(True)

    async def run(self, attempt, host):
        if attempt.prompt == "Stop":
            raise BudgetError("no max_tool_calls are left")
        for plan in ("# Ask", ""):
            host.emit(events.PlanUpdated(text=plan))
        answers = await host.ask(msgspec.json.decode(attempt.prompt, type=list[Question]))
        backwards = {id: [text[::-1] for text in texts] for id, texts in answers.items()}
        host.emit(events.Message("m", f"got {json.dumps(backwards)}"))
        return AttemptResult()


if __name__ == "__main__":
    serve(Asker())
