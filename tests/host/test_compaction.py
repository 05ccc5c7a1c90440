"""A compaction holds when a thread is rebuilt, or the user is told that it was lost."""

import pytest
from msgspec.structs import replace

from each_store import ON_EACH_STORE
from harness_host import events
from harness_protocol import AttemptResult
from puppet import ABLE, Puppet, echo, events_of, host_of, of_type

pytestmark = ON_EACH_STORE


class Forgetful(Puppet):
    """Loses its thread before every turn, and compacts to the given summary."""

    def __init__(self, summary, **options):
        super().__init__(self.rebuild, **options)
        self.summary, self.history = summary, None

    async def rebuild(self, attempt, host):
        self.history = [entry.text for entry in await host.history()]
        await echo(attempt, host)

    async def compact(self, attempt, host):
        host.emit(events.Compaction("finished", self.summary))
        return AttemptResult()


async def compacted(host):
    session = host.session("s")
    await session.run("one")
    await session.run("two")
    await session.compact()
    return session


async def notices(session, **options):
    seen = await events_of(session.stream("next", **options))
    return [notice.message for notice in of_type(seen, events.Notice)]


@pytest.mark.parametrize("compactions", [1, 2])
async def test_a_rebuilt_thread_gets_the_summary_and_the_turn_that_it_may_lack(compactions):
    async with host_of(puppet := Forgetful("the gist")) as host:
        session = await compacted(host)
        for _ in range(compactions - 1):
            await session.compact()
        assert await notices(session) == []
    assert puppet.history == ["the gist", "two", "re: two"]


async def test_a_compaction_whose_summary_is_unknown_is_lost_with_a_notice():
    async with host_of(puppet := Forgetful("")) as host:
        (notice,) = await notices(await compacted(host))
    assert "compaction was lost" in notice
    assert puppet.history == ["one", "re: one", "two", "re: two"]


async def test_a_thread_that_is_resumed_loses_nothing():
    puppet = Forgetful("")
    puppet.play = echo
    async with host_of(puppet) as host:
        assert await notices(await compacted(host)) == []


async def test_a_runtime_without_a_thread_reports_the_loss_once():
    other = Forgetful("", id="other", contract=replace(ABLE, history="host"))
    async with host_of(Forgetful(""), other) as host:
        session = await compacted(host)
        told = [str(await notices(session, model="other/m1")) for _ in range(2)]
    assert [text.count("compaction was lost") for text in told] == [1, 0]
