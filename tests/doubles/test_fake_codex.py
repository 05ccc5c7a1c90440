"""The fake app-server keeps the habits of the real one, release by release."""

import subprocess
import sys

import psutil
import pytest

from doubles.support import TOOL, Client, survivors, text
from harness_codex import testing as t
from harness_host import Host

OLD, NEW = "0.125.0", "0.177.3"
STANDALONE = [sys.executable, "-m", "harness_codex.testing"]


def refusal(reply):
    return reply["error"]["message"]


def test_a_thread_outlives_its_process_once_it_has_a_turn():
    with t.FakeCodex(t.say("one"), t.say("two")) as fake:
        with Client(fake.command) as first:
            thread, unused = first.thread(dynamicTools=[TOOL]), first.thread()
            first.turn(thread, "first")
        with Client(fake.command) as second:
            assert "no rollout found" in refusal(second.request("thread/resume", threadId=unused))
            second.request("thread/resume", threadId=thread)
            second.turn(thread, "second")
        fake.forget_threads()
        with Client(fake.command) as third:
            assert "no rollout found" in refusal(third.request("thread/resume", threadId=thread))
    assert (fake.turns[1].texts, fake.turns[1].tools) == (["first", "one", "second"], ["lookup"])
    assert (
        second.notified("thread/tokenUsage/updated")[-1]["tokenUsage"]["total"]["inputTokens"]
        == 200
    )
    assert [launch.pid for launch in fake.launches] == [
        c.process.pid for c in (first, second, third)
    ]


@pytest.mark.parametrize(("version", "locks"), [(OLD, False), (NEW, True)])
def test_only_new_releases_lock_a_loaded_thread(version, locks):
    with t.FakeCodex(version=version) as fake:
        command = [*fake.command, "-c", "thread_unload_delay_secs=0"]
        with Client(command) as first, Client(command) as second:
            first.turn(thread := first.thread())
            assert (
                "active writer" in str(second.request("thread/resume", threadId=thread))
            ) == locks
            first.request("thread/unsubscribe", threadId=thread)
            assert "result" in second.request("thread/resume", threadId=thread)


def test_instructions_given_on_resume_apply_only_after_a_compaction():
    with t.FakeCodex(t.say("a"), t.compaction(), t.say("b")) as fake:
        with Client(fake.command) as client:
            client.turn(thread := client.thread(developerInstructions="old"))
        with Client(fake.command) as client:
            client.request("thread/resume", threadId=thread, developerInstructions="new")
            client.turn(thread)
            client.turn(thread)
    assert [turn.instructions for turn in fake.turns] == ["old", "old", "new"]


@pytest.mark.parametrize(
    ("decision", "item", "turn"),
    [
        ("accept", "completed", "completed"),
        ("decline", "declined", "completed"),
        ("cancel", "declined", "interrupted"),
        ("nonsense", "declined", "completed"),
    ],
)
def test_the_answer_to_an_approval_decides(decision, item, turn):
    with (
        t.FakeCodex(t.shell("ls", approval="to see"), t.say("done")) as fake,
        Client(fake.command, answer={"decision": decision}) as client,
    ):
        assert client.turn(client.thread())["status"] == turn
    assert [command["status"] for command in client.items("commandExecution")] == [item]
    assert [answer.result for answer in fake.answers] == [{"decision": decision}]


@pytest.mark.parametrize(("version", "status"), [(OLD, "interrupted"), (NEW, "completed")])
def test_only_old_releases_obey_an_interrupt_for_another_turn(version, status):
    gate = t.Gate()
    with t.FakeCodex(t.wait(gate), version=version) as fake, Client(fake.command) as client:
        turn = client.start(thread := client.thread())
        gate.wait_reached()
        client.request("turn/interrupt", threadId=thread, turnId="another")
        gate.open()
        assert client.ended(turn)["status"] == status


@pytest.mark.parametrize(("version", "answer"), [(OLD, "Hello"), (NEW, "lo")])
def test_only_new_releases_let_a_steer_cut_a_message_off(version, answer):
    gate = t.Gate()
    steps = [t.partial("Hel"), t.wait(gate), t.say("lo")]
    with t.FakeCodex(*steps, version=version) as fake, Client(fake.command) as client:
        turn = client.start(thread := client.thread())
        gate.wait_reached()
        client.request("turn/steer", threadId=thread, expectedTurnId=turn, input=text("more"))
        gate.open()
        client.ended(turn)
    assert [message["text"] for message in client.items("agentMessage")] == [answer]
    assert len(client.items("userMessage")) == 2


def test_many_turns_run_at_once_each_with_its_own_answer():
    gate = t.Gate()
    with (
        t.FakeCodex(default=lambda turn: [t.wait(gate), t.say(turn.prompt)]) as fake,
        Client(fake.command) as client,
    ):
        turns = [client.start(client.thread(), f"#{number}") for number in range(50)]
        gate.wait_reached(50)
        gate.open()
        answers = [client.ended(turn)["items"][0]["text"] for turn in turns]
    assert answers == [f"#{number}" for number in range(50)]


def test_a_flood_has_as_many_deltas_as_asked():
    with t.FakeCodex(t.flood(5000)) as fake, Client(fake.command) as client:
        client.turn(client.thread())
    assert len(client.notified("item/agentMessage/delta")) == 5000


def test_a_stubborn_process_survives_everything_but_the_end_of_the_block():
    with t.FakeCodex(fault="stubborn") as fake:
        client = Client(fake.command)
        children = [psutil.Process(pid) for pid in fake.launches[0].children]
        for process in (client.process, *children):
            process.terminate()
        client.process.stdin.close()
        with pytest.raises(subprocess.TimeoutExpired):
            client.process.wait(0.3)
        assert [child.status() for child in children] == [psutil.STATUS_SLEEPING] * 3
    with client:
        assert client.process.wait(10) == 0
    assert survivors(children) == []


def test_the_command_line_takes_a_version_and_a_fault():
    with Client([*STANDALONE, "--version", "0.124.0", "--fault", "retry"]) as client:
        client.turn(client.thread(), "ping")
    assert client.greeting["userAgent"].startswith("test/0.124.0 ")
    assert [error["willRetry"] for error in client.notified("error")] == [True]
    assert [message["text"] for message in client.items("agentMessage")] == ["ping"]


@pytest.mark.anyio
async def test_a_host_can_use_the_command_line_as_its_codex(tmp_path):
    config = {"harnesses": {"codex": {"command": [*STANDALONE, "--threads", str(tmp_path / "t")]}}}
    for prompt, thread in [("one", "new"), ("two", "resumed")]:
        async with Host(config) as host:
            result = await host.session("s").run(prompt)
        assert (result.text, result.thread) == (f"You said: {prompt}", thread)


def test_a_step_that_cannot_be_played_ends_the_process():
    with t.FakeCodex(t.say("\ud83d")) as fake, Client(fake.command) as client:
        with pytest.raises(EOFError):
            client.turn(client.thread())
        assert client.process.wait() == 1


def test_a_misplaced_or_unknown_fault_says_what_to_do():
    with pytest.raises(ValueError, match=r"put fault\('crash'\) among the steps"):
        t.FakeCodex(fault="crash")
    with pytest.raises(ValueError, match=r"FakeCodex\(fault='stubborn'\)"):
        t.fault("stubborn")
    with pytest.raises(ValueError, match="choose from crash"):
        t.fault("crsh")


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_codex_settings_of_whoever_runs_a_test_do_not_apply(home, caplog):
    (home / ".codex").mkdir()
    (home / ".codex" / "config.toml").write_text(
        'sandbox_mode = "read-only"\ndeveloper_instructions = "Mine."\nmodel_provider = "corp"\n'
        'model_providers.corp = { name = "Corp", env_key = "UNSET_KEY" }'
    )
    with t.FakeCodex(t.say("ok")) as fake:
        async with Host(fake.config()) as host:
            await host.run("go", access="full", instructions="Ours.")
    assert (fake.turns[0].instructions, caplog.messages) == ("Ours.", [])
