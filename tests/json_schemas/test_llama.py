"""llama.cpp compiles the tools' schemas into a grammar, and fails a request if it cannot."""

import pytest

import programs
from harness_host import Host
from json_schemas.samples import HUGE, SAMPLES, tools_of
from local_model.server import APIS, WITH_TOOLS, LlamaServer

pytestmark = [pytest.mark.anyio, pytest.mark.natives]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def server():
    with LlamaServer(*WITH_TOOLS, "--predict", "2") as running:
        yield running


@pytest.mark.parametrize("api", [*APIS, "codex"])
async def test_it_takes_every_schema(server, api, workspace):
    samples = SAMPLES | {name: HUGE[name] for name in ("alias_chain", "doubling", "deep")}
    if api == "codex":
        config = server.config("codex", programs.codex())
    else:
        config = server.config(api=api, params={"maxTokens": 2})
    async with Host(config, workspace=workspace) as host:
        result = await host.run("Hello", tools=tools_of(samples), timeout=100)
    assert result.text
    assert not [line for line in server.log if "grammar" in line or "conversion" in line]
