"""The requests that need only the host, whatever the transport: each calls its public API."""

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import asdict

from harness_host import ALWAYS, ApprovalRequest, Host, HostError, InputRequest, Session, Turn
from harness_host._handlers import Always
from harness_host.server import _messages as wire
from harness_protocol import Record, TurnResult
from harness_protocol.events import AnyEvent
from harness_protocol.stdio.messages import Empty, SteerResult


async def query(host: Host, method: str, params: Any) -> Record:
    """Answer a method of `METHODS`, given its decoded params. A turn must be named by its id."""
    match method:
        case "turn/submit":
            turn = await host.session(params.session).submit(params.prompt, **turn_options(params))
            return wire.Submitted(turn.id)
        case "turn/status" | "turn/wait" | "turn/steer" | "turn/interrupt":
            return await query_turn(await host.turn(params.turn_id), method, params)
        case "request/list":
            return wire.Requests(list(map(_tagged, await host.requests(**asdict(params)))))
        case "request/answer":
            return wire.Answered(await host.answer(params.id, answer_in(params)))
        case "host/drain":
            await host.aclose(params.seconds)
            return Empty()
        case "session/list":
            return wire.Sessions(await host.sessions(**asdict(params)))
        case "session/usage":
            return wire.UsageByModel(await host.usage(**asdict(params)))
        case "session/prune":
            return wire.Pruned(await host.prune(**asdict(params)))
        case "session/search":
            return wire.Hits(await host.search(**asdict(params)))
        case "model/list":
            return wire.Models(await host.models())
        case "model/select":
            return host.select(**asdict(params))
        case "harness/list":
            return wire.Harnesses(await host.harnesses())
        case _:
            return await _query_session(host.session(params.session), method, params)


async def follow(
    host: Host, params: wire.EventsParams, tell: Callable[[AnyEvent, int], Awaitable[None]]
) -> TurnResult:
    """Answer `turn/events`: give `tell` each event with its `seq`, and return the turn's result."""
    turn = await host.turn(params.turn_id)
    async for seq, event in turn.events(params.after):
        await tell(event, seq)
    return await failure_as_result(turn.wait())


def turn_options(params: wire.PromptParams) -> dict[str, Any]:
    """The params that are options of a turn, under the library's names."""
    options = {name: getattr(params, name) for name in wire.PromptParams.__struct_fields__}
    del options["prompt"]
    options["output"] = options.pop("output_schema")
    return options


def decision(approved: wire.Approved) -> bool | Always:
    """The answer to an approval, as the library spells it."""
    return ALWAYS if approved == "always" else approved


def answer_in(params: wire.AnswerParams) -> Any:
    """The answer to a request of either kind, as the library spells it."""
    return params.answers if params.approved is None else decision(params.approved)


async def failure_as_result(turn: Awaitable[TurnResult]) -> TurnResult:
    try:
        return await turn
    except HostError as error:
        if error.result is None:
            raise
        return error.result


def _tagged(request: ApprovalRequest | InputRequest) -> wire.OpenApproval | wire.OpenInput:
    kind = wire.OpenApproval if isinstance(request, ApprovalRequest) else wire.OpenInput
    return kind(**asdict(request))


async def query_turn(turn: Turn, method: str, params: Any) -> Record:
    """Answer a method about one turn, whose handle the caller has."""
    match method:
        case "turn/status":
            return await turn.status()
        case "turn/wait":
            return await failure_as_result(turn.wait())
        case "turn/steer":
            return SteerResult(await turn.steer(params.text))
        case "turn/interrupt":
            is_found = await turn.state() != "ended"
            await turn.interrupt()
            return wire.Found(is_found)
    raise NotImplementedError(method)


async def _query_session(session: Session, method: str, params: Any) -> Record:
    match method:
        case "session/status":
            return await session.status()
        case "session/transcript":
            return wire.Transcript(await session.transcript(archived=params.archived))
        case "session/setModel":
            await session.set_model(params.model)
            return Empty()
        case "session/interrupt":
            return wire.Found(await session.interrupt())
        case "session/fork":
            return wire.Forked((await session.fork(params.key, at=params.at)).key)
        case "session/rewind":
            return wire.Rewound(await session.rewind(params.turn_id))
        case "session/reset":
            return wire.Found(await session.reset())
        case "session/delete":
            return wire.Found(await session.delete())
    raise NotImplementedError(method)
