"""Research capture: an `agent_end` hook that appends each finished run to a file."""

import msgspec
from msgspec.structs import replace

from harness_host._files import open_private
from harness_protocol import Secrets, run_in_thread
from harness_protocol.hooks import EndEvent, Hook


def research_capture(path: str, secrets: Secrets) -> Hook:
    def append(line: bytes) -> None:
        with open_private(path, "ab") as file:
            file.write(line)  # One write, so that lines of several processes do not mix.

    async def capture(event: EndEvent) -> None:
        # Drop the result's copy of the answer. The entries hold it too, and there the secrets that
        # only its turn knew are already masked.
        run = replace(event, result=replace(event.result, text="", media=(), output=None))
        line = msgspec.json.encode(secrets.redact_json(run.to_dict())) + b"\n"
        await run_in_thread(append, line)

    return capture
