"""A runtime with a launcher, beside one that runs on this machine."""

import json

import anyio
import pytest

from harness_host import ALWAYS, Host, errors
from harness_host.testing import say, shell
from launcher.support import HARNESS, teller_config

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def config(far):
    """The model `local/m1` runs here, and `far/m1` on the far side."""
    config = teller_config()
    config["models"]["providers"]["far"] = {"agentRuntime": {"id": "distant"}}
    config["harnesses"]["distant"] = HARNESS | {"launcher": far.launcher}
    return config


@pytest.mark.parametrize(
    "options", [{"workspace": "~/gone"}, {"skills": ["~/gone"]}], ids=["workspace", "skills"]
)
async def test_a_missing_folder_here_is_refused_before_anything_is_stored(config, options):
    async with Host(config) as host:
        session = host.session("s")
        for send in (session.submit, session.run):
            with pytest.raises(errors.InputError, match=r"gone.* not a directory"):
                await send("true", idempotency_key="k", **options)
        assert await host.sessions() == []
        assert (await session.run("true", idempotency_key="k")).status == "completed"


@pytest.mark.slow
@pytest.mark.parametrize("is_here_too", [False, True])
async def test_the_model_of_a_session_decides_whose_folder_is_meant(config, far, home, is_here_too):
    if is_here_too:
        (home / "project").mkdir()
    async with Host(config) as host, anyio.create_task_group() as tasks:
        tasks.start_soon(host.work)
        await (session := host.session("s")).set_model("far/m1")
        results = [await (await session.submit("true", workspace="~/project")).wait()]
        results.append(await session.run("true", workspace="~/project"))
        await host.aclose()
    assert [json.loads(each.text)["workspace"] for each in results] == [str(far.workspace)] * 2


@pytest.mark.parametrize("name", ["claude", "codex-app-server"])
def test_a_launcher_for_no_runtime_is_refused(name):
    """Else the agent would run on this machine, though its user had put it in a container."""
    with pytest.raises(errors.ConfigError, match=f"harnesses.{name}.launcher.* no runtime {name}"):
        Host({"harnesses": {name: {"launcher": ["docker", "exec", "-i", "box"]}}})


@pytest.mark.slow
async def test_always_on_the_far_side_allows_nothing_here(far, model):
    asked = []

    async def approve(request):
        asked.append(request.command)
        return ALWAYS

    here = model.config("embedded")
    for config, times_asked in ((far.behind(here), 1), (far.behind(here), 1), (here, 2)):
        model.script(shell("touch made"), say("Done."))
        async with Host(config, workspace=far.workspace, approve=approve) as host:
            await host.session("s").run("Go", access="workspace-write")
        assert len(asked) == times_asked
