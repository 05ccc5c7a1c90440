"""How the options that every runtime spells alike are checked, and reach a harness."""

import pytest
from msgspec.structs import replace

from durable.support import log_of, worker
from harness_host import errors, events
from harness_protocol import ToolCall
from puppet import ABLE, Puppet, events_of, host_of

pytestmark = pytest.mark.anyio

FLAGS = ("project_instructions", "os_sandbox", "network", "writable", "env", "skills", "max_tokens")
WILLING = replace(ABLE, files=True, max_tool_calls=True, **dict.fromkeys(FLAGS, True))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"writable": ["/no/such/folder"]}, "not a directory"),
        ({"writable": "/tmp"}, "list of folders"),
        ({"writable": ["/"], "access": "read-only"}, "workspace-write"),
        ({"skills": [__file__]}, "not a directory"),
        ({"skills": [""]}, "none of them empty"),
        ({"max_tokens": -1}, "0 or more"),
        ({"max_tool_calls": -1}, "0 or more"),
        ({"max_tool_calls": 1.5}, "whole number"),
        ({"max_tokens": True}, "whole number"),
        ({"network": "no"}, "True or False"),
        ({"env": {"A=B": "x"}}, "bad name"),
        ({"env": {"A": 1}}, "must be a string"),
        ({"env": {"A": "\0"}}, "NUL"),
        ({"env": ["A=1"]}, "must map"),
        ({"files": ["/no/such/file"]}, "cannot read the file"),
        ({"files": ["/tmp"]}, "not a regular file"),
        ({"files": "a.pdf"}, "must be a list"),
    ],
)
async def test_a_bad_option_is_refused_before_anything_runs_or_is_stored(options, cause):
    async with host_of(puppet := Puppet(contract=WILLING), access="workspace-write") as host:
        for ask in (host.session("s").run, host.session("s").submit):
            with pytest.raises(errors.InputError, match=cause):
                await ask("hi", **options)
        assert (puppet.attempts, await host.sessions()) == ([], [])


async def test_the_narrowest_value_wins_and_variables_add_up(workspace):
    agent = {
        "osSandbox": True,
        "network": True,
        "maxTokens": 9,
        "projectInstructions": False,
        "writable": [str(workspace)],
        "env": {"A": "agent", "B": "agent", "C": "agent"},
    }
    options = {"defaults": agent, "env": {"B": "host"}, "access": "workspace-write"}
    async with host_of(puppet := Puppet(contract=WILLING), **options) as host:
        await host.session("s").run("hi", network=False, max_tokens=0, env={"C": "turn"})
        await host.session("s").run("hi", access="read-only")
    one, two = puppet.attempts
    assert (one.os_sandbox, one.project_instructions) == (True, False)
    assert (one.network, one.max_tokens, one.writable) == (False, 0, (str(workspace),))
    assert (two.network, two.max_tokens, two.writable) == (True, 9, ())
    assert (one.env, two.env["C"]) == ({"A": "agent", "B": "host", "C": "turn"}, "agent")


async def test_a_read_only_turn_outranks_its_hosts_writable_folders(workspace):
    options = {"access": "workspace-write", "writable": [workspace]}
    async with worker(puppet := Puppet(contract=WILLING), **options) as host:
        await host.run("hi", access="read-only")
        await (await host.session("s").submit("hi", access="read-only")).wait()
        async with host_of(Puppet()) as client:  # It leaves the access to the worker.
            await (await client.session("s").submit("hi", writable=[workspace])).wait()
    assert [attempt.writable for attempt in puppet.attempts] == [(), (), (str(workspace),)]


@pytest.mark.parametrize("name", FLAGS)
async def test_an_option_that_a_harness_does_not_declare_is_a_selection_error(name, workspace):
    values = (False, True, False, [workspace], {"A": "1"}, [workspace], 5)
    puppet = Puppet(contract=replace(WILLING, **{name: False}))
    async with host_of(puppet, access="workspace-write") as host:
        with pytest.raises(errors.SelectionError, match=name):
            await host.run("hi", **dict(zip(FLAGS, values, strict=True)))
    assert not puppet.attempts


async def test_native_settings_for_a_harness_that_takes_none_are_not_dropped():
    async with host_of(Puppet(), config={"harnesses": {"puppet": {"config": {"a": 1}}}}) as host:
        with pytest.raises(errors.SelectionError, match="native settings"):
            await host.run("hi")


async def test_every_event_of_a_subagents_call_names_it_in_the_stream_and_the_log():
    async def play(attempt, host):
        host.emit(events.ToolStarted("c", "exec", subagent="a1"))
        for _ in range(5000):  # Enough for the stream to merge them.
            host.emit(events.ToolOutput("c", "x"))
        host.emit(events.ToolFinished("c", "completed"))
        await host.call_tool(ToolCall("h", "absent", subagent="a1"))

    async with worker(play) as host:
        streamed = await events_of(host.session("s").stream("go"))
        logged = await log_of(await host.turn(streamed[0].turn_id))
    for seen in (streamed, logged):
        found = {(e.type, e.item_id, e.subagent) for e in seen if e.type.startswith("tool_")}
        assert {subagent for *_, subagent in found} == {"a1"}
        assert len(found) == 5
