"""The file tools never open the host's state."""

import pytest

from embedded.support import configured, only, streamed
from harness_host import Host, events
from harness_host.testing import ScriptedModel, call, say, together

pytestmark = pytest.mark.anyio


async def statuses(host, model, path, **options):
    """How a write, an edit and a read of the path end."""
    edit = call("edit", path=path, old_text="a", new_text="b")
    model.script(together(call("write", path=path, content="a"), edit, call("read", path=path)))
    model.script(say("Done."))
    seen, _ = await streamed(host.session("s"), access="full", **options)
    return {event.status for event in only(events.ToolFinished, seen)}


async def test_no_path_leads_into_the_state_directory(home):
    state = home / "state"
    with ScriptedModel() as model:
        async with Host(configured(model), workspace=home) as host:
            await host.session("s").run("Hello")
            (home / "folder").symlink_to(state)
            (home / "soft").symlink_to(state / "sessions.db")
            (home / "hard").hardlink_to(state / "sessions.db-shm")
            for path in ("state", "state/sessions.db", "state/new/a", "folder/a", "soft", "hard"):
                assert await statuses(host, model, path) == {"denied"}, path
            assert await statuses(host, model, "sessions.db", workspace=state) == {"denied"}
            assert await statuses(host, model, "state.txt") == {"completed"}
    assert not (state / "new").exists()


async def test_a_database_that_a_link_moved_into_the_workspace_is_still_refused(home, workspace):
    (home / "state").mkdir(0o700)
    (home / "state/sessions.db").symlink_to(workspace / "moved.db")
    with ScriptedModel() as model:
        async with Host(configured(model), workspace=workspace) as host:
            for path in ("moved.db", "moved.db-shm"):
                assert await statuses(host, model, path) == {"denied"}


async def test_a_workspace_inside_the_state_directory_keeps_its_own_files(home):
    (inside := home / "state/work").mkdir(parents=True)
    (inside / "one").write_text("a")
    (inside / "two").hardlink_to(inside / "one")
    with ScriptedModel() as model:
        async with Host(configured(model), workspace=inside) as host:
            assert await statuses(host, model, "two") == {"completed"}
            (inside / "hard").hardlink_to(home / "state/sessions.db")
            assert await statuses(host, model, "hard") == {"denied"}
