"""A program that has used up anyio's worker threads, as a busy FastAPI app can, stalls no turn."""

from contextlib import asynccontextmanager

import anyio
import anyio.to_thread
import pytest

from codex.support import PIXEL
from harness_host import Host, tool
from harness_host.testing import ScriptedModel, call, patch, say
from harness_protocol import Tool, ToolResult
from runtimes.support import CONFIGS, case
from tools.test_mcp import SERVER, shop

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

RUNTIMES = [case(runtime) for runtime in ("embedded", "codex", "claude-cli", "opencode")]
ORDER = {"type": "object", "properties": {"id": {"type": "string", "pattern": "^[0-9]+$"}}}


@pytest.fixture
def anyio_backend():
    """On trio, a provider's SDK takes one of these threads for its first request."""
    return "asyncio"


@asynccontextmanager
async def no_free_thread():
    limiter = anyio.to_thread.current_default_thread_limiter()
    usual, limiter.total_tokens = limiter.total_tokens, 0

    async def fail_once_someone_waits():
        while not limiter.statistics().tasks_waiting:
            await anyio.sleep(0.01)
        limiter.total_tokens = usual  # A shielded wait would otherwise hang the test.
        raise AssertionError("the host waits for one of the program's worker threads")

    try:
        async with anyio.create_task_group() as group:
            group.start_soon(fail_once_someone_waits)
            yield
            group.cancel_scope.cancel()
    finally:
        limiter.total_tokens = usual


@pytest.mark.parametrize("runtime", RUNTIMES)
async def test_a_session_runs_from_its_start_to_its_deletion(runtime, workspace):
    (receipt := workspace / "receipt.txt").write_text("paid")

    async def find(arguments, context):
        return ToolResult(f"order {arguments['id']}")

    @tool
    def fetch_receipt():
        """Get the receipt."""
        return receipt

    tools = [Tool(name="find", description="", input_schema=ORDER, run=find), fetch_receipt]
    steps = call("find", id="7"), call("fetch_receipt"), say("Found."), say("Again.")
    with ScriptedModel(*steps) as model:
        config = CONFIGS[runtime](model)
        async with no_free_thread():
            for answer in ("Found.", "Again."):
                async with Host(config, workspace=workspace, tools=tools) as host:
                    assert (await host.session("s").run("Find order 7")).text == answer
            async with Host(config, workspace=workspace) as host:
                assert await host.session("s").delete()
    assert "order 7" in model.requests[-1].tool_results[0]


@pytest.mark.parametrize("runtime", RUNTIMES[:3])
async def test_a_turn_reads_an_image_writes_a_file_and_checks_its_output(runtime, workspace):
    (image := workspace / "dot.png").write_bytes(PIXEL)
    with ScriptedModel(patch("note.txt", "hello\n"), say('{"id": "7"}')) as model:
        host = Host(CONFIGS[runtime](model), workspace=workspace, approve=lambda request: True)
        async with no_free_thread(), host:
            result = await host.run("Look", images=[image], output=ORDER, access="workspace-write")
    assert (result.output, (workspace / "note.txt").read_text()) == ({"id": "7"}, "hello\n")


async def test_an_mcp_server_starts_and_answers():
    async with no_free_thread(), shop(command=SERVER) as bench:
        assert await bench.calls(call("shop__add", a=1, b=2)) == ["3"]
