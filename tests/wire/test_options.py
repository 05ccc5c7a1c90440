"""What a turn may ask of its runtime, on its way to a stdio harness and back."""

import json
import sys

import anyio
import pytest

from harness_host import Host, errors, events, tool
from harness_protocol import Media
from wire.support import config, wait_gone, write_json

pytestmark = pytest.mark.anyio

OPTIONS = "projectInstructions osSandbox network writable env skills files maxTokens maxToolCalls"
CLAIMS = dict.fromkeys([*OPTIONS.split(), "credentials", "config", "branch"], True)
WHO = "answer(json.dumps([os.getpid(), params['route']['apiKey'], params['credentials']]))"
KIT = """
from harness_protocol import *

class Mine(Harness):
    id = "mine"
    contract = Contract(access=ACCESS_LEVELS, config=True)

    def __init__(self, config):
        if "model" in config:
            raise errors.ConfigError("the host sets model; remove it")
        self.config = config

    def supports(self, route, *, pinned):
        return Support(True)

    async def open(self, context):
        self.hidden = " ".join(map(str, (context.host_state_dir, *context.private_files)))

    async def inspect(self, route):
        return Report(sandbox_problem="PATH has no bwrap")

    async def run(self, attempt, host):
        host.emit(events.Message("answer", f"{self.config} {self.hidden}"))
        return AttemptResult()
"""


@tool
def lookup() -> str:
    """Look it up."""
    return "found"


def served(what, **settings):
    return config([sys.executable, "-c", f"{KIT}\nserve({what})"], **settings)


async def test_each_option_reaches_a_harness_that_claims_it(puppet, home):
    (skill := home / "skills/tea").mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\nname: tea\ndescription: Brew tea.\n---\n")
    async with Host(puppet.config(CLAIMS, config={"depth": [1]})) as host:
        await host.run(
            "answer('fine')",
            access="workspace-write",
            project_instructions=False,
            os_sandbox=True,
            network=False,
            writable=[home],
            env={"WORD": "a\n'b"},
            skills=[skill.parent],
            max_tokens=500,
            max_tool_calls=3,
        )
    [hello], [attempt] = puppet.params("initialize"), puppet.params("turn/run")
    assert (hello["config"], hello["hostStateDir"]) == ({"depth": [1]}, str(host.state_dir))
    assert {name: attempt[name] for name in (*OPTIONS.split(), "readable")} == {
        "projectInstructions": False,
        "osSandbox": True,
        "network": False,
        "writable": [str(home)],
        "env": {"WORD": "a\n'b"},
        "skills": [str(skill.parent)],
        "files": [],
        "maxTokens": 500,
        "maxToolCalls": 3,
        "readable": [str(skill.parent)],
    }


async def test_a_file_comes_as_content_and_in_a_readable_folder(puppet):
    prompt = "answer(open(os.path.join(params['readable'][0], '1-a.pdf')).read())"
    async with Host(puppet.config(CLAIMS)) as host:
        result = await host.run(prompt, files=[Media(b"%PDF-1", "application/pdf", "a.pdf")])
    [attempt] = puppet.params("turn/run")
    assert attempt["files"] == [
        {"data": "JVBERi0x", "mimeType": "application/pdf", "name": "a.pdf"}
    ]
    assert result.text == "%PDF-1"


@pytest.mark.parametrize(
    "option",
    [
        {"project_instructions": False},
        {"os_sandbox": True},
        {"network": False},
        {"env": {"A": "b"}},
        {"files": [Media(b"a,b", "text/csv")]},
        {"max_tokens": 5},
        {"max_tool_calls": 5},
        {"credentials": lambda context: "sk-tenant-1"},
    ],
    ids=lambda option: next(iter(option)),
)
async def test_a_harness_that_knows_no_option_is_never_sent_one(puppet, option):
    async with Host(puppet.config()) as host:
        with pytest.raises(errors.SelectionError, match=next(iter(option))):
            await host.run("answer('ran')", **option)
    assert puppet.params("turn/run") == []


async def test_a_subagents_calls_keep_its_name(puppet):
    prompt = """
emit('tool_started', itemId='t', name='exec', subagent='scout')
emit('tool_output', itemId='t', text='x')
emit('tool_finished', itemId='t')
ask('tool/call', call={'id': 'c', 'name': 'lookup', 'subagent': 'other'})
answer('done')"""
    settings = puppet.config({"hostTools": True})
    async with Host(settings, tools=[lookup]) as host, host.stream(prompt) as turn:
        seen = [event async for event in turn]
    assert [e.subagent for e in seen if e.type.startswith("tool_")] == ["scout"] * 3 + ["other"] * 2
    assert not any(isinstance(event, events.Notice) for event in seen)


@pytest.mark.parametrize(
    "prompt",
    [
        "emit('usage', totalTokens=501); hang(); end(status='interrupted')",
        "[emit('tool_started', itemId=n, name='exec') for n in 'ab']; hang(); end()",
        "end(status='failed', error={'kind': 'budget', 'message': 'spent'})",
    ],
    ids=["tokens", "calls", "its-own-count"],
)
async def test_a_turn_past_its_budget_fails_and_the_process_goes_on(puppet, prompt):
    async with Host(puppet.config(CLAIMS), max_tokens=500, max_tool_calls=1) as host:
        with pytest.raises(errors.BudgetError):
            await host.run(prompt)
        assert (await host.run("answer('fine')")).text == "fine"
    assert len(puppet.pids()) == 1


async def test_a_fork_is_given_its_branch_and_the_whole_history(puppet):
    mark = "say('ok'); end(binding={'thread': 't', 'data': {'at': %d}})"
    async with Host(puppet.config(CLAIMS | {"history": "harness"})) as host:
        await host.session("s").run(mark % 1)
        await host.session("s").run(mark % 2)
        first = (await host.session("s").transcript())[0].turn_id
        await (await host.session("s").fork("f", at=first)).run(mark % 3)
    attempt = puppet.params("turn/run")[-1]
    assert (attempt["branch"]["session"], attempt["branch"]["binding"]["data"]) == ("s", {"at": 1})
    assert (attempt["binding"], [e["text"] for e in attempt["missed"]]) == (None, [mark % 1, "ok"])


async def test_no_process_serves_two_tenants_and_none_is_turned_away(puppet):
    keys, seen = [None, *(f"key-{n}" for n in range(6))], []  # Too short to be masked.

    async def run(key):
        result = await host.session(str(key)).run(WHO, credentials=lambda context: key)
        pid, *got = json.loads(result.text)
        assert got == [key, key is not None]
        seen.append((pid, key))

    async with Host(puppet.config(CLAIMS | {"turnsPerChild": 8}, maxChildren=2)) as host:
        async with anyio.create_task_group() as group:
            for key in keys * 2:
                group.start_soon(run, key)
        await run(keys[1])
        await run(keys[1])
        assert seen[-1] == seen[-2]  # A tenant's next turn finds its process.
    assert len(dict(seen)) == len(set(seen))
    await wait_gone(*puppet.pids())


async def test_the_kit_gives_a_harness_its_config_and_what_to_hide(home):
    path = write_json(home / "config.json", served("Mine", config={"depth": 2}))
    async with Host(path) as host:
        assert (await host.run("hi")).text == f"{{'depth': 2}} {host.state_dir} {path}"
        [info] = [info for info in await host.harnesses() if info.id == "mine"]
    assert info.sandbox_problem == "PATH has no bwrap"


@pytest.mark.parametrize(
    ("what", "error", "said"),
    [
        ("Mine", errors.ConfigError, "the host sets model"),
        ("Mine({})", errors.SelectionError, "remove config"),
    ],
)
async def test_a_config_is_never_ignored(what, error, said):
    async with Host(served(what, config={"model": "m2"})) as host:
        with pytest.raises(error, match=said):
            await host.run("hi")
