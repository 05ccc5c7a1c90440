import dataclasses
import json
import sys

import anyio
import pytest

from harness_host import Host, errors, events, hooks, tool
from harness_protocol import (
    Assembled,
    ContextEngine,
    Entry,
    HarnessSection,
    Manifest,
    Plugin,
    Provider,
)
from puppet import Puppet, emitting, events_of, host_of, of_type, plugin

pytestmark = pytest.mark.anyio

INSTALLED = """
from harness_host import Manifest, Plugin
from harness_protocol import Provider

def register(api):
    api.register_provider(Provider(id="acme", models=(api.config.get("model", "m1"),)))

plugin = Plugin("acme", Manifest(), register)
"""


@pytest.fixture
def installed(home, monkeypatch):
    (home / "acme_plugin.py").write_text(INSTALLED)
    (info := home / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[harness_host.plugins]\nacme = acme_plugin:plugin\n")
    monkeypatch.syspath_prepend(home)
    yield
    sys.modules.pop("acme_plugin", None)


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize(
    ("plugins", "model"),
    [
        ({}, None),
        ({"allow": ["acme"]}, "acme/m1"),
        ({"entries": {"acme": {"enabled": True, "config": {"model": "m2"}}}}, "acme/m2"),
        ({"allow": ["acme"], "deny": ["acme"]}, None),
        ({"allow": ["codex"], "entries": {"acme": {"enabled": True}}}, None),
    ],
)
async def test_an_installed_plugin_is_not_imported_until_it_is_enabled(plugins, model):
    async with Host({"plugins": plugins}) as host:
        offered = [info.model for info in await host.models() if info.model.startswith("acme/")]
    assert offered == ([model] if model else [])
    assert ("acme_plugin" in sys.modules) == bool(model)


@pytest.mark.usefixtures("installed")
def test_a_pin_on_a_plugin_that_the_config_does_not_name_says_how_to_enable_it():
    with pytest.raises(errors.SelectionError, match=r"set plugins\.entries\.acme\.enabled to"):
        Host({}).select(runtime="acme")


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("plugins", [{}, {"allow": ["codex"]}, {"allow": ["codex", "other"]}])
def test_an_installed_plugin_cannot_take_the_id_of_a_bundled_one(plugins, home):
    points = home / "acme-1.dist-info/entry_points.txt"
    points.write_text(points.read_text().replace("acme =", "Codex ="))
    registry = Host({"plugins": plugins})._registry
    assert type(registry.harnesses["codex"]).__name__ == "CodexHarness"
    assert "codex" not in registry.unavailable
    assert "acme_plugin" not in sys.modules


def test_allow_is_exclusive_but_spares_embedded_and_harnesses_with_a_kind():
    harnesses = {"mine": {"kind": "stdio", "command": ["true"], "providers": ["acme"]}}
    host = Host({"plugins": {"allow": ["other"]}, "harnesses": harnesses})
    assert host.select("openai/gpt-5.5").runtime == "embedded"
    assert host.select("acme/m1").runtime == "mine"
    with pytest.raises(errors.SelectionError, match=r"not in plugins\.allow"):
        host.select(runtime="codex")
    with pytest.raises(errors.SelectionError, match=r"in plugins\.deny"):
        Host({"plugins": {"deny": ["mine"]}, "harnesses": harnesses}).select(runtime="mine")


@pytest.mark.parametrize(
    ("register", "cause"),
    [
        (lambda api: api.register_hook("before_tool", print), "no hook before_tool"),
        (lambda api: api.register_middleware(print, runtimes=["embedded"]), "middleware_runtimes"),
        (lambda api: api.register_harness(object()), "expected a Harness"),
        (lambda api: api.register_harness(Puppet(id="Loud")), "lower case"),
        (lambda api: [api.register_provider(Provider(id="p")) for _ in "12"], "already"),
        (lambda api: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_plugin_is_checked_when_it_registers(register, cause):
    with pytest.raises(errors.ConfigError, match=f"plugin mine failed to register: .*{cause}"):
        Host({}, plugins=[plugin(register, middleware_runtimes=("codex",))])


async def test_hooks_see_a_turn_from_its_prompt_to_its_end():
    heard = []

    def register(api):
        for name in hooks.HookName.__args__:
            api.register_hook(name, lambda event, name=name: heard.append((name, event)))

    play = emitting(
        events.Compaction("started"),
        events.Compaction("finished"),
        events.ToolStarted("t", "exec"),
        events.ToolFinished("t", output="out"),
        events.Message("m", "answer"),
    )
    async with host_of(Puppet(play), plugins=[plugin(register)]) as host:
        await host.run("hi")
    by_name = dict(heard)
    assert list(by_name) == [
        "before_prompt_build",
        "llm_input",
        "before_compaction",
        "after_compaction",
        "after_tool_call",
        "llm_output",
        "agent_end",
    ]
    assert (by_name["llm_input"].prompt, by_name["llm_output"].text) == ("hi", "answer")
    assert by_name["after_tool_call"].native
    assert [entry.role for entry in by_name["agent_end"].entries][::3] == ["user", "assistant"]


async def test_before_prompt_build_changes_what_is_sent_but_not_what_is_stored():
    @tool
    def one() -> None:
        """One."""

    def register(api):
        api.register_tool(one)
        api.register_tool(dataclasses.replace(one, name="two"))
        low = hooks.PromptChange(instructions="low", append_context="after", tools_allow=("t*",))
        high = hooks.PromptChange(instructions="high", prepend_context="before")
        api.register_hook("before_prompt_build", lambda event: low)
        api.register_hook("before_prompt_build", lambda event: 1 / 0)
        api.register_hook("before_prompt_build", lambda event: high, priority=1)

    puppet = Puppet()
    async with host_of(puppet, plugins=[plugin(register)]) as host:
        await host.session("s").run("hi")
        assert (await host.session("s").transcript())[0].text == "hi"
    (attempt,) = puppet.attempts
    assert (attempt.prompt, attempt.instructions) == ("before\n\nhi\n\nafter", "high")
    assert [spec.name for spec in attempt.tools] == ["two"]


async def test_agent_end_runs_behind_the_result_is_drained_and_cannot_change_it(caplog):
    returned, ended = anyio.Event(), []

    async def slow(event):
        await returned.wait()
        ended.append(event.result.status)
        raise KeyError

    mine = plugin(lambda api: api.register_hook("agent_end", slow))
    async with host_of(Puppet(), plugins=[mine]) as host:
        assert (await host.run("hi")).text == "re: hi"
        returned.set()
    assert ended == ["completed"]
    assert "the agent_end of plugin mine failed" in caplog.text


async def test_research_capture_writes_each_run_privately(home):
    path = home / "runs" / "all.jsonl"
    async with host_of(Puppet(), config={"researchCapture": str(path)}) as host:
        await host.run("one")
        await host.session("s").run("two")
    runs = [json.loads(line) for line in path.read_text().splitlines()]
    assert sorted(run["entries"][1]["text"] for run in runs) == ["re: one", "re: two"]
    assert path.stat().st_mode & 0o777 == 0o600


class Memory(ContextEngine):
    def __init__(self):
        self.calls = []

    async def assemble(self, turn, history, tokens):
        self.calls.append("assemble")
        return Assembled([Entry("user", "a memory"), *history], "Be brief.")

    async def ingest(self, turn, entries):
        self.calls.append(f"ingest {len(entries)}")

    async def after_turn(self, turn, result):
        self.calls.append(result.status)

    async def compacted(self, turn, summary):
        self.calls.append(summary)


async def test_a_context_engine_runs_around_the_runtime():
    engine, puppet = Memory(), Puppet()
    mine = plugin(lambda api: api.register_context_engine(engine))
    async with host_of(puppet, plugins=[mine], instructions="Be kind.") as host:
        await host.session("s").run("hi")
        assert engine.calls == ["assemble", "ingest 2", "completed"]
        await host.session("s").compact()
    assert "the gist" in engine.calls
    assert puppet.attempts[0].missed == (Entry("user", "a memory"),)
    assert puppet.attempts[0].instructions == "Be kind.\n\nBe brief."


async def test_an_engine_that_fails_is_set_aside_with_a_notice():
    class Broken(Memory):
        async def assemble(self, turn, history, tokens):
            self.calls.append("assemble")
            raise KeyError

    engine = Broken()
    mine = plugin(lambda api: api.register_context_engine(engine))
    async with host_of(Puppet(), plugins=[mine]) as host:
        seen = await events_of(host.stream("hi"))
        await host.run("hi")
    assert seen[-1].result.text == "re: hi"
    assert "context engine failed" in of_type(seen, events.Notice)[0].message
    assert engine.calls == ["assemble"]


async def register_later(api):
    pass


@pytest.mark.parametrize(
    ("guard", "cause"),
    [
        (plugin(register_later), "is async"),
        (plugin(lambda api: api.register_middleware(print), middleware_runtimes="codex"), "string"),
    ],
)
def test_a_plugin_that_would_guard_nothing_is_refused(guard, cause):
    with pytest.raises(errors.ConfigError, match=cause):
        Host({}, plugins=[guard])


def test_a_given_plugin_that_plugins_allow_leaves_out_is_named(caplog):
    Host({"plugins": {"allow": ["codex"]}}, plugins=[plugin(print)])
    assert "plugin mine was passed to Host, but is off" in caplog.text


async def test_a_hook_that_returns_a_malformed_record_is_skipped_and_named(caplog):
    def hook(event):
        return hooks.PromptChange(prepend_context=["a"])

    mine = plugin(lambda api: api.register_hook("before_prompt_build", hook))
    async with host_of(Puppet(), plugins=[mine]) as host:
        assert (await host.run("hi")).text == "re: hi"
    assert "plugin mine failed" in caplog.text


def test_a_bundled_plugin_that_cannot_be_imported_can_be_denied(monkeypatch):
    monkeypatch.setitem(sys.modules, "harness_claude", None)
    plugins = {"entries": {"embedded": {"config": {"maxSteps": 3}}}}
    with pytest.raises(errors.ConfigError, match="plugin claude-cli failed to import"):
        Host({"plugins": plugins})
    host = Host({"plugins": plugins | {"deny": ["claude-cli"]}})
    assert host.select("acme/m1").runtime == "embedded"


def test_sections_that_nobody_would_read_are_refused():
    with pytest.raises(errors.ConfigError, match=r"plugin mine .* only bundled plugins"):
        Host({}, plugins=[Plugin("mine", Manifest(), print, (HarnessSection,))])
