"""`ALWAYS` allows one action for the rest of a session."""

import anyio
import pytest
from msgspec.structs import replace

from durable.support import (
    PIN,
    PUSH,
    client,
    parked,
    refund_tool,
    refunding,
    talk,
    until,
    worker,
)
from each_store import ON_EACH_STORE
from harness_host import ALWAYS, DEFER, errors, events
from harness_protocol import Approval, ToolCall
from puppet import Puppet, host_of

pytestmark = ON_EACH_STORE


class Person:
    """Says `ALWAYS` the first time, and no after that."""

    def __init__(self):
        self.asked = []

    async def __call__(self, request):
        self.asked.append(request.arguments)
        return ALWAYS if len(self.asked) == 1 else False


def asking(*approvals):
    """A play that asks for each approval, and answers with what it was told."""

    async def play(attempt, host):
        host.emit(events.Message("m", str([await host.approve(each) for each in approvals])))

    return Puppet(play)


async def test_the_identical_call_is_allowed_in_later_turns_and_other_hosts():
    ran, person = [], Person()
    async with host_of(Puppet(refunding), tools=[refund_tool(ran)], approve=person) as host:
        await talk(host.session("s"), "7", "7", "8")
        await host.session("other").run("7")
    async with host_of(Puppet(refunding), tools=[refund_tool(ran)]) as host:
        await talk(host.session("s"), "7", "8")
    assert ran == [7, 7, 7]
    assert [arguments["order"] for arguments in person.asked] == [7, 8, 7]


PATCH = Approval(tool="apply_patch", arguments={"paths": ["a"]}, diff="+one")
CONSENT = Approval(tool="mcp__bank", arguments={"id": 1}, reason="Run the tool show?")


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        (PUSH, replace(PUSH, item_id="2", reason="once more"), True),
        (PUSH, replace(PUSH, arguments={"description": "Push", **PUSH.arguments}), True),
        (PUSH, replace(PUSH, command="git push -f"), False),
        (PUSH, replace(PUSH, arguments={**PUSH.arguments, "cwd": "/"}), False),
        (PUSH, replace(PUSH, tool="ssh"), False),
        (PATCH, replace(PATCH, reason="once more"), True),
        (PATCH, replace(PATCH, diff="+two"), False),
        (CONSENT, CONSENT, True),
        (CONSENT, replace(CONSENT, reason="Run the tool close?"), False),
        (CONSENT, replace(CONSENT, arguments={"id": True}), False),
    ],
)
async def test_what_counts_as_the_identical_call(first, second, is_same):
    async with host_of(asking(first, second), approve=Person()) as host:
        assert (await host.session("s").run("go")).text == str([True, is_same])


async def test_it_holds_only_in_the_workspace_and_at_the_access_where_it_was_given(workspace):
    async with host_of(asking(PUSH), approve=Person(), access="workspace-write") as host:
        options = [{}, {"workspace": workspace}, {"access": "read-only"}, {}]
        told = [(await host.session("s").run("go", **each)).text for each in options]
    assert told == ["[True]", "[False]", "[False]", "[True]"]


@pytest.mark.parametrize(
    ("change", "holds"), [("reset", False), ("delete", False), ("fork", False), ("rewind", True)]
)
async def test_it_belongs_to_one_conversation(change, holds):
    async with host_of(asking(PUSH), approve=Person()) as host:
        (id,) = await talk(session := host.session("s"), "go")
        if change == "fork":
            session = await session.fork("f")
        else:
            await getattr(session, change)(*([id] if change == "rewind" else []))
        assert (await session.run("go")).text == str([holds])


async def test_an_answer_to_a_turn_from_before_a_reset_allows_nothing_after_it():
    async with host_of(asking(PUSH)) as host, client() as other:
        turn = await host.session("s").start("go", approve=DEFER)
        request = await until(turn, events.ApprovalRequested)
        await other.session("s").reset()
        await other.answer(request.id, ALWAYS)
        assert (await turn.wait()).text == "[True]"
        assert (await host.session("s").run("go")).text == "[False]"


async def test_in_a_one_off_turn_it_lasts_for_that_turn():
    async with host_of(asking(PUSH, PUSH), approve=DEFER) as host:
        async with host.stream("go") as turn:
            async for event in turn:
                if isinstance(event, events.ApprovalRequested):
                    await host.answer(event.id, ALWAYS)
        assert turn.result.text == "[True, True]"
        assert (await host.run("go", approve=lambda _: False)).text == "[False, False]"


async def test_it_never_outranks_the_tool_policy():
    ran = []
    for policy in ({}, {"tools": {"deny": ["refund"]}}):
        options = {"tools": [refund_tool(ran)], "approve": Person(), "config": policy}
        async with host_of(Puppet(refunding), **options) as host:
            result = await host.session("s").run("7")
    assert (ran, "Not run" in result.text) == ([7], True)


async def test_it_answers_the_identical_requests_that_are_already_open():
    async def play(attempt, host):
        async with anyio.create_task_group() as group:
            for id in "ab":
                group.start_soon(host.call_tool, ToolCall(id, "refund", {"order": 7}))

    ran = []
    async with host_of(Puppet(play), tools=[refund_tool(ran)], approve=DEFER) as host:
        turn = await host.session("s").start("go")
        await host.answer((await until(turn, events.ApprovalRequested, 2)).id, ALWAYS)
        await turn.wait()
    assert ran == [7, 7]


@pytest.mark.parametrize("is_native", [False, True])
async def test_it_is_kept_when_the_turn_was_parked(is_native):
    ran = []
    async with client() as host:
        session = host.session("s")
        options = {"park": 0, "tools": [refund_tool(ran)], "approve": DEFER}
        async with worker(asking(PUSH, PUSH) if is_native else refunding, **options):
            await parked(host, turn := await session.submit("7"))
        (request,) = await host.requests()
        assert await host.answer(request.id, ALWAYS)
        async with worker(asking(PUSH, PUSH) if is_native else refunding, **options):
            assert (await until(turn, events.ApprovalDecided)).approved
            results = [await turn.wait(), await (await session.submit("7")).wait()]
    if is_native:
        assert [result.text for result in results] == ["[True, True]"] * 2
    else:
        assert ran == [7, 7]


async def test_a_call_with_a_secret_answer_is_allowed_only_for_its_turn():
    async def play(attempt, host):
        login = Approval(tool="login", arguments=await host.ask([PIN]))
        host.emit(events.Message("m", str([await host.approve(login) for _ in range(2)])))

    async with host_of(Puppet(play), approve=Person(), ask=lambda _: "4711") as host:
        told = [(await host.session("s").run("go")).text for _ in range(2)]
        assert not (await host._store.session_state("s")).allowed  # A hash would tell the PIN.
    assert told == ["[True, True]", "[False, False]"]


async def test_neither_its_name_nor_a_question_takes_its_place():
    async def play(attempt, host):
        await host.approve(PUSH)
        await host.ask([PIN])

    async with host_of(Puppet(play), approve=DEFER, ask=DEFER) as host:
        turn = await host.session("s").start("go")
        approval = await until(turn, events.ApprovalRequested)
        with pytest.raises(errors.InputError, match="not a str"):
            await host.answer(approval.id, "always")
        await host.answer(approval.id, False)
        with pytest.raises(errors.InputError, match="asks questions"):
            await host.answer((await until(turn, events.InputRequested)).id, ALWAYS)
