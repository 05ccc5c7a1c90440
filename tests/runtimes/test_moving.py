"""A conversation that moves between runtimes, by choice or by fallback."""

import pytest

from harness_host import Host, errors, events, tool
from harness_host.testing import ScriptedModel, call, fail, say, shell
from runtimes.support import case, joint_config, times_said

pytestmark = pytest.mark.anyio

REFS = {
    "codex": "for-codex/gpt-5.5",
    "embedded": "for-embedded/gpt-5.5",
    "claude-cli": "for-claude-cli/claude-sonnet-4-5",
}
LIMITED = fail(429, retry_after=0.01)
PAIRS = [case("codex", "embedded"), case("embedded", "codex"), case("claude-cli", "embedded")]


@pytest.fixture
def spare():
    with ScriptedModel(default=say("From the spare")) as model:
        yield model


def falling_back(models, *refs):
    chain = {"primary": refs[0], "fallbacks": list(refs[1:])}
    return joint_config(models) | {"agents": {"defaults": {"model": chain}}}


@pytest.mark.natives
async def test_each_runtime_is_told_every_earlier_turn_exactly_once(model, workspace):
    journey, said, threads = ["codex", "embedded", "claude-cli", "codex", "claude-cli"], [], []
    async with Host(joint_config(dict.fromkeys(REFS, model)), workspace=workspace) as host:
        for n, runtime in enumerate(journey):
            said.append(f"Question {n}?")
            model.script(say(f"Answer {n}."))
            result = await host.session("s").run(said[-1], model=REFS[runtime])
            assert [times_said(model.requests[-1], text) for text in said] == [1] * len(said)
            said.append(result.text)
            threads.append(result.thread)
        transcript = await host.session("s").transcript()
    assert threads == ["new", "resumed", "rebuilt", "resumed", "resumed"]
    assert [entry.text for entry in transcript] == said
    assert [entry.runtime for entry in transcript[::2]] == journey


@pytest.mark.natives
async def test_a_native_compaction_loses_nothing_for_the_next_runtime(model, workspace):
    model.script(say("First answer"), say("Last answer"), say("<summary>In short</summary>"))
    config = joint_config(dict.fromkeys(["claude-cli", "embedded"], model))
    async with Host(config, workspace=workspace, model=REFS["claude-cli"]) as host:
        session = host.session("s")
        await session.run("One")
        await session.run("Two")
        await session.compact()
        await session.run("Three", model=REFS["embedded"])
    assert times_said(model.requests[-1], "Last answer") == 1


@pytest.mark.parametrize(("first", "second"), PAIRS)
async def test_a_429_falls_back_to_the_next_model(model, spare, workspace, first, second):
    model.script(default=LIMITED)
    config = falling_back({first: model, second: spare}, REFS[first], REFS[second])
    async with Host(config, workspace=workspace) as host:
        async with host.session("s").stream("Anyone there?") as turn:
            kinds = [event.kind async for event in turn if isinstance(event, events.Notice)]
        model.script(default=say("Back again"))
        assert (await host.session("s").run("And now?")).runtime == first
    result = turn.result
    assert (result.text, result.runtime, kinds.count("fallback")) == ("From the spare", second, 1)
    assert [attempt.model for attempt in result.attempts] == [REFS[first], REFS[second]]
    assert result.attempts[0].error.kind == "rate_limit"
    assert times_said(spare.requests[0], "Anyone there?") == 1
    assert [times_said(model.requests[-1], t) for t in ("Anyone there?", "From the spare")] == [
        1,
        1,
    ]


@pytest.mark.parametrize("runtime", [case(runtime) for runtime in REFS])
async def test_a_fallback_on_the_same_runtime_sees_the_message_once(model, workspace, runtime):
    model.script(
        say("Earlier answer"), default=lambda r: say("ok") if r.model == "other" else LIMITED
    )
    config = falling_back({runtime: model}, REFS[runtime], f"for-{runtime}/other")
    async with Host(config, workspace=workspace) as host:
        await host.session("s").run("Earlier question")
        assert (await host.session("s").run("Anyone there?")).model == f"for-{runtime}/other"
    assert [times_said(model.requests[-1], t) for t in ("Earlier answer", "Anyone there?")] == [
        1,
        1,
    ]


@pytest.mark.parametrize(
    "use", [call("charge"), shell("echo x >> charged")], ids=["host", "native"]
)
@pytest.mark.parametrize(("first", "second"), PAIRS)
async def test_a_429_after_a_tool_ran_does_not_fall_back(
    model, spare, workspace, first, second, use
):
    @tool
    def charge() -> str:
        """Charge the card."""
        with (workspace / "charged").open("a") as file:
            file.write("x\n")
        return "charged"

    model.script(use, default=LIMITED)
    config = falling_back({first: model, second: spare}, REFS[first], REFS[second])
    async with Host(config, workspace=workspace, access="full", tools=[charge]) as host:
        with pytest.raises(errors.RateLimitError) as failure:
            await host.run("Pay")
    assert (failure.value.result.replay_safe, spare.requests) == (False, [])
    assert (workspace / "charged").read_text() == "x\n"
