"""A host is killed after it has stored a turn, and before the runtime has heard of that turn."""

import json
import signal
import sys
from contextlib import suppress

import anyio
import psutil
import pytest

from harness_host import Host
from processes import is_running
from programs import CODEX_RELEASES, codex
from runtimes.parking import eventually
from runtimes.support import CONFIGS, case, times_said

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

ON_EACH_KIND = pytest.mark.parametrize(
    "runtime", [case("codex"), case("claude-cli"), case("opencode")]
)

DYING = """if True:
    import json, os, signal, sys
    import anyio, psutil
    from harness_host import Host, Manifest, Plugin

    async def die(event):
        if event.prompt == "say baboon":
            print(*(child.pid for child in psutil.Process().children(recursive=True)), flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    async def main(config, workspace, *prompts):
        plugin = Plugin("dying", Manifest(), lambda api: api.register_hook("llm_input", die))
        async with Host(json.loads(config), workspace=workspace, plugins=[plugin]) as host:
            for prompt in prompts:
                await host.session("s").run(prompt)

    anyio.run(main, *sys.argv[1:])
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def run_until_killed(config, workspace, *prompts):
    command = [sys.executable, "-c", DYING, json.dumps(config), workspace, *prompts]
    dead = await anyio.run_process(command, check=False)
    assert dead.returncode == -signal.SIGKILL, dead.stderr

    async def are_gone():
        return not any(is_running(child) for child in children)

    children = []
    for pid in dead.stdout.split():
        with suppress(psutil.NoSuchProcess):
            children.append(psutil.Process(int(pid)))
    await eventually(are_gone)


async def run_alone(config, workspace, prompt):
    async with Host(config, workspace=workspace) as host:
        return await host.session("s").run(prompt)


def counts(model):
    """How often the model's last request had each of the three messages."""
    request = next(each for each in reversed(model.requests) if times_said(each, "say cheetah"))
    return [times_said(request, word) for word in ("aardvark", "baboon", "cheetah")]


@ON_EACH_KIND
async def test_a_thread_that_the_host_had_not_loaded_is_told_the_message_later(
    runtime, model, workspace
):
    await run_alone(config := CONFIGS[runtime](model), workspace, "say aardvark")
    await run_until_killed(config, workspace, "say baboon")
    assert (await run_alone(config, workspace, "say cheetah")).thread == "resumed"
    assert counts(model) == [1, 1, 1]


@ON_EACH_KIND
async def test_a_loaded_thread_does_not_miss_the_message_either(runtime, model, workspace):
    config = CONFIGS[runtime](model)
    await run_until_killed(config, workspace, "say aardvark", "say baboon")
    await run_alone(config, workspace, "say cheetah")
    assert counts(model) == [1, 1, 1]
    assert (await run_alone(config, workspace, "say dingo")).thread == "resumed"


@pytest.mark.parametrize("release", CODEX_RELEASES[1:])
async def test_other_releases_of_codex_do_not_miss_it(release, model, workspace):
    config = model.config("codex", codex(release))
    await run_until_killed(config, workspace, "say aardvark", "say baboon")
    await run_alone(config, workspace, "say cheetah")
    assert counts(model) == [1, 1, 1]
