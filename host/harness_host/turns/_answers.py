"""Answering a request from outside its turn."""

from collections.abc import Callable, Iterable, Mapping

from msgspec.structs import replace

from harness_host._errors import NotFoundError
from harness_host._handlers import ALWAYS, ApprovalRequest, InputRequest
from harness_host._spec import check_text
from harness_host.store._interface import Inbox
from harness_host.store._turn_records import Answer, Request
from harness_host.turns._approvals import public_form
from harness_host.turns._requests import Wait
from harness_host.turns._runner import Runner
from harness_protocol import parse_answers
from harness_protocol.errors import InputError

MAX_ANSWER_CHARACTERS = 1 << 20


async def open_requests(
    session: str | None, prefix: str, inbox: Inbox, runners: Iterable[Runner]
) -> list[ApprovalRequest | InputRequest]:
    requests = await inbox.requests(session, prefix)
    if session is None and not prefix:
        requests += (wait.request for wait in _of_one_offs(runners) if not wait.is_over)
    return list(map(public_form, requests))


async def answer(
    id: str,
    value: object,
    prefix: str,
    inbox: Inbox,
    runners: Iterable[Runner],
    wake: Callable[[str], None],
) -> bool:
    """Store an answer. `wake` is then given its session, whose turn may be ready to go on.

    With a `prefix`, the requests of other sessions and of one-off turns count as unknown.
    """
    check_text(id, "a request's id")
    for runner in () if prefix else runners:
        if runner.spec.session is None and runner.has_asked(id):
            if (wait := runner.requests.open.get(id)) is None or wait.is_over:
                return False
            wait.end(_checked(wait.request, value))
            return True
    request = await inbox.request(id, prefix)
    if request is False:
        raise NotFoundError(f"there is no request {id!r}; `harness-host requests list` shows them")
    if request is True or not await inbox.answer(id, _checked(request, value)):
        return False
    assert request.session is not None
    wake(request.session)
    return True


def _of_one_offs(runners: Iterable[Runner]) -> list[Wait]:
    """Nothing of a one-off turn is stored, so only its own host knows its requests."""
    one_offs = (runner for runner in runners if runner.spec.session is None)
    return [wait for runner in one_offs for wait in runner.requests.open.values()]


def _checked(request: Request, value: object) -> Answer:
    """The value as an answer. No error quotes it, since it may be a secret."""
    kind = type(value).__name__
    if request.approval is not None:
        if value is ALWAYS:
            return "always"
        if not isinstance(value, bool):
            raise InputError(
                f"request {request.id} asks for an approval and has no questions; it takes True or "
                f"False, or ALWAYS, not a {kind}"
            )
        return value
    if not isinstance(value, str | Mapping):
        raise InputError(
            f"request {request.id} asks questions; give a text, or a mapping from their ids to "
            f"answers, not a {kind}"
        )
    questions, ids = request.questions, [question.id for question in request.questions]
    if isinstance(value, Mapping) and any(id not in ids for id in value):
        raise InputError(f"request {request.id} has only the questions {', '.join(ids)}")
    for given in [value] if isinstance(value, str) else value.values():
        for part in given if isinstance(given, list | tuple) else [given]:
            if not isinstance(part, int | float | None):
                _check_size(part)
    answers = parse_answers(questions, value)
    # Where free text is allowed, what matches no option counts too, and so gives itself away.
    written = parse_answers([replace(question, is_other=True) for question in questions], value)
    for question in questions:
        if len(written[question.id]) > len(answers[question.id]):
            labels = ", ".join(option.label for option in question.options)
            raise InputError(f"the answer to {question.id} must be one of {labels}, or its number")
    return answers


def _check_size(text: object) -> None:
    check_text(text, "an answer")
    if len(str(text)) > MAX_ANSWER_CHARACTERS:
        raise InputError(f"an answer is over the limit of {MAX_ANSWER_CHARACTERS:,} characters")
