"""A provider's limit does not hide behind Codex's retries."""

import time
from email.utils import formatdate

import pytest

from codex.support import ON_EACH_RELEASE, ON_ONE_RELEASE, events_of, only
from harness_codex._retries import PATIENCE_SECONDS
from harness_host import errors, events
from harness_host.testing import fail, pause, say, shell

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

FALLING_BACK = {"agents": {"defaults": {"model": {"primary": "local/a", "fallbacks": ["local/b"]}}}}


@ON_EACH_RELEASE
async def test_a_long_wait_is_left_for_the_fallback(open_host, model):
    named = "Rate limit reached. Please try again in 600s."
    limits = [
        (fail(429, retry_after=600), "rate_limit"),
        (fail(429, retry_after=formatdate(time.time() + 900, usegmt=True)), "rate_limit"),
        (fail(429, message=named, in_stream=True), "rate_limit"),
        (fail(503, retry_after=600), "overloaded"),
        (fail(503, "server_is_overloaded", retry_after=600), "overloaded"),
        (fail(500, retry_after=600), "overloaded"),
    ]
    async with open_host(config=FALLING_BACK, access="workspace-write") as host:
        for step, kind in limits:
            model.script(default=lambda r, step=step: step if r.model == "a" else say("B."))
            result = await host.run("go", timeout=60)
            assert (result.text, result.attempts[0].error.kind) == ("B.", kind), step


async def test_a_long_wait_after_a_tool_ends_the_turn_and_spares_the_session(
    open_host, model, release
):
    model.script(shell("true"), fail(429, retry_after=600))
    async with open_host(config=FALLING_BACK, access="full") as host:
        with pytest.raises(errors.RateLimitError) as raised:
            await host.session("s").run("go", timeout=60)
        following = await host.session("s").run("more")
    assert (raised.value.result.replay_safe, following.thread) == (False, "resumed")
    if release != "0.125.0":  # It does not read the header.
        assert 590 < raised.value.retry_after_seconds <= 600


async def test_the_agents_shell_does_not_get_our_log_filter(open_host, model):
    model.script(shell('sleep 0.2; echo "[${RUST_LOG-unset}]"'))
    async with open_host() as host:
        await host.run("go")
    assert "[unset]" in model.requests[-1].tool_results[0]


@pytest.mark.parametrize(
    "variant",
    [
        ("extra", "asyncio", "gpt-5.5"),
        pytest.param(("newest", "asyncio", "gpt-5.5"), marks=pytest.mark.natives),
    ],
    ids="-".join,
)
async def test_a_short_wait_is_kept_however_slow_the_model_then_is(open_host, model):
    model.script(fail(429, retry_after=1), pause(PATIENCE_SECONDS), say("At last."))
    async with open_host() as host:
        seen = await events_of(host)
    assert [notice.kind for notice in only(events.Notice, seen)] == ["retry"]
    assert seen[-1].result.text == "At last."


@ON_ONE_RELEASE
async def test_a_turn_that_is_under_way_waits_out_a_limit_per_minute(open_host, model):
    model.script(shell("true"), fail(429, retry_after=round(PATIENCE_SECONDS + 1)), say("At last."))
    async with open_host(access="full") as host:
        assert (await host.run("go")).text == "At last."


@ON_ONE_RELEASE
@pytest.mark.parametrize(
    ("seconds", "env"), [(3, {}), (600, {"RUST_LOG": "off"})], ids=["adding-up", "no-log"]
)
async def test_waits_are_bounded(open_host, model, seconds, env):
    model.script(default=fail(429, retry_after=seconds))
    async with open_host(harness={"env": env}) as host:
        with pytest.raises(errors.RateLimitError) as raised:
            await host.run("go", timeout=60)
    assert raised.value.result.replay_safe
    assert len(model.requests) in ((3, 4) if seconds == 3 else (1,))  # Codex alone makes 5.


@ON_ONE_RELEASE
@pytest.mark.parametrize("env", [{"RUST_LOG": "info"}, {"LOG_FORMAT": "json"}], ids=str)
async def test_a_wait_is_heard_in_the_log_that_the_user_chose(open_host, model, env):
    model.script(fail(503, retry_after=600))
    async with open_host(harness={"env": env}) as host:
        with pytest.raises(errors.OverloadedError, match="s away"):
            await host.run("go", timeout=60)
