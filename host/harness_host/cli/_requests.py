"""`harness-host requests` and its subcommands, which answer for a turn of any process."""

import sys
from collections.abc import Mapping, Sequence

import click

from harness_host import ALWAYS, ApprovalRequest, Host, InputRequest
from harness_host._handlers import Always
from harness_host.cli._keyboard import Keyboard
from harness_host.cli._options import examples, json_option
from harness_host.cli._print import (
    one_line,
    paint,
    print_json,
    print_line,
    print_warning,
    to_json,
)
from harness_host.cli._query import query
from harness_host.cli._request_text import describe_with_commands, how_to_answer
from harness_host.cli._stdin import read_stdin
from harness_host.cli._waits import warn_if_no_worker
from harness_protocol.errors import InputError

_ID = "5f0c1d2e3a4b6978-1"
_DONE = {True: "approved", False: "denied", ALWAYS: "approved for the rest of its session"}


@click.group(
    "requests",
    epilog=examples("harness-host requests list", f"harness-host requests approve {_ID}"),
)
def command() -> None:
    """Work with the approvals and questions that wait for a person. The first answer counts."""


@command.command("list", epilog=examples("harness-host requests list --session acme:42"))
@click.option("--session", metavar="KEY", help="List only this session's requests.")
@json_option
def list_requests(session: str | None, as_json: bool) -> None:
    """Print each open request in full, oldest first."""
    requests = query(lambda host: host.requests(session))
    if as_json:
        print_json(requests)
        return
    if not requests:
        print_line("No request is waiting.", err=True)
    for number, request in enumerate(requests):
        if number:
            print_line()
        print_request(request)


@command.command(
    epilog=examples(
        f"harness-host requests approve {_ID}", f"harness-host requests approve {_ID} --always"
    )
)
@click.argument("id")
@click.option(
    "--always", is_flag=True, help="Allow the identical call for the rest of its session."
)
@json_option
def approve(id: str, always: bool, as_json: bool) -> None:
    """Allow the action that a request describes."""
    query(lambda host: _decide(host, id, ALWAYS if always else True, as_json))


@command.command(epilog=examples(f"harness-host requests deny {_ID}"))
@click.argument("id")
@json_option
def deny(id: str, as_json: bool) -> None:
    """Refuse an action. The model is told, and its turn goes on."""
    query(lambda host: _decide(host, id, False, as_json))


@command.command(
    epilog=examples(
        f"harness-host requests answer {_ID}",
        f'harness-host requests answer {_ID} 2 "By Friday"',
        f"harness-host requests answer {_ID} - < token.txt",
    )
)
@click.argument("id")
@click.argument("texts", nargs=-1, metavar="[ANSWER... | -]")
@click.option("--skip", is_flag=True, help="Let the turn go on with no answer.")
@json_option
def answer(id: str, texts: tuple[str, ...], skip: bool, as_json: bool) -> None:
    """Answer a request's questions, with one ANSWER for each: a text or a choice's number.

    With no ANSWER, they are asked on the terminal, which hides a secret. With -, the answers are
    read from stdin, one on each line.
    """
    if skip and texts:
        raise click.UsageError("Give either answers or --skip.")
    if texts == ("-",) and sys.stdin.isatty():
        texts = ()  # Reading it as a file would echo a secret.
    piped = read_stdin() if texts == ("-",) else None

    async def send(host: Host) -> None:
        request = await _find(host, id)
        if not isinstance(request, InputRequest):
            raise InputError(f"request {id} asks for approval; use {how_to_answer(request)}")
        reply = {} if skip else await _reply(request, texts if piped is None else [piped])
        if piped is None and texts and any(question.is_secret for question in request.questions):
            print_warning("others can read a command line; give a secret at the prompt, or with -")
        if not await host.answer(id, reply):
            raise _too_late(id)
        if as_json:
            print_json({"request": id, "answered": True})
        else:
            print_line(f"Request {id} was {'skipped' if skip else 'answered'}.")
        await warn_if_no_worker(host, request.turn_id)

    query(send)


def print_request(request: ApprovalRequest | InputRequest) -> None:
    about = f"  turn {request.turn_id} · session {one_line(request.session or '')}"
    print_line(paint(request.id, bold=True), paint(about, dim=True))
    for line in describe_with_commands(request, fd=1):
        print_line(line)


async def _decide(host: Host, id: str, decision: bool | Always, as_json: bool) -> None:
    request = await _find(host, id)
    if not isinstance(request, ApprovalRequest):
        raise InputError(f"request {id} asks questions; use {how_to_answer(request)}")
    if not await host.answer(id, decision):
        raise _too_late(id)
    if as_json:
        print_json({"request": id, "approved": decision})
    else:
        done = _DONE[decision]
        print_line(f"Request {id}, for {one_line(request.tool)}, was {done}.")
    await warn_if_no_worker(host, request.turn_id)


async def _find(host: Host, id: str) -> ApprovalRequest | InputRequest:
    for request in await host.requests():
        if request.id == id:
            return request
    # Only `answer` can tell an unknown id, for which it raises, from a request that is over. No
    # request takes this value, so one that has opened just now stays open.
    await host.answer(id, {"": ""})
    raise _too_late(id)


def _too_late(id: str) -> InputError:
    return InputError(f"request {id} was already answered or withdrawn, so nothing was changed")


async def _reply(request: InputRequest, texts: Sequence[str]) -> str | Mapping[str, str]:
    """The reply to the questions, from `texts`, or from the terminal if there are none."""
    ids = [question.id for question in request.questions]
    reply: str | dict[str, str]
    if not texts:
        if (keyboard := Keyboard.find()) is None:
            raise InputError("there is no terminal to ask on; give the answers, or - to read stdin")
        reply = await keyboard.ask(request.questions)
        texts = list(reply.values())
    elif len(texts) == len(ids):
        reply = dict(zip(ids, texts, strict=True))
    elif len(texts) == 1 and len(texts[0].split("\n")) == len(ids):
        reply = texts[0]
    else:  # An answer cannot be taken back, so we do not guess which question was meant.
        raise InputError(f"request {request.id} takes one answer for each of {to_json(ids)}")
    if not any(text.strip() for text in texts):  # As from a shell variable that is not set.
        raise InputError("the answer is empty; --skip lets the turn go on without one")
    return reply
