"""What goes wrong with a CLI, staged by a stand-in."""

import sys

import psutil
import pytest

from claude_cli.support import StandIn, only, until, watch
from harness_host import Host, errors, events, tool

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("version", ["2.1.248", "2.2.0-beta.1", "10.0.0", "2.1.358+abc"])
async def test_a_new_enough_cli_is_accepted(version):
    async with StandIn("login=1", f"version={version}").host() as host:
        result = await host.run("hello")
    assert (result.text, result.runtime_version) == ("hello", version)


@pytest.mark.parametrize(
    ("options", "settings", "words"),
    [
        (["version=2.1.247"], {}, ["2.1.247", "2.1.248"]),
        (["version=2.1.248-rc.1"], {}, ["2.1.248-rc.1"]),
        (["version=1.0.9", "refuse=unknown option"], {}, ["1.0.9", "2.1.248"]),
        (["version="], {}, ["2.1.248"]),
        (["version=1.0.9", "banner=node v22.1.0", "refuse=unknown option"], {}, ["1.0.9"]),
        ([], {"minVersion": "3.0"}, ["2.1.358", "3.0"]),
        (["fail_open=1"], {}, ["2.1.358", "upgrade"]),
        (["refuse=bad install"], {}, ["status 1", "bad install"]),
        (["mute=1"], {"requestTimeoutSeconds": 0.5}, ["did not answer"]),
    ],
)
async def test_an_unfit_cli_is_refused_before_any_prompt(options, settings, words):
    cli = StandIn("login=1", *options, **settings)
    async with cli.host() as host:
        with pytest.raises(errors.HandshakeError) as refusal:
            await host.run("hello")
    assert [word for word in [*words, "claude-cli"] if word not in str(refusal.value)] == []
    assert cli.logged("prompt") == []


async def test_a_missing_program_is_a_selection_error():
    config = StandIn(command=["/nowhere/claude"]).config
    async with Host(config, runtime="claude-cli") as host:
        with pytest.raises(errors.SelectionError, match="/nowhere/claude"):
            await host.run("hello")


def test_it_runs_only_when_pinned_and_only_anthropic_routes():
    host = Host(StandIn().config)
    assert host.select().runtime == "embedded"
    assert host.select(runtime="claude-cli").runtime == "claude-cli"
    with pytest.raises(errors.SelectionError, match="anthropic-messages"):
        host.select("openai/gpt-5.5", runtime="claude-cli")


@pytest.mark.parametrize(("options", "key"), [(["login=1"], None), ([], "sk-from-the-environment")])
async def test_a_login_comes_before_the_key_in_the_environment(monkeypatch, options, key):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-from-the-environment")
    cli = StandIn(*options)
    async with cli.host() as host:
        await host.run("hello")
    assert cli.logged("key") == [key]


async def test_without_a_credential_the_error_says_how_to_log_in():
    cli = StandIn()
    async with cli.host() as host:
        with pytest.raises(errors.AuthError, match=f"{sys.executable} auth login") as failure:
            await host.run("hello")
    assert failure.value.result.replay_safe
    assert cli.logged("prompt") == []


async def test_a_crash_leaves_the_call_unknown_and_the_session_usable():
    async with StandIn("login=1").host() as host:
        session = host.session("s")
        with pytest.raises(errors.CrashedError, match=r"(?s)status 1.*out of memory") as failure:
            await session.run("crash_in_tool")
        assert not failure.value.result.replay_safe
        assert [e.status for e in await session.transcript() if e.role == "tool"] == ["unknown"]
        assert (await session.run("again")).text == "again"


async def test_a_host_tool_before_a_crash_runs_once():
    charges = []

    @tool
    async def charge() -> str:
        """Charge the card."""
        charges.append(1)
        return "charged"

    async with StandIn("login=1").host(tools=[charge]) as host:
        with pytest.raises(errors.CrashedError) as failure:
            await host.run("crash_after_host_tool")
    assert (charges, failure.value.result.replay_safe) == ([1], False)


@pytest.mark.slow
async def test_a_frozen_cli_is_stalled_with_its_partial_text_and_replaced():
    cli = StandIn("login=1", probeSeconds=0.1, requestTimeoutSeconds=2)
    async with cli.host() as host:
        with pytest.raises(errors.StalledError) as failure:
            await host.session("s").run("freeze")
        assert failure.value.result.text == "So far"
        assert (await host.session("s").run("again")).text == "again"
    assert len(cli.logged("pid")) == 2


async def test_a_lost_result_is_recovered_without_running_again():
    cli = StandIn("login=1", probeSeconds=0.1)
    async with cli.host() as host:
        seen, result = await watch(host, "lose_result")
    assert (result.status, result.text) == ("completed", "the answer")
    assert len(only(events.Notice, seen)) == len(cli.logged("prompt")) == 1


async def test_an_interrupt_ends_a_cli_that_ignores_it_and_all_its_children():
    cli = StandIn("login=1")
    async with cli.host() as host, host.session("s").stream("stubborn") as turn:
        await until(turn, events.TextDelta)
        await turn.interrupt()
        assert (await turn.wait()).status == "interrupted"
        pids = cli.logged("pid") + cli.logged("grandchild")
        assert [psutil.pid_exists(pid) for pid in pids] == [False, False]


async def test_noise_is_skipped_with_one_notice():
    async with StandIn("login=1").host() as host:
        seen, result = await watch(host, "noisy")
    assert (result.text, len(only(events.Notice, seen))) == ("done", 1)


async def test_a_banner_before_the_handshake_is_reported_in_the_first_turn():
    async with StandIn("login=1", "banner=Welcome!").host() as host:
        turns = [(await watch(host.session("s"), "hello"))[0] for _ in range(2)]
    assert [len(only(events.Notice, seen)) for seen in turns] == [1, 0]


async def test_each_compaction_starts_and_finishes_once_however_it_is_announced():
    async with StandIn("login=1", probeSeconds=0.1).host() as host:
        seen, _ = await watch(host, "compact_tersely")
    assert [event.phase for event in only(events.Compaction, seen)] == ["started", "finished"] * 2


async def test_unknown_frames_are_native_events_and_unknown_requests_are_refused():
    async with StandIn("login=1").host() as host:
        seen, result = await watch(host, "novel")
    methods = [event.method for event in only(events.Native, seen)]
    assert methods == ["weather", "system/tide", "assistant/oracle_result"]
    assert "teleport" in only(events.Notice, seen)[0].message
    assert result.text == "error"


async def test_the_end_of_another_turn_does_not_end_ours():
    async with StandIn("login=1").host() as host:
        seen, _ = await watch(host, "foreign")
    assert [message.text for message in only(events.Message, seen)] == ["mine"]


async def test_what_is_reported_twice_is_seen_once():
    async with StandIn("login=1").host() as host:
        seen, result = await watch(host, "twice")
    assert [delta.text for delta in only(events.TextDelta, seen)] == ["once"]
    assert result.usage.total_tokens == 6


async def test_a_20_mib_line_passes_and_unknown_usage_stays_null():
    async with StandIn("login=1").host() as host:
        result = await host.run("big")
    assert (len(result.text), result.usage.input_tokens) == (20 << 20, None)


@pytest.mark.parametrize(
    ("prompt", "error", "words"),
    [
        ("abort", errors.AbortedError, "claude-cli"),
        ("spent", errors.UsageLimitError, "429"),
        ("malformed", errors.ProtocolError, "message"),
        ("too_big", errors.ProtocolError, "64 MiB"),
    ],
)
async def test_a_failure_has_its_own_kind_and_the_next_turn_works(prompt, error, words):
    async with StandIn("login=1").host() as host:
        with pytest.raises(error, match=words):
            await host.session("s").run(prompt)
        assert (await host.session("s").run("again")).text.endswith("again")


async def test_more_sessions_than_children_take_turns():
    cli = StandIn("login=1", maxChildren=1)
    async with cli.host() as host:
        turns = [await host.session(key).start(key) for key in "abc"]
        assert [(await turn.wait()).text for turn in turns] == ["a", "b", "c"]
        assert (await host.session("a").run("again")).thread == "resumed"
        assert sum(map(psutil.pid_exists, cli.logged("pid"))) == 1
