"""Short ways to call a `SessionStore`."""

import anyio

from harness_host import events
from harness_host.store._turn_records import (
    Changes,
    Ending,
    NewTurn,
    Request,
)
from harness_protocol import Approval, Entry, TokenUsage, TurnResult

CHOICE = {"channel": None, "model": "p/m", "runtime": "r"}
DONE = TurnResult(status="completed", text="done", model="p/m", runtime="r")
HUGE = "é\0" * 600_000


def said(text):
    return {0: Entry("user", text)}


def asking(claim, number=1, **fields):
    id, fields = f"{claim.id}-{number}", fields or {"approval": Approval(tool="refund")}
    return Request(id=id, session=claim.session, turn_id=claim.id, is_deferred=True, **fields)


async def begin(store, id, claim=None, key="s", **changes):
    turn = NewTurn(id=id, session=key)
    return (await store.turns.begin(turn, claim, Changes(**changes), **CHOICE))[0]


async def end(store, claim, after=0, **changes):
    changes = Changes(events=[events.TurnEnded(DONE)], after=after, **changes)
    ending = Ending(result=DONE, heard=True, usage={"p/m": TokenUsage(1)})
    return await store.turns.end(claim, changes, ending)


async def submit(store, id, key="s", **fields):
    turn = NewTurn(id=id, session=key, is_submitted=True, **fields)
    await store.turns.submit(turn, None, said(id), b"{}")


async def claim_on(store, id):
    return taken[0] if (taken := await store.turns.take(id)) else None


async def work_on(store, id, key="s"):
    return await begin(store, id, await claim_on(store, id), key)


async def ready(store):
    return [turn.id for turn in await store.turns.ready(99, ())]


async def state_of(store, id):
    return (await store.turns.find([id]))[id].state


async def whole_log(store, id, after=0):
    log = []
    while (page := await store.turns.log(id, log[-1][0] if log else after)).events:
        log += page.events
    return log


async def eventually(ask, expected):
    """Wait for what reaches other hosts a moment after the call that causes it."""
    with anyio.fail_after(30):
        while await ask() != expected:
            await anyio.sleep(0.005)
