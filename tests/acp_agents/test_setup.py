import pytest

from acp_agents.support import RESUMES, Scripted, only, says, stops, watch
from harness_host import errors

pytestmark = pytest.mark.anyio


def chosen(agent):
    return [params["value"] for params in agent.params("session/set_config_option")]


@pytest.mark.parametrize(
    ("traits", "floor", "words"),
    [
        ({"protocol": 2}, None, "ACP version 2.*version 1"),
        ({"version": "1.9.0"}, "1.10", r"1\.9\.0.*1\.10"),
        ({"version": None}, "1.10", "no version"),
    ],
)
async def test_an_agent_of_the_wrong_version_is_refused(home, traits, floor, words):
    agent = Scripted(home, **traits)
    async with agent.host(harness={"minVersion": floor} if floor else {}) as host:
        with pytest.raises(errors.HandshakeError, match=words):
            await host.run("hi")
    assert agent.params("session/new") == []


async def test_an_agent_with_no_version_and_no_choice_of_models_just_runs(home):
    async with Scripted(home, version=None).host() as host:
        result = await host.run("hi", model="acme/anything")
    assert (result.text, result.runtime_version) == ("ok", None)


async def test_nulls_for_optional_fields_and_usage_of_another_shape_fail_no_turn(home):
    can = dict.fromkeys(["loadSession", "promptCapabilities", "sessionCapabilities"])
    greeting = {"protocolVersion": 1, "agentCapabilities": can, "authMethods": None}
    setup = {"models": {"availableModels": None}, "configOptions": [{"id": "x", "options": None}]}
    steps = [says("ok"), stops(usage={"inputTokens": {"text": 5}})]
    async with Scripted(home, steps, greeting=greeting, setup=setup).host() as host:
        result = await host.run("hi")
    assert (result.text, result.usage.input_tokens) == ("ok", None)


async def test_what_cannot_be_enforced_or_started_is_refused_before_anything_runs(home):
    agent = Scripted(home)
    cases = [
        {"access": "read-only"},
        {"config": {"tools": {"deny": ["exec"]}}},
        {"config": {"tools": {"deny": ["read"]}}, "harness": {"asksFirst": True}},
        {"harness": {"command": ["no-such-agent"]}},
        {"runtime": "mine", "model": "other/m1"},
    ]
    for case in cases:
        async with agent.host(**case) as host:
            with pytest.raises(errors.SelectionError):
                await host.run("hi")
    assert agent.wire == []


async def test_the_model_and_thinking_level_follow_each_turn(home):
    agent = Scripted(home, models=True)
    async with agent.host() as host:
        session = host.session("s")
        await session.run("1", model="acme/m2", thinking="high")
        seen = await watch(session, model="acme/m3", thinking="xhigh")
    assert chosen(agent) == ["m2", "high", "a/m3", "medium"]
    assert [event.message for event in only(seen, "notice")] == [
        "mine serves acme/m3 as a/m3",
        "mine has no thinking level xhigh",
    ]


async def test_an_older_agent_takes_its_model_by_set_model_even_after_a_bare_resume(home):
    agent = Scripted(home, models="legacy", can=RESUMES, forgetsChoices=True)
    for _ in range(2):
        async with agent.host() as host:
            await host.session("s").run("hi", model="acme/m2")
    assert [params["modelId"] for params in agent.params("session/set_model")] == ["m2", "m2"]


async def test_a_model_that_the_agent_lacks_is_never_replaced_by_another(home):
    agent = Scripted(home, models=True, keepsModel=True)
    async with agent.host() as host:
        for model, words in [
            ("m9", "no model m9.*m1, m2"),
            ("m4", "a/m4, b/m4"),
            ("m2", "kept m1"),
        ]:
            with pytest.raises(errors.SelectionError, match=words):
                await host.run("hi", model=f"acme/{model}")
    assert agent.prompts == []


async def test_the_listing_tells_version_models_and_login(home):
    async def listed(agent):
        config = {"plugins": {"deny": ["codex", "claude-cli"]}}
        async with agent.host(config=config) as host:
            return next(info for info in await host.harnesses() if info.id == "mine")

    info = await listed(Scripted(home, models="legacy"))
    assert (info.version, info.auth.state, info.contract.images) == ("1.2.3", "ready", False)
    assert list(info.models) == ["m1", "m2"]
    agent = Scripted(home, loggedOut=True)
    assert (await listed(agent)).auth.state == "missing"
    async with agent.host() as host:
        with pytest.raises(errors.AuthError, match="Log in"):
            await host.run("hi")
