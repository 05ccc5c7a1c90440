"""How a turn is asked for, and the states that it goes through."""

import re
from itertools import pairwise
from pathlib import Path

import anyio
import msgspec
import pytest

import programs
from harness_host import HostError, Media, Session, tool
from harness_host._spec import TurnSpec, make_spec
from harness_host.turns._life import NEXT_STATES, State
from puppet import Hold, Puppet, host_of

pytestmark = pytest.mark.anyio


@tool
def ping() -> str:
    """Answer."""
    return "pong"


async def refuse(request):
    return False


def path_of(turn):
    return " ".join(state.name.lower() for state in turn._runner._states)


def test_a_spec_survives_json_and_leaves_the_callers_code_out():
    picture = Media(b"\x89PNG", "image/png")
    options = {
        "workspace": Path("/srv/shop"),
        "images": [Path("a.png"), picture],
        "output": {"type": "object"},
        "tools": (ping,),
        "approve": refuse,
    }
    spec, handlers = make_spec(options, session="s", prompt="hi")
    assert spec == TurnSpec(
        session="s",
        prompt="hi",
        workspace="/srv/shop",
        images=("a.png", picture),
        output_schema={"type": "object"},
    )
    assert msgspec.json.decode(msgspec.json.encode(spec), type=TurnSpec) == spec
    assert (handlers.tools, handlers.approve, handlers.output_type) == ((ping,), refuse, None)


async def test_a_spec_that_came_as_json_runs_as_its_kind():
    async with host_of(Puppet()) as host:
        for text in ('{"session": "s", "prompt": "hi"}', '{"session": "s", "kind": "compact"}'):
            spec, (_, handlers) = msgspec.json.decode(text, type=TurnSpec), make_spec({})
            await host._scheduler.accept(spec, handlers).wait_for(State.ENDED)
        entries = await host.session("s").transcript()
    assert [entry.text for entry in entries] == ["hi", "re: hi", "the gist"]


async def test_making_a_runner_starts_nothing():
    async with host_of(puppet := Puppet()) as host:
        runner = host._scheduler._new_runner(*make_spec({}, prompt="hi"), stream=False)
        await anyio.wait_all_tasks_blocked()
        assert (runner._states, puppet.attempts) == ([State.NEW], [])


async def test_turns_take_every_path_of_the_table():
    async with host_of(Puppet(hold := Hold())) as host:
        session = host.session("s")
        first = await session.start("hold")
        await hold.reached.wait()
        steered = await session.start("also", if_busy="steer")
        stopped, second = await session.start("never mind"), await session.start("next")
        await stopped.interrupt()
        hold.release.set()
        await second.wait()
        async with session.stream("hi", runtime="absent") as refused:
            with pytest.raises(HostError, match="absent"):
                await refused.wait()
    turns = (first, steered, stopped, second, refused)
    assert [path_of(turn) for turn in turns] == [
        "new starting running settling ended",
        "new settling ended",
        "new queued settling ended",
        "new queued starting running settling ended",
        "new starting settling ended",
    ]
    taken = {step for turn in turns for step in pairwise(turn._runner._states)}
    assert taken == {(state, to) for state, targets in NEXT_STATES.items() for to in targets}


def test_the_manual_has_the_same_table():
    page = (programs.ROOT / "docs" / "architecture.md").read_text()
    rows = re.findall(r"(?m)^\| `([A-Z]+)` \|.*\|(.*)\|$", page)
    assert {name: re.findall("[A-Z]+", targets) for name, targets in rows} == {
        state.name: [to.name for to in targets] for state, targets in NEXT_STATES.items()
    }


async def test_a_session_works_only_while_its_host_is_open():
    host = host_of(Puppet())
    session = Session(host, "s", {})
    with pytest.raises(RuntimeError, match="not open"):
        await session.run("early")
    async with host:
        assert (await session.run("hi")).text == "re: hi"
    with pytest.raises(RuntimeError, match="closed"):
        await session.transcript()


async def test_steers_sent_as_a_turn_starts_keep_their_order():
    async def steer(turn, text, task_status):
        task_status.started()
        await turn.steer(text)

    words = list("abcdefgh")
    async with (
        host_of(puppet := Puppet(Hold())) as host,
        host.session("s").stream("hold") as turn,
    ):
        await anext(turn)
        async with anyio.create_task_group() as group:
            for word in words:
                await group.start(steer, turn, word)
    assert puppet.steers == words


class Unreadable:
    def __iter__(self):
        raise OSError("no list")

    def __fspath__(self):
        raise OSError("no path")


@pytest.mark.parametrize("option", ["images", "workspace"])
async def test_an_option_that_raises_still_ends_the_turn_with_a_result(option):
    async with host_of(Puppet()) as host:
        with pytest.raises(HostError, match=r"no (list|path)") as caught:
            await host.run("hi", **{option: Unreadable()})
    assert caught.value.result.status == "failed"
