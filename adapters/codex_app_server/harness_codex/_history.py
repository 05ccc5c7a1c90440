"""Giving a thread the conversation that an attempt goes on from."""

from collections.abc import Sequence
from itertools import chain

from msgspec import Raw
from msgspec.structs import replace

from harness_codex import _params, _wire
from harness_codex._connection import CodexConnection
from harness_codex._home import list_thread
from harness_codex._rollout import read_last_turn
from harness_codex._threads import Thread
from harness_protocol import Attempt, Binding, Entry, HostLink
from harness_protocol.transport import RpcError


def mark(thread: Thread, turn_id: str | None) -> _wire.Json:
    """The data by which `rewound` finds the end of this turn, and `lacks_prompt` a later attempt.

    A subagent's thread is not rewound with its parent's, and could tell the model of undone turns.
    """
    if thread.subagents or thread.subagent_totals:
        return {}
    return {"turn": turn_id, "attempt": thread.revision}


def is_marked(binding: Binding) -> bool:
    """Whether its last attempt marked the binding, so that `lacks_prompt` can judge the next."""
    return bool(binding.data.get("turn")) and binding.data.get("attempt") == binding.revision


async def lacks_prompt(thread: Thread, binding: Binding) -> bool:
    """Whether an attempt was bound after the marked one, but never began a turn in the thread.

    That happens if the host is killed in between. It takes the thread to have that prompt.
    """
    if binding.data.get("attempt") in (None, binding.revision):
        return False
    last = await read_last_turn(thread.path)
    return bool(last) and last[0].get("turn_id", "") == binding.data["turn"]


async def rewound(connection: CodexConnection, attempt: Attempt, params: _wire.Json) -> Attempt:
    """After a rewind, the attempt bound to a native fork that ends at the last turn that was kept.

    Any other attempt is returned as it is. A native fork reads its past from its parent's file, so
    another session could not keep one once that file is erased. An older Codex copies every turn.
    """
    branch = attempt.branch
    if branch is None or branch.session != attempt.session or not connection.is_modern:
        return attempt
    if (turn_id := branch.binding.data.get("turn")) is None:
        return attempt
    point = {"threadId": branch.binding.thread, "lastTurnId": turn_id, "excludeTurns": True}
    try:
        fork = await connection.threads.start(params | point, method="thread/fork")
    except RpcError:
        return attempt
    connection.threads.release(fork)  # The attempt resumes it, as it would any bound thread.
    _list(connection, attempt, fork)
    binding = Binding(fork.id, branch.binding.data | {"ends": 0, "attempt": None})
    return replace(attempt, binding=binding, missed=(), branch=None)


async def catch_up(
    connection: CodexConnection,
    thread: Thread,
    attempt: Attempt,
    host: HostLink,
    data: _wire.Json,
    *,
    is_new: bool,
) -> Sequence[Entry]:
    """Bind the thread before anything is written to it, then tell and return what it missed.

    `data` is what the attempt would start a thread with. It is changed to what this thread has.
    """
    missed: Sequence[Entry] = attempt.missed
    news: list[list[_wire.Json]] = []
    if is_new:
        _list(connection, attempt, thread)
    if attempt.binding and is_new:
        missed = await host.history()
    elif attempt.binding:
        data["tools"] = attempt.binding.data.get("tools")
        if attempt.binding.data.get("setup") != data["setup"]:
            data["setup"] = None  # From now on, every turn sends its own setup.
            told = attempt.binding.data.get("instructions")
            if connection.is_modern and told != data["instructions"]:
                news = [[_params.instructions_message(attempt.instructions)]]
    thread.revision = attempt.id
    if attempt.session is not None:
        # The host need not store a binding that is as it was, so the last turn's mark stays in it.
        before = attempt.binding.data if attempt.binding and not is_new else {}
        bound = data | {key: before[key] for key in before.keys() & {"turn", "attempt"}}
        await host.bind(thread.binding(bound | {"instructions": None} if news else bound))
    for items in chain(_params.history_batches(missed), news):
        await _inject(connection, thread, items)
    return missed


async def take_up(
    connection: CodexConnection,
    thread: Thread,
    attempt: Attempt,
    told: Sequence[Entry],
    *,
    is_new: bool,
) -> Attempt:
    """Give the thread the results of a parked turn. Returns the attempt with what is left to say.

    An older Codex starts no turn without a message, so it is sent the prompt that tells it all.
    """
    if (continuation := attempt.continuation) is None or not connection.is_modern:
        return attempt
    from harness_codex._continuation import holds_results, image_items, result_items

    if not is_new:
        items = result_items(continuation.results, await read_last_turn(thread.path))
    elif holds_results(told, continuation.results):
        items = []
    else:
        return attempt
    shown, others = image_items(continuation.results, attempt.images)
    for batch in filter(None, (items, *([message] for message in shown))):
        await _inject(connection, thread, batch)
    return replace(attempt, prompt=continuation.prompt, images=others)


async def _inject(connection: CodexConnection, thread: Thread, items: list[_wire.Json]) -> None:
    params, place = {"threadId": thread.id, "items": items}, await connection.loads.enter()
    try:
        await connection.call("thread/inject_items", params, Raw)
    finally:
        connection.loads.leave(place)


def _list(connection: CodexConnection, attempt: Attempt, thread: Thread) -> None:
    """Note a session's new thread, so that it is erased with the session."""
    if attempt.session is not None and connection.account.source == "route":
        list_thread(connection.context.state_dir, attempt.session, thread.id)
