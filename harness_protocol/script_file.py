"""A test double's script as a JSON file, for tests in any language.

It is a list of objects. One key of each names the step and holds its first argument, and the others
are its further arguments::

    [{"think": "Where is it?"}, {"call": "order_status", "arguments": {"id": 7}}, {"say": "Here."}]
"""

import difflib
import json
import os
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from harness_protocol import script
from harness_protocol.errors import InputError
from harness_protocol.script import Step

__all__ = ["JsonStep", "read_script", "script_schema"]

_Count = Annotated[int, Meta(ge=0)]
_Seconds = Annotated[float, Meta(ge=0, le=86_400)]
_POLL_SECONDS = 0.01


class JsonStep(msgspec.Struct, frozen=True, forbid_unknown_fields=True, rename="camel"):
    """The JSON form of one kind of step. Its first field has the step's name."""

    def step(self) -> Step:
        """Raises `ValueError` for a value that the step cannot take."""
        raise NotImplementedError


class _Streamed(JsonStep, frozen=True, kw_only=True):
    deltas: _Count | None = None
    pace: _Seconds = 0


class SayStep(_Streamed, frozen=True):
    """Give the final answer, which ends the turn."""

    say: str
    labelled: bool = True

    def step(self) -> Step:
        return script.say(self.say, deltas=self.deltas, pace=self.pace, labelled=self.labelled)


class CommentStep(_Streamed, frozen=True):
    """Say something on the way to the answer."""

    comment: str

    def step(self) -> Step:
        return script.comment(self.comment, deltas=self.deltas, pace=self.pace)


class PartialStep(_Streamed, frozen=True):
    """Begin a message, which a later step finishes or abandons."""

    partial: str

    def step(self) -> Step:
        return script.partial(self.partial, deltas=self.deltas, pace=self.pace)


class ThinkStep(_Streamed, frozen=True):
    """Stream reasoning."""

    think: str

    def step(self) -> Step:
        return script.think(self.think, deltas=self.deltas, pace=self.pace)


class PlanStep(JsonStep, frozen=True):
    """Publish a plan, of which the first `done` steps are completed."""

    plan: list[str]
    done: Annotated[int, Meta(ge=0, le=10_000)] = 0

    def step(self) -> Step:
        return script.plan(*self.plan, done=self.done)


class ShellStep(JsonStep, frozen=True):
    """Run a command. A fake runtime runs nothing, and reports `output` and `exitCode`."""

    shell: str
    approval: str | None = None
    output: str = ""
    exit_code: int = 0

    def step(self) -> Step:
        return script.shell(
            self.shell, approval=self.approval, output=self.output, exit_code=self.exit_code
        )


class PatchStep(JsonStep, frozen=True):
    """Create the file at this path with the runtime's editing tool."""

    patch: str
    content: str

    def step(self) -> Step:
        return script.patch(self.patch, self.content)


class QuestionStep(JsonStep, frozen=True):
    """Ask the user."""

    question: str
    options: list[str] = []

    def step(self) -> Step:
        return script.question(self.question, *self.options)


class CallStep(JsonStep, frozen=True):
    """Call a tool. Arguments that are a string are sent as they are, so they can be bad JSON."""

    call: str
    arguments: dict[str, Any] | str = {}

    def step(self) -> Step:
        return script.call(self.call, self.arguments)


class TogetherStep(JsonStep, frozen=True):
    """Use several tools in one reply."""

    together: Annotated[list[Any], Meta(min_length=1)]


class UsageStep(JsonStep, frozen=True):
    """Set the input and output tokens of the reply that follows."""

    usage: tuple[_Count, _Count]
    cached: _Count = 0
    reasoning: _Count = 0

    def step(self) -> Step:
        return script.usage(*self.usage, cached=self.cached, reasoning=self.reasoning)


class RerouteStep(JsonStep, frozen=True):
    """Have this model serve the reply that follows."""

    reroute: str

    def step(self) -> Step:
        return script.reroute(self.reroute)


class EmptyStep(JsonStep, frozen=True):
    """End the turn without an answer."""

    empty: Literal[True]

    def step(self) -> Step:
        return script.empty()


class FailStep(JsonStep, frozen=True):
    """Fail as a provider does, with this HTTP status."""

    fail: Annotated[int, Meta(ge=100, le=599)]
    code: str | None = None
    message: str | None = None
    retry_after: _Seconds | Annotated[str, Meta(pattern=r"^[ -~]*$(?!\n)")] | None = None
    in_stream: bool = False

    def step(self) -> Step:
        return script.fail(
            self.fail,
            self.code,
            message=self.message,
            retry_after=self.retry_after,
            in_stream=self.in_stream,
        )


class CutStep(JsonStep, frozen=True):
    """Drop the connection to the model in the middle of its reply."""

    cut: Literal[True]

    def step(self) -> Step:
        return script.cut()


class WaitStep(JsonStep, frozen=True):
    """Stop here until the file at this path exists. A relative path starts at the script."""

    wait: Annotated[str, Meta(min_length=1)]


class PauseStep(JsonStep, frozen=True):
    """Be silent for this many seconds."""

    pause: _Seconds

    def step(self) -> Step:
        return script.pause(self.pause)


_COMMON: tuple[type[JsonStep], ...] = (
    *(SayStep, CommentStep, PartialStep, ThinkStep, PlanStep, ShellStep, PatchStep, QuestionStep),
    *(CallStep, TogetherStep, UsageStep, RerouteStep, EmptyStep, FailStep, CutStep, WaitStep),
    PauseStep,
)


class _FileGate(script.Gate):
    """A gate that another process opens, by making a file."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    def hold(self, closing: threading.Event) -> None:
        while not (os.path.exists(self._path) or closing.wait(_POLL_SECONDS)):
            pass


def read_script(path: str | os.PathLike[str], extra: Iterable[type[JsonStep]] = ()) -> list[Step]:
    """The steps in a file. `extra` are the kinds of step that only the caller's double can play.

    Raises `InputError`, which names the file and the step.
    """
    try:
        written = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"cannot read the script {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"the script {path} is not JSON: {error}") from None
    if not isinstance(written, list):
        raise InputError(f'the script {path} must be a list of steps, such as [{{"say": "Hi"}}]')
    kinds, folder, steps = _by_name(extra), Path(path).absolute().parent, []
    for index, each in enumerate(written):
        try:
            steps.append(_step(each, kinds, folder))
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise InputError(f"the script {path}, step {index + 1} ($[{index}]): {error}") from None
    return steps


def script_schema(extra: Iterable[type[JsonStep]] = ()) -> dict[str, Any]:
    """The JSON Schema of the files that `read_script` takes."""
    references, definitions = msgspec.json.schema_components(list(_by_name(extra).values()))
    definitions["TogetherStep"]["properties"]["together"]["items"] = {"$ref": "#/$defs/Step"}
    counts = {"type": "array", "items": {"type": "integer", "minimum": 0}}
    definitions["UsageStep"]["properties"]["usage"] = {**counts, "minItems": 2, "maxItems": 2}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Script",
        "description": "The steps that a test double plays, in order.",
        "type": "array",
        "items": {"$ref": "#/$defs/Step"},
        "$defs": {"Step": {"title": "Step", "anyOf": list(references)}, **definitions},
    }


def _by_name(extra: Iterable[type[JsonStep]]) -> dict[str, type[JsonStep]]:
    return {kind.__struct_encode_fields__[0]: kind for kind in (*_COMMON, *extra)}


def _step(written: object, kinds: Mapping[str, type[JsonStep]], folder: Path) -> Step:
    if not (isinstance(written, dict) and written):
        raise ValueError('a step must be an object, such as {"say": "Hi"}')
    match [key for key in written if key in kinds]:
        case [name]:
            form = msgspec.convert(written, kinds[name])
        case []:
            raise ValueError(_unknown(next(iter(written)), kinds))
        case names:
            raise ValueError(f"it is both {' and '.join(names)}; give each an object of its own")
    if isinstance(form, WaitStep):
        return script.wait(_FileGate(folder / form.wait))
    if not isinstance(form, TogetherStep):
        return form.step()
    uses = [_step(each, kinds, folder) for each in form.together]
    tool_uses = [use for use in uses if isinstance(use, script.ToolUse)]
    if len(tool_uses) < len(uses):
        raise ValueError("together takes only steps that use a tool, such as call and shell")
    return script.together(*tool_uses)


def _unknown(name: str, kinds: Mapping[str, object]) -> str:
    close = difflib.get_close_matches(name, kinds, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"the steps are {', '.join(kinds)}"
    return f"unknown step {name!r}; {hint}"
