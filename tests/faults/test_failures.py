"""A failure never looks like success, and says what happened."""

import json
import subprocess

import pytest

import programs
from faults.support import PATIENT, failure, open_host, streamed
from harness_codex.testing import FakeCodex, call, empty, fail, fault, partial, say
from harness_host import Host, events, tool
from puppet import of_type

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("others", [[], ["pipe-holder"]], ids=["alone", "pipes-held"])
@pytest.mark.parametrize("when", ["exit-at-start", "crash", "half-line"])
async def test_an_exit_is_reported_at_once_with_its_status_and_reason(when, others):
    early = when == "exit-at-start"
    fake = FakeCodex(fault=[when, *others]) if early else FakeCodex(fault(when), fault=others)
    async with open_host(fake, PATIENT) as host:
        error = await failure(host.run("hi"))
    assert error.kind == ("handshake" if early else "crashed")
    assert "status 3" in error.message
    assert "told to crash" in error.message
    assert error.result.replay_safe == early


async def test_a_child_that_closes_its_output_fails_the_turn_and_is_replaced():
    async with open_host(FakeCodex(fault("closed-stdout"), say("back")), PATIENT) as host:
        assert (await failure(host.run("first"))).kind == "crashed"
        assert (await host.run("second")).text == "back"


async def test_a_child_that_never_greets_is_a_handshake_error():
    async with open_host(FakeCodex(fault="no-handshake"), {"requestTimeoutSeconds": 0.5}) as host:
        assert (await failure(host.run("hi"))).kind == "handshake"


async def test_a_request_refused_as_overloaded_does_not_spoil_the_child():
    fake = FakeCodex(fault="overloaded")
    async with open_host(fake) as host:
        first = (await streamed(host))[-1].result
        assert (await host.run("again")).text == "ok"
    assert first.status == "completed" or (first.error.kind, first.replay_safe) == (
        "overloaded",
        True,
    )


@pytest.mark.parametrize(
    ("step", "code", "status", "why"),
    [
        (fail(401), 5, "failed", "auth"),
        (empty(), 8, "completed", "empty"),
        (fault("self-interrupt"), 1, "failed", "aborted"),
    ],
    ids=["failed", "empty", "unasked-interrupt"],
)
def test_three_ways_to_have_no_answer_are_told_apart(step, code, status, why, home):
    with FakeCodex(step) as fake:
        (config := home / "config.json5").write_text(json.dumps(fake.config()))
        command = [programs.HARNESS_HOST, "run", "--config", config, "--json", "hi"]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    result = json.loads(done.stdout)
    assert (done.returncode, result["status"]) == (code, status)
    assert (result["outcome"] or result["error"]["kind"]) == why


@pytest.mark.parametrize(
    "step",
    [fail(429, "usage_limit_reached", message="Kontingent erschöpft"), fault("usage-limit-retry")],
    ids=["final", "will-retry"],
)
async def test_a_usage_limit_fails_at_once_whatever_its_wording(step):
    async with open_host(FakeCodex(step, say("later")), PATIENT) as host:
        assert (await failure(host.session("s").run("first"))).kind == "usage_limit"
        assert (await host.session("s").run("second")).text == "later"


async def test_a_turn_that_ran_a_tool_and_crashed_is_never_run_again():
    charges = []

    @tool
    def charge() -> str:
        """Charge the card."""
        charges.append(1)
        return "charged"

    with FakeCodex(default=[call("charge"), fault("crash")]) as fake:
        config = fake.config()
        config["agents"]["defaults"]["model"] = {
            "primary": "openai/gpt-5.5",
            "fallbacks": ["openai/gpt-5.4"],
        }
        async with Host(config, tools=[charge]) as host:
            error = await failure(host.run("pay"))
    assert (error.kind, error.result.replay_safe) == ("crashed", False)
    assert (len(charges), len(fake.turns)) == (1, 1)


@pytest.mark.parametrize("version", ["0.124.0", "0.125.0-alpha.1", "0.99.9", None])
async def test_an_old_or_unversioned_server_is_refused_before_any_thread(version):
    fake = FakeCodex(version=version)
    async with open_host(fake) as host:
        error = await failure(host.run("hi"))
    assert error.kind == "handshake"
    for fact in (version or "version", "0.125.0", fake.command[0]):
        assert fact in error.message
    assert not fake.params("thread/start")


@pytest.mark.parametrize(
    "version", ["0.125.0", "0.128.0-alpha.1", "0.1000.0", "1.0.0", "0.130.0+build.7"]
)
async def test_a_good_server_is_never_refused(version):
    async with open_host(FakeCodex(version=version)) as host:
        assert (await host.run("hi")).runtime_version == version


async def test_unknown_messages_become_native_events_and_the_turn_goes_on():
    async with open_host(FakeCodex(partial("Go "), fault("unknown-messages"), say("on."))) as host:
        seen = await streamed(host)
    assert [event.method for event in of_type(seen, events.Native)] == [
        "hologram/updated",
        "item/started",
    ]
    assert seen[-1].result.text == "Go on."
