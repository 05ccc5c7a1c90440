"""A turn's requests as AG-UI's interrupts, and the entries of `resume` as their answers."""

from typing import Any

from msgspec.structs import replace

from harness_host.http._ag_ui._events import AgUiInterrupt
from harness_host.http._ag_ui._input import AgUiResumeEntry, convert
from harness_host.server import _messages as wire
from harness_protocol import Question, Record, format_questions
from harness_protocol.errors import InputError
from harness_protocol.events import ApprovalRequested, InputRequested

_SHORT_CHARACTERS = 10_000


class _Payload(Record, frozen=True):
    approved: wire.Approved | None = None
    answers: wire.Answers | None = None
    edited_args: Any = None


def turn_id_of(request_id: str) -> str:
    """A request's id is its turn's and a number."""
    return request_id.rpartition("-")[0]


def approval_interrupt(request: ApprovalRequested, call_id: str | None) -> AgUiInterrupt:
    question = f"Allow {request.tool}?"
    return AgUiInterrupt(
        id=request.id,
        reason="confirmation" if call_id is None else "tool_call",
        message="\n".join(filter(None, (question, request.command, request.reason))),
        tool_call_id=call_id,
        response_schema=_object_of(approved={"type": "boolean"}),
        metadata=request.to_dict(),
    )


def input_interrupt(request: InputRequested) -> AgUiInterrupt:
    answers = _object_of(**{question.id: _schema_of(question) for question in request.questions})
    return AgUiInterrupt(
        id=request.id,
        reason="input_required",
        message=format_questions(request.questions),
        response_schema=_object_of(answers=answers),
        metadata=request.to_dict(),
    )


def shortened(interrupt: AgUiInterrupt) -> AgUiInterrupt:
    """For a request that is too big for a client, which could then never resume."""
    message = (
        f"{interrupt.message[:_SHORT_CHARACTERS]}\n(`GET /v1/requests` has the whole request.)"
    )
    return replace(interrupt, message=message, metadata={})


def answer_in(entry: AgUiResumeEntry, where: str) -> wire.AnswerParams:
    """The answer in an entry that is `resolved`. `where` names the entry, for errors."""
    given = entry.payload
    if isinstance(given, bool | str):
        given = {"approved" if isinstance(given, bool) else "answers": given}
    payload = convert({} if given is None else given, _Payload, f"{where}.payload")
    if payload.edited_args is not None:  # To ignore it would approve what the person has changed.
        raise InputError(f"`{where}.payload.editedArgs`: a call can only be approved as it is")
    if (payload.approved is None) == (payload.answers is None):
        raise InputError(f"`{where}.payload` needs exactly one of `approved` and `answers`")
    return wire.AnswerParams(entry.interrupt_id, payload.approved, payload.answers)


def _schema_of(question: Question) -> dict[str, Any]:
    one: dict[str, Any] = {"type": "string"}
    if question.options:
        one["examples" if question.is_other else "enum"] = [o.label for o in question.options]
    if question.is_secret:
        one["format"] = "password"
    schema = {"type": "array", "items": one} if question.multi_select else one
    return {**schema, "title": question.question}


def _object_of(**properties: object) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}
