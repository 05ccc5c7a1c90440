"""Where a session's turns run, and what it leaves on each machine."""

import pytest

from cluster.machine import until
from cluster.support import MARKS, completed, conversation, ran_on, result_of, stop
from disk import files_with
from harness_host.testing import Gate, shell, wait

pytestmark = MARKS


async def test_a_session_stays_with_its_thread_and_is_rebuilt_elsewhere(service):
    said = []

    async def talk(worker):
        """Run the next turn, and return what became of its thread."""
        said.append(prompt := f"Message {len(said)}")
        result = await ran_on(worker, await service.submit("s", prompt))
        assert [request.texts for request in service.requests_for(prompt)] == [conversation(*said)]
        return result.thread

    ann = await service.worker("ann")
    assert await talk(ann) == "new"
    bob = await service.worker("bob")
    assert [await talk(ann) for _ in range(5)] == ["resumed"] * 5

    await stop(ann)
    ann = await service.worker("ann")
    assert await talk(ann) == "resumed"

    service.machine("ann").power_off()
    assert await talk(bob) == "rebuilt"
    service.machine("ann").boot()
    ann = await service.worker("ann")
    assert [await talk(bob) for _ in range(3)] == ["resumed"] * 3

    await stop(bob)
    assert await talk(ann) == "resumed"


@pytest.mark.parametrize("engine", ["temporal", "postgres"])
async def test_a_worker_leaves_a_turn_whose_workspace_it_lacks(service):
    project = service.machine("owner").home / "project"
    project.mkdir()
    other = await service.worker("other")
    await ran_on(other, await service.submit("s", "Hello"))

    service.scripts["Build"] = [shell("hostname > built")]
    submit = ("run", "--detach", "--session", "s", "--cwd", project, "Build")
    turn = await service.host.turn((await service.machine("web").cli(*submit))["id"])
    await until(lambda: turn.id in other.stderr)
    assert str(project) in (await turn.status()).waits_for
    await ran_on(other, await service.submit("another", "Hello again"))
    assert (await turn.state(), service.requests_for("Build")) == ("queued", [])

    await ran_on(await service.worker("owner"), turn)
    assert (project / "built").read_text() == "owner\n"


@pytest.mark.parametrize(("engine", "erase"), [("temporal", "delete"), ("postgres", "reset")])
async def test_erasing_reaches_each_machine_even_one_that_was_down(service, erase):
    down, up = service.machine("down"), service.machine("up")
    worker = await service.worker("down")
    await completed(await service.submit("doomed", "My PIN is zebra-71"))
    await completed(await service.submit("kept", "My pet is okapi-12"))
    await stop(worker)
    down.power_off()
    await service.worker("up")
    running = await service.submit_ticking("doomed", "Remember it", wait(Gate()))
    assert files_with("zebra-71", down.home)
    assert files_with("zebra-71", up.home)

    assert await getattr(service.host.session("doomed"), erase)()
    assert (await result_of(running)).status == "interrupted"
    await until(lambda: is_erased("zebra-71", up))
    ticks = service.ticks()
    assert files_with("zebra-71", down.home)

    down.boot()
    await service.worker("down")
    await until(lambda: is_erased("zebra-71", down))
    assert files_with("okapi-12", down.home)
    await completed(await service.submit("doomed", "Who am I?"))
    assert service.requests_for("Who am I?")[-1].texts == ["Who am I?"]
    assert service.ticks() == ticks


def is_erased(text, machine):
    try:
        return not files_with(text, machine.home)
    except FileNotFoundError:  # A file went while we looked.
        return False
