"""Only a newline ends a message, and nothing on a pipe can hang or swell the host."""

import tracemalloc

import pytest

from faults.support import failure, open_host, streamed, text_of
from harness_codex.testing import FakeCodex, fault, partial, say
from harness_host import events
from puppet import of_type

pytestmark = pytest.mark.anyio


async def test_a_line_of_20_mib_passes():
    async with open_host(FakeCodex(fault("long-line"), say("done"))) as host:
        seen = await streamed(host)
    assert [finished.status for finished in of_type(seen, events.ToolFinished)] == ["completed"]
    assert seen[-1].result.text == "done"


async def test_a_line_over_the_limit_fails_its_turn_and_no_later_one():
    async with open_host(FakeCodex(fault("overlong-line"), say("fine"))) as host:
        error = await failure(host.session("s").run("first"))
        assert (await host.session("s").run("second")).text == "fine"
    assert error.kind == "protocol"
    assert "64 MiB" in error.message


async def test_nesting_without_end_is_refused():
    async with open_host(FakeCodex(fault("deep-nesting"), say("lost"), say("fine"))) as host:
        error = await failure(host.run("first"))
        assert (await host.run("second")).text == "fine"
    assert error.kind == "protocol"


async def test_what_is_no_message_is_skipped_with_a_notice():
    fake = FakeCodex(partial("Still "), fault("noise"), say("here."), fault="banner")
    async with open_host(fake) as host:
        seen = await streamed(host)
    assert any("a stray log line" in notice.message for notice in of_type(seen, events.Notice))
    assert text_of(seen) == seen[-1].result.text == "Still here."


async def test_a_flood_of_stderr_takes_no_memory():
    async with open_host(FakeCodex(say("warm"), fault("stderr-flood"), say("done"))) as host:
        await host.run("first")
        tracemalloc.start()
        try:
            result = await host.run("second")
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert result.text == "done"
    assert peak < 4_000_000


async def test_text_written_a_byte_at_a_time_arrives_whole():
    awkward = "a\u2028b\u2029c\x85d\re \N{SNOWMAN} \N{GRINNING FACE}"
    async with open_host(FakeCodex(say(awkward, deltas=2), fault="bytewise")) as host:
        seen = await streamed(host)
    assert text_of(seen) == seen[-1].result.text == awkward


async def test_a_lone_surrogate_in_a_prompt_is_refused_before_anything_runs():
    fake = FakeCodex()
    async with open_host(fake) as host:
        assert (await failure(host.session("s").run("half \ud83d an emoji"))).kind == "input"
    assert fake.launches == []
