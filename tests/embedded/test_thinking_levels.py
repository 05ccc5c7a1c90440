"""A level that the model lacks becomes the nearest one, and the user is told."""

import pytest

from embedded.support import ANSWERS, canned, chunk, notices, refusal, run_once
from harness_host.errors import ModelError

pytestmark = pytest.mark.anyio

CHAT, RESPONSES, MESSAGES = "openai-completions", "openai-responses", "anthropic-messages"


def level_in(body):
    thinking = body.get("thinking", {})
    settings = body.get("reasoning") or body.get("output_config") or {}
    effort = body.get("reasoning_effort") or settings.get("effort")
    return effort or thinking.get("budget_tokens") or thinking.get("type")


@pytest.mark.parametrize(
    ("api", "model", "asked", "sent", "told"),
    [
        (MESSAGES, "claude-opus-4-8", "max", "max", None),
        (MESSAGES, "claude-opus-4-8", "off", "disabled", None),
        (MESSAGES, "claude-opus-4-8", "minimal", "low", "low"),
        (MESSAGES, "us.anthropic.claude-sonnet-4-6", "xhigh", "high", "high"),
        (MESSAGES, "claude-fable-5-1", "off", "low", "low"),
        (MESSAGES, "claude-haiku-4-5", "max", 30976, None),
        (RESPONSES, "gpt-6-astra", "max", "max", None),
        (RESPONSES, "gpt-5.5", "max", "xhigh", "xhigh"),
        (RESPONSES, "gpt-5.1", "xhigh", "high", "high"),
        (RESPONSES, "gpt-5-mini-2025-08-07", "off", "minimal", "minimal"),
        (CHAT, "o3", "xhigh", "high", "high"),
        (CHAT, "gpt-4o", "high", None, "its default"),
        (CHAT, "gpt-4.1", "off", None, None),
        (CHAT, "neo3", "max", "max", None),
    ],
)
async def test_a_known_model_gets_a_level_that_it_has(api, model, asked, sent, told):
    with canned(ANSWERS[api], api=api, model=model) as (config, bodies):
        seen, _ = await run_once(config, thinking=asked)
    notice = f"local/{model} cannot take the thinking level {asked}, so it runs with {told}"
    assert (level_in(bodies[0]), notices(seen)) == (sent, [notice] * bool(told))


@pytest.mark.parametrize(
    ("api", "asked", "words", "sent", "is_told"),
    [
        (CHAT, "max", "'max' is not supported. Supported values: 'low', 'high'.", "high", True),
        (CHAT, "low", "reasoning_effort must be one of none, high", "high", True),
        (RESPONSES, "xhigh", "Invalid reasoning.effort", "high", True),
        (RESPONSES, "off", "Unsupported value: 'none'", "low", True),
        (CHAT, "max", '"m1" does not support thinking', None, True),
        (CHAT, "max", "Unrecognized request argument supplied: reasoning_effort", None, True),
        (MESSAGES, "off", '"thinking.type.disabled" is not supported', 2048, True),
        (MESSAGES, "off", 'To turn thinking off, send "between_tools"', "between_tools", False),
        (MESSAGES, "high", '"thinking.type.enabled" is not supported', "high", False),
    ],
)
async def test_an_unknown_models_refusal_is_heeded(api, asked, words, sent, is_told):
    with canned(refusal(words), ANSWERS[api], api=api) as (config, bodies):
        seen, _ = await run_once(config, thinking=asked)
    assert (level_in(bodies[1]), len(notices(seen))) == (sent, is_told)


async def test_a_refusal_that_no_level_mends_fails_the_turn():
    with canned(*[refusal("bad effort")] * 4) as (config, bodies), pytest.raises(ModelError):
        await run_once(config, thinking="max")
    assert [level_in(body) for body in bodies] == ["max", "xhigh", "high", None]


async def test_a_model_that_thinks_although_it_is_off_is_reported():
    with canned([chunk("stop", reasoning_content="hm", content="ok")]) as (config, _):
        seen, _ = await run_once(config, thinking="off")
    assert notices(seen) == ["local/m1 thinks although the thinking level is off"]


@pytest.mark.parametrize(
    ("params", "sent", "limit"),
    [
        ({"maxTokens": 16384}, 8192, 16384),
        ({"max_tokens": 1025}, 1024, 1025),
        ({"maxTokens": 1024}, "disabled", 1024),
    ],
)
async def test_a_thinking_budget_stays_below_the_token_limit(params, sent, limit):
    with canned(ANSWERS[MESSAGES], api=MESSAGES, params=params) as (config, bodies):
        seen, _ = await run_once(config, thinking="high")
    assert (level_in(bodies[0]), bodies[0]["max_tokens"]) == (sent, limit)
    assert [f"maxTokens {limit}" in each for each in notices(seen)] == [True]


@pytest.mark.parametrize(
    ("words", "kept"),
    [
        ("Your organization must be verified to generate reasoning summaries.", "include"),
        ("Encrypted content is not supported with this model.", "summary"),
    ],
)
async def test_a_refused_extra_of_reasoning_does_not_cost_the_level(words, kept):
    with canned(refusal(words), ANSWERS[RESPONSES], api=RESPONSES) as (config, bodies):
        seen, _ = await run_once(config, thinking="high")
    extras = {*bodies[1], *bodies[1]["reasoning"]} & {"include", "summary"}
    assert (level_in(bodies[1]), extras, notices(seen)) == ("high", {kept}, [])
