"""Closing the host from awkward places, and at awkward times."""

import asyncio
import signal

import anyio
import pytest
import trio

from harness_host import tool
from harness_protocol import ToolCall
from puppet import Hold, Puppet, host_of, plugin


async def stored():
    async with host_of(Puppet()) as host:
        return [(entry.text, entry.turn_status) for entry in await host.session("s").transcript()]


@pytest.mark.anyio
async def test_a_tool_can_close_the_host_that_runs_it():
    @tool
    async def shut_down() -> None:
        """Close the host."""
        await host.aclose()
        await anyio.sleep_forever()

    async def play(attempt, link):
        await link.call_tool(ToolCall("t", "shut_down"))
        await anyio.sleep_forever()

    async with host_of(Puppet(play), tools=[shut_down]) as host:
        assert (await host.session("s").run("hi")).status == "interrupted"
    assert (await stored())[0] == ("hi", "interrupted")


@pytest.mark.anyio
async def test_the_last_hooks_can_read_the_store_but_start_no_turn():
    seen = []

    async def agent_end(event):
        seen.extend(entry.text for entry in await host.session("s").transcript())
        with pytest.raises(RuntimeError, match="closed"):
            await host.run("one more")
        seen.append("refused")

    mine = plugin(lambda api: api.register_hook("agent_end", agent_end))
    async with host_of(Puppet(hold := Hold()), plugins=[mine]) as host:
        await host.session("s").start("hold")
        await hold.reached.wait()
    assert seen == ["hold", "refused"]


@pytest.mark.parametrize("clean_up", [0, 0.1])
def test_asyncio_can_exit_with_the_host_open_in_another_task(clean_up):
    ended = []

    async def bot(hold):
        try:
            async with host_of(Puppet(hold)) as host:
                try:
                    turn = await host.session("s").start("hold")
                    await asyncio.Future()
                finally:
                    await asyncio.sleep(clean_up)
        except asyncio.CancelledError:
            ended.append(turn.result.status)
            raise

    async def main():
        task = asyncio.create_task(bot(hold := Hold()))
        await hold.reached.wait()
        return task

    assert asyncio.run(main()).cancelled()
    assert ended == ["interrupted"]
    assert asyncio.run(stored()) == [("hold", "interrupted")]


def test_a_turn_whose_task_asyncio_cancels_first_is_interrupted_not_crashed():
    async def play(attempt, link):
        asyncio.current_task().cancel()
        await asyncio.Future()

    async def main():
        async with host_of(Puppet(play)) as host:
            return await host.session("s").run("hi")

    assert asyncio.run(main()).status == "interrupted"
    assert asyncio.run(stored()) == [("hi", "interrupted")]


def test_ctrl_c_that_lands_in_a_task_of_the_host_comes_out_plain():
    async def play(attempt, link):
        signal.raise_signal(signal.SIGINT)

    async def main():
        async with host_of(Puppet(play)) as host:
            await host.run("hi")
            await trio.sleep_forever()

    with pytest.raises(KeyboardInterrupt):
        trio.run(main)
