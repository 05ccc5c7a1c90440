"""Real Codex on a real server."""

import pytest

import programs
from harness_host import Host, errors, events
from harness_protocol import Media
from local_model.server import WITH_TOOLS, LlamaServer
from local_model.support import (
    CALL_ORDER,
    CAPITAL,
    PNG,
    SMALL_WINDOW,
    TOO_LONG,
    order,
    until_second_reply,
)
from puppet import of_type

pytestmark = [pytest.mark.anyio, pytest.mark.natives]


def host_on(server, workspace, **options):
    return Host(server.config("codex", programs.codex()), workspace=workspace, **options)


async def test_a_turn(workspace):
    with LlamaServer(*WITH_TOOLS) as server:
        async with host_on(server, workspace) as host:
            result = await host.run(CAPITAL)
        [slot] = server.get("/slots")
    assert (result.runtime, "Paris" in result.text) == ("codex", True)
    assert result.usage.output_tokens == slot["next_token"][0]["n_decoded"]


async def test_an_overflow_is_named_and_the_session_goes_on(workspace):
    with LlamaServer(*WITH_TOOLS, *SMALL_WINDOW) as server:
        async with host_on(server, workspace) as host:
            session = host.session("s")
            with pytest.raises(errors.ContextOverflowError, match="512") as caught:
                await session.run(TOO_LONG)
            assert "{" not in caught.value.message
            assert (await session.run(CAPITAL)).status == "completed"


async def test_the_turn_after_a_refused_image_works(workspace):
    with LlamaServer(*WITH_TOOLS) as server:
        async with host_on(server, workspace) as host:
            session = host.session("s")
            with pytest.raises(errors.ModelError, match="image"):
                await session.run("Look.", images=[Media(PNG, "image/png")])
            assert (await session.run(CAPITAL)).status == "completed"


async def test_the_model_calls_a_tool_and_is_given_its_result(workspace):
    with LlamaServer(*WITH_TOOLS, "--predict", "40") as server:
        async with host_on(server, workspace, tools=[order]) as host:
            seen = await until_second_reply(host.stream(CALL_ORDER))
    started, finished = of_type(seen, events.ToolStarted)[0], of_type(seen, events.ToolFinished)[0]
    assert (started.name, started.arguments, finished.output) == ("order", {"id": "7"}, "shipped")
    assert seen[-1].result.error is None
