"""What a provider wants back with an entry reaches only the harness that stored it."""

from msgspec.structs import replace

from each_store import ON_EACH_STORE
from harness_host import events
from puppet import ABLE, Puppet, echo, host_of, plugin

pytestmark = ON_EACH_STORE

SEALED = {"reasoning": "sealed"}


async def test_only_the_harness_that_stored_the_data_is_given_it():
    given, told = {}, []

    async def play(attempt, host):
        given[attempt.route.provider] = [entry.provider_data for entry in await host.history()]
        host.emit(events.ProviderData("m", SEALED))
        await echo(attempt, host)

    def register(api):
        api.register_hook("agent_end", lambda event: told.extend(event.entries))

    own, other = (Puppet(play, id=id, contract=replace(ABLE, history="host")) for id in "ab")
    async with host_of(own, other, plugins=[plugin(register)]) as host:
        for model in ("a/m1", "b/m1", "a/m1"):
            await host.session("s").run("Hello", model=model)
        transcript = await host.session("s").transcript()
    assert given == {"a": [None, SEALED, None, None], "b": [None, None]}
    assert [entry.provider_data for entry in (*transcript, *told)] == [None] * 12
