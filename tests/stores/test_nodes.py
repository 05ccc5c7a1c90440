"""What a store keeps apart for each of the machines that share it."""

import anyio
import pytest

from each_store import postgres_only, stored_rows
from harness_host.store import StoredBinding
from harness_host.store._turn_records import Changes, NewTurn
from harness_protocol import Binding, Branch, Question
from stores.calls import asking, begin, end, said, submit, work_on

pytestmark = [pytest.mark.anyio, postgres_only]


@pytest.fixture
def nodes(connect):
    return connect("ann"), connect("bob")


def bound(thread, claim, runtime="r"):
    return {runtime: StoredBinding(Binding(thread), claim.number, can_branch=True)}


async def turn_on(store, id, thread):
    claim = await begin(store, id, entries=said(id))
    await end(store, claim, bindings=bound(thread, claim))
    return claim.number


async def thread_of(store):
    stored = (await store.session_state("s")).bindings.get("r")
    return stored and (stored.binding.thread, stored.covered, stored.unsure)


def threads(erasures):
    return {(each.node, each.runtime, each.binding and each.binding.thread) for each in erasures}


async def test_each_node_sees_its_own_thread(nodes, connect):
    ann, bob = nodes
    first = await turn_on(ann, "a", "ann's")
    assert await thread_of(bob) is None
    second = await turn_on(bob, "b", "bob's")
    assert await thread_of(connect("ann")) == ("ann's", first, False)
    assert await thread_of(bob) == ("bob's", second, False)


async def test_a_session_prefers_the_node_of_its_last_turn_while_that_has_a_worker(nodes):
    ann, bob = nodes
    await turn_on(ann, "a", "ann's")
    await turn_on(bob, "b", "bob's")
    await ann.fork("s", "f", "a")
    assert await ann.hosts.preferred_node("s") is None
    with ann.hosts.working(), bob.hosts.working():
        while len(await ann.hosts.worker_nodes()) < 2:
            await anyio.sleep(0.01)
        preferred = [await ann.hosts.preferred_node(key) for key in ("s", "f", "new")]
    assert preferred == [bob.node, ann.node, None]
    assert await bob.hosts.preferred_node("s") is None


@pytest.mark.parametrize("is_overtaken", [False, True])
async def test_a_thread_that_misses_the_rest_of_a_turn_is_unsure(is_overtaken, nodes):
    ann, bob = nodes
    await submit(ann, "a")
    claim = await work_on(ann, "a")
    await ann.turns.release(claim, Changes(bindings=bound("ann's", claim)))
    await ann.turns.release(await work_on(ann, "a"), Changes())
    assert await thread_of(ann) == ("ann's", claim.number, False)
    if is_overtaken:
        await turn_on(bob, "direct", "bob's")
    await work_on(bob, "a")
    assert await thread_of(ann) == ("ann's", claim.number, True)


async def test_only_the_node_that_ran_a_turn_can_branch_from_it(nodes):
    ann, bob = nodes
    await turn_on(ann, "a", "ann's")
    await turn_on(bob, "b", "bob's")
    await bob.fork("s", "f", "a")
    await bob.rewind("s", "b")
    assert [(await thread_of(node))[2] for node in nodes] == [True, True]
    for key in "sf":
        states = [await node.session_state(key) for node in nodes]
        assert [state.branches for state in states] == [{"r": Branch("s", Binding("ann's"))}, {}]


async def test_a_reset_and_then_a_delete_each_reach_every_node_that_ran_a_turn(nodes, connect):
    (ann, bob), web = nodes, connect("web")
    await turn_on(ann, "a", "left behind")
    await ann.rewind("s", "a")
    await turn_on(ann, "b", "ann's")
    await end(bob, await begin(bob, "c"))
    assert await web.reset("s", ["r", "only on web"]) == {}
    anns, bobs = {(ann.node, "r", "left behind"), (ann.node, "r", "ann's")}, {(bob.node, "r", None)}
    left = await web.leftovers(elsewhere=True)
    assert threads(left.erasures) == {(web.node, "r", None), (web.node, "only on web", None)}
    assert (threads(left.elsewhere), (await web.leftovers()).elsewhere) == (anns | bobs, ())
    for node, expected in ((ann, anns), (bob, bobs)):
        due = await node.erasures("s")
        assert threads(due) == expected
        await node.clear_erasures(due)
    assert (await web.leftovers(elsewhere=True)).elsewhere == ()
    await web.wipe(await web.hide("s"))
    assert [threads(await node.erasures("s")) for node in nodes] == [{(ann.node, "r", None)}, bobs]


async def test_only_a_new_thread_on_the_same_node_postpones_an_erasure(nodes):
    ann, bob = nodes
    await turn_on(ann, "a", "old")
    await ann.reset("s")
    await turn_on(bob, "b", "bob's")
    assert [each.postponed for each in await ann.erasures("s")] == [False]
    await turn_on(ann, "c", "new")
    assert [each.postponed for each in await ann.erasures("s")] == [True]


async def test_a_secret_answer_and_a_stored_env_leave_their_rows(store):
    turn = NewTurn(id="a", session="s", is_submitted=True)
    await store.turns.submit(turn, None, said("hi"), b'{"env": {"KEY": "secret-env"}}')
    claim, pin = await work_on(store, "a"), (Question(id="pin", question="?", is_secret=True),)
    await store.turns.write(claim, Changes(opened=[asking(claim, n, questions=pin) for n in "123"]))
    for n in "123":
        await store.inbox.answer(f"a-{n}", {"pin": [f"secret-{n}"]})

    def left():
        return [n for n in ("1", "2", "3", "env") if f"secret-{n}".encode() in stored_rows()]

    assert left() == ["1", "2", "3", "env"]
    await store.inbox.take_answers(claim, ["a-1"], Changes(withdrawn=["a-2"]))
    assert left() == ["3", "env"]
    await end(store, claim)
    assert left() == []
