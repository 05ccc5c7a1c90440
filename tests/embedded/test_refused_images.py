"""A tool's image that the provider refuses costs only that image."""

import pytest

from embedded.support import APIS, PNG, configured, notices, only, run_once
from harness_host import Host, events, tool
from harness_host.errors import ModelError
from harness_host.testing import ScriptedModel, call, fail, say
from harness_protocol import Media

pytestmark = pytest.mark.anyio

NO_VISION = fail(500, "server_error", message="image input is not supported")


@tool
async def chart():
    return ["Sales", Media(PNG, "image/png")]


@pytest.mark.parametrize(
    ("api", "refusal"),
    [
        *((api, NO_VISION) for api in APIS),
        (APIS[1], fail(400, message="content must be a string")),
        (APIS[2], fail(413, "request_too_large")),
    ],
)
async def test_the_turn_goes_on_without_the_image(api, refusal):
    with ScriptedModel(call("chart"), refusal, say("ok")) as model:
        seen, result = await run_once(configured(model, api), tools=[chart])
    assert [len(request.images) for request in model.requests] == [0, 1, 0]
    [told] = model.requests[-1].tool_results
    assert ("Sales" in told, "cannot be shown" in told) == (True, True)
    assert ["from chart" in notice for notice in notices(seen)] == [True]
    assert (result.text, len(result.media), len(only(events.ToolStarted, seen))) == ("ok", 1, 1)


async def test_the_users_own_image_is_never_left_out():
    with ScriptedModel(default=NO_VISION) as model, pytest.raises(ModelError) as caught:
        await run_once(configured(model), images=[Media(PNG, "image/png")])
    assert (caught.value.kind, caught.value.result.replay_safe) == ("model", True)
    assert len(model.requests) == 1


@pytest.mark.parametrize("api", APIS)
async def test_a_result_that_is_only_a_file_names_it_once(api):
    report = tool(lambda: Media(b"%PDF\0", "application/pdf", "a.pdf"), name="report")
    with ScriptedModel(call("report"), say("ok")) as model:
        await run_once(configured(model, api), tools=[report])
    assert [told.count("a.pdf") for told in model.requests[-1].tool_results] == [1]


async def test_later_turns_lack_that_image_alone_and_only_on_that_model():
    vague, own = fail(400, message="content must be a string"), Media(PNG + b"own", "image/png")
    with ScriptedModel(call("chart"), vague, default=say("ok")) as model:
        async with Host(configured(model, APIS[1]), tools=[chart]) as host:
            session = host.session("s")
            await session.run("Draw", images=[own])
            await session.run("And now?")
            await session.run("And you?", model="local/other")
    assert [len(request.images) for request in model.requests] == [1, 2, 1, 1, 2]
    assert "cannot be shown" in str(model.requests[3].body)
