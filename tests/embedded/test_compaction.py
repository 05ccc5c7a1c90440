import pytest

from embedded.support import APIS, configured, only, run_once, streamed
from harness_host import Host, events, tool
from harness_host.errors import ContextOverflowError, ModelError
from harness_host.testing import ScriptedModel, call, empty, fail, say

pytestmark = pytest.mark.anyio

LONG = "lorem " * 450  # About 900 tokens.
OVERFLOW = fail(400, "context_length_exceeded")


@pytest.mark.parametrize("api", APIS)
async def test_a_history_over_budget_is_replaced_by_its_summary(api):
    with ScriptedModel(say("One."), say("THE GIST"), say("Two."), say("Three.")) as model:
        async with Host(configured(model, api, agent={"contextTokens": 1000})) as host:
            session = host.session("s")
            await session.run(LONG)
            seen, result = await streamed(session, "Second")
            await session.run("Third")
    assert result.text == "".join(event.text for event in only(events.TextDelta, seen)) == "Two."
    assert [e.summary for e in only(events.Compaction, seen)] == ["", "THE GIST"]
    assert "lorem" in model.requests[1].prompt
    last = " ".join(model.requests[-1].texts)
    assert [last.count(text) for text in ("lorem", "THE GIST", "Second", "Two.")] == [0, 1, 1, 1]


async def test_compact_summarises_on_request_and_keeps_the_transcript():
    with ScriptedModel(say("One."), say("THE GIST"), say("Two.")) as model:
        async with Host(configured(model)) as host:
            session = host.session("s")
            await session.run("First")
            assert (await session.compact()).status == "completed"
            await session.run("Second")
            assert "First" in [entry.text for entry in await session.transcript()]
    summary, prompt = model.requests[-1].texts
    assert (summary.endswith("THE GIST"), prompt) == (True, "Second")


async def test_an_empty_summary_replaces_nothing():
    with ScriptedModel(say("One."), empty(), say("Two.")) as model:
        async with Host(configured(model)) as host:
            session = host.session("s")
            await session.run("First")
            with pytest.raises(ModelError, match="no summary"):
                await session.compact()
            await session.run("Second")
    assert model.requests[-1].texts == ["First", "One.", "Second"]


async def test_a_window_smaller_than_the_budget_is_summarised_in_parts():
    steps = [say("One."), OVERFLOW, OVERFLOW, say("PART"), say("WHOLE"), say("Two.")]
    with ScriptedModel(*steps) as model:
        async with Host(configured(model)) as host:
            await host.session("s").run("First")
            assert (await host.session("s").run("Second")).text == "Two."
    assert "PART" in model.requests[-2].prompt
    assert model.requests[-1].texts[0].endswith("WHOLE")


async def test_a_long_turn_sheds_its_oldest_tool_results():
    @tool
    async def page():
        return LONG

    with ScriptedModel(call("page"), call("page"), say("ok")) as model:
        seen, _ = await run_once(configured(model, agent={"contextTokens": 2000}), tools=[page])
    old, new = model.requests[-1].tool_results
    assert ("cleared" in old, new) == (True, LONG)
    assert "no longer sees" in only(events.Notice, seen)[0].message


@pytest.mark.parametrize(("budget", "refusals"), [(2000, []), (100_000, [OVERFLOW])])
async def test_a_result_that_alone_is_too_big_is_cut(budget, refusals):
    dump = tool(lambda: LONG * 10, name="dump")
    with ScriptedModel(call("dump"), *refusals, say("ok")) as model:
        seen, _ = await run_once(configured(model, agent={"contextTokens": budget}), tools=[dump])
    [told] = model.requests[-1].tool_results
    assert (told.startswith(LONG), len(told) < len(LONG) * 6) == (True, True)
    assert "only the start" in only(events.Notice, seen)[0].message
    assert only(events.ToolFinished, seen)[0].output == LONG * 10


async def test_a_message_that_overflowed_does_not_fail_the_turns_after_it():
    steps = [OVERFLOW, OVERFLOW, OVERFLOW, say("PART"), say("WHOLE"), say("Two.")]
    with ScriptedModel(*steps) as model:
        async with Host(configured(model)) as host:
            with pytest.raises(ContextOverflowError):
                await host.session("s").run(LONG)
            assert (await host.session("s").run("Second")).text == "Two."
    assert "lorem" not in " ".join(model.requests[-1].texts)
