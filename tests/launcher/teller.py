"""A harness that runs its prompt as a shell command, and answers with all that it was given."""

import json
import os

import anyio

from harness_protocol import ACCESS_LEVELS, AttemptResult, Contract, Harness, Support, events, serve

CLAIMS = ("writable", "env", "skills", "files", "config")


class Teller(Harness):
    id, version = "teller", "1.2.3"
    contract = Contract(access=ACCESS_LEVELS, turns_per_child=8, **dict.fromkeys(CLAIMS, True))

    def __init__(self, config):
        self.config = config

    def supports(self, route, *, pinned):
        return Support(True)

    async def run(self, attempt, host):
        ran = await anyio.run_process(
            attempt.prompt.partition("\n")[0],
            cwd=attempt.workspace,
            env=os.environ | {"READABLE": " ".join(attempt.readable)},
        )
        told = {"output": ran.stdout.decode(), "config": self.config, "environ": dict(os.environ)}
        host.emit(events.Message("answer", json.dumps(attempt.to_dict() | told)))
        return AttemptResult()


if __name__ == "__main__":
    serve(Teller)
