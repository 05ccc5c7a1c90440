"""`embedded` on each API of a real server."""

import anyio
import pytest

from harness_host import Host, errors, events
from harness_protocol import Media
from local_model.server import APIS, WITH_TOOLS, LlamaServer
from local_model.support import (
    CALL_ORDER,
    CAPITAL,
    PNG,
    SMALL_WINDOW,
    TOO_LONG,
    order,
    until_second_reply,
)
from puppet import events_of, of_type

pytestmark = [pytest.mark.anyio, pytest.mark.natives, pytest.mark.parametrize("api", APIS)]


def host_on(server, api, *, max_tokens=12, **options):
    return Host(server.config(api=api, params={"maxTokens": max_tokens}), **options)


async def test_a_turn_streams_its_answer_and_counts_its_tokens(api):
    with LlamaServer() as server:
        async with host_on(server, api) as host:
            seen = await events_of(host.stream(CAPITAL))
        [slot] = server.get("/slots")
    result, deltas = seen[-1].result, of_type(seen, events.TextDelta)
    assert (result.status, result.runtime) == ("completed", "embedded")
    assert "Paris" in result.text
    assert len(deltas) > 1
    assert "".join(delta.text for delta in deltas) == result.text
    assert result.usage.output_tokens == slot["next_token"][0]["n_decoded"]
    assert result.usage.input_tokens > len(CAPITAL.split())
    assert of_type(seen, events.Native) == []


async def test_a_session_is_sent_again_by_a_new_host(api):
    with LlamaServer() as server:
        async with host_on(server, api) as host:
            first = (await host.session("s").run(CAPITAL)).usage
        async with host_on(server, api) as host:
            second = (await host.session("s").run("And of Italy?")).usage
    # The server's cache holds only a prefix that is the same, token for token, as last time.
    assert second.cached_input_tokens >= first.input_tokens
    assert second.input_tokens > first.total_tokens


async def test_an_interrupt_stops_the_server_generating(api):
    limit = 1900
    with LlamaServer("--ignore-eos") as server:
        async with host_on(server, api, max_tokens=limit) as host:
            async with host.stream("Tell me a story.") as turn:
                while not isinstance(await anext(turn), events.TextDelta):
                    pass
                assert server.get("/slots")[0]["is_processing"]
                await turn.interrupt()
            # The host is still open, so only the interrupt can have closed the connection.
            while (slot := server.get("/slots")[0])["is_processing"]:
                await anyio.sleep(0.05)
    assert turn.result.status == "interrupted"
    assert slot["params"]["ignore_eos"]
    assert slot["next_token"][0]["n_decoded"] < slot["params"]["n_predict"] == limit


async def test_an_overflow_is_named_and_the_session_goes_on(api):
    with LlamaServer(*SMALL_WINDOW) as server:
        async with host_on(server, api) as host:
            session = host.session("s")
            with pytest.raises(errors.ContextOverflowError, match="512") as caught:
                await session.run(TOO_LONG)
            assert caught.value.result.replay_safe
            assert (await session.run(CAPITAL)).status == "completed"


async def test_the_turn_after_a_refused_image_works_and_says_so(api):
    with LlamaServer() as server:
        async with host_on(server, api) as host:
            session = host.session("s")
            refused = await events_of(session.stream("Look.", images=[Media(PNG, "image/png")]))
            following = await events_of(session.stream(CAPITAL))
    failure = refused[-1].result.error
    assert (failure.kind, failure.retryable) == ("model", False)
    assert "image input is not supported" in failure.message
    assert following[-1].result.status == "completed"
    assert any("image" in notice.message for notice in of_type(following, events.Notice))


async def test_the_model_calls_a_tool_and_is_given_its_result(api):
    with LlamaServer(*WITH_TOOLS) as server:
        async with host_on(server, api, max_tokens=40, tools=[order]) as host:
            seen = await until_second_reply(host.stream(CALL_ORDER))
    started, finished = of_type(seen, events.ToolStarted)[0], of_type(seen, events.ToolFinished)[0]
    assert (started.name, started.arguments, finished.output) == ("order", {"id": "7"}, "shipped")
    assert seen[-1].result.error is None
    assert len(of_type(seen, events.Usage)) >= 2
