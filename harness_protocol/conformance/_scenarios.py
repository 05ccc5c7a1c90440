"""The prompts that make a harness do each thing under test, which its author supplies."""

from os import PathLike
from pathlib import Path

import msgspec

from harness_protocol._contract.context import Seconds
from harness_protocol._data.attempt import Route
from harness_protocol._data.record import Record
from harness_protocol.errors import InputError

_MAX_CHARACTERS = 256 << 10


class Scenarios(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Prompts for the conformance checks. A check whose prompt is missing is not tested.

    `prompt` gets a plain answer. `busy` keeps the turn going until it is interrupted. `tool` calls
    the host tool `conformance_lookup`, and repeats its result in the answer. `native_tool` runs
    one of the harness's own tools, `write` creates a file in the workspace, and `approval` asks
    before it runs one. `question` asks a person, and repeats the reply. `structured` is answered as
    `{"answer": "..."}`. `recall` repeats the latest code word in the conversation, and `image`
    names the colour of the attached image. `command` runs the shell command that takes the place of
    `{command}` in it. `instructed` repeats the code word that the system prompt gives.
    """

    prompt: str = "Say hello."
    busy: str | None = None
    tool: str | None = None
    native_tool: str | None = None
    write: str | None = None
    approval: str | None = None
    question: str | None = None
    structured: str | None = None
    recall: str | None = None
    image: str | None = None
    command: str | None = None
    instructed: str | None = None
    route: Route = Route(provider="conformance", model="m1")
    env: dict[str, str] = {}
    timeout_seconds: Seconds = 30
    request_timeout_seconds: Seconds = 5

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Scenarios":
        """Read a JSON or JSON5 file, whose keys are camelCase. Raises `InputError`."""
        import json5

        try:
            with Path(path).open(encoding="utf-8-sig") as file:
                text = file.read(_MAX_CHARACTERS + 1)
            if len(text) > _MAX_CHARACTERS:
                raise ValueError(f"it is over the limit of {_MAX_CHARACTERS:,} characters")
            return msgspec.convert(json5.loads(text), cls)
        except (OSError, ValueError, RecursionError) as error:
            keys = ", ".join(cls.__struct_encode_fields__)
            raise InputError(
                f"cannot use the scenarios in {path}: {error} (keys: {keys})"
            ) from None
