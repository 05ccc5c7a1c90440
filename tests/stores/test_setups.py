"""What every store keeps of a session for an editor."""

import pytest

from harness_host.store._records import Setup
from harness_protocol import Entry, Media
from stores.calls import begin, end

pytestmark = pytest.mark.anyio

CHOSEN = Setup("/work/a 'b' %s\n日本", "local/m", "full", "high")


async def keys_in(store, workspace, limit=10, after=None):
    return [row.key for row in await store.sessions_in(workspace, limit=limit, after=after)]


async def test_a_setup_outlives_a_reset_goes_with_a_fork_and_ends_with_a_delete(store):
    assert await store.setup("s") is None
    await end(store, await begin(store, "t1"))
    assert await store.setup("s") == Setup()
    await store.set_setup("s", CHOSEN)
    assert (await store.session_state("s")).chosen_model == "local/m"
    await store.fork("s", "copy", None)
    await store.reset("s")
    assert [await store.setup(key) for key in ("s", "copy")] == [CHOSEN, CHOSEN]
    await store.hide("s")
    assert (await store.setup("s"), await keys_in(store, None)) == (None, ["copy"])


async def test_only_sessions_with_a_workspace_are_listed_and_the_last_used_is_first(store):
    await store.set_model("plain", "local/m")
    for key, workspace in (("a", "/x"), ("b", "/x/y"), ("c", "/x")):
        await store.set_setup(key, Setup(workspace))
    assert await keys_in(store, None) == ["c", "b", "a"]
    (first,) = await store.sessions_in("/x", limit=1)
    assert (first.key, first.workspace) == ("c", "/x")
    assert await keys_in(store, "/x", after=(first.updated_at, first.key)) == ["a"]


@pytest.mark.parametrize("picture", [b"small", b"x" * (1 << 20)], ids=["small", "large"])
async def test_the_opening_is_the_first_message_since_the_reset(store, picture):
    async def say(id, text):
        entry = Entry("user", text, (Media(picture, "image/png"),))
        await end(store, await begin(store, id, entries={0: entry}))

    await say("t1", "before")
    await store.reset("s")
    assert await store.opening("s") == await store.opening("unknown") == ""
    await say("t2", "süß")
    await say("t3", "later")
    assert await store.opening("s") == "süß"
    await store.rewind("s", "t2")
    assert await store.opening("s") == ""
