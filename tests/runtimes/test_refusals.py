"""On every real program, a session outlives something that its provider refuses."""

import base64
import json

import pytest

from harness_host import Host, errors, events
from harness_host.testing import ScriptedModel, fail, say, think
from harness_protocol import Media
from puppet import events_of, of_type
from runtimes.support import CONFIGS, case, times_said

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

NAMES = ("embedded", "codex", "claude-cli", "codex-acp", "claude-acp")
RUNTIMES = [case(runtime) for runtime in NAMES]
# Codex and the Claude CLI pass on only an image that they can decode.
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR4nGP4z8DwHwAFAAH/iZk9HQAAAABJRU5ErkJggg=="
)
LLAMA = "image input is not supported - hint: you may need to provide the mmproj"
IMAGE_REFUSALS = {400: "An image is unreadable.", 500: LLAMA}


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("status", IMAGE_REFUSALS)
async def test_the_turn_after_a_refused_image_works(runtime, status, workspace):
    refusal = fail(status, message=IMAGE_REFUSALS[status])
    with ScriptedModel(default=lambda request: refusal if request.images else say("ok")) as model:
        async with Host(CONFIGS[runtime](model), workspace=workspace) as host:
            session = host.session("s")
            await session.run("My colour is teal.")
            first = await events_of(session.stream("Look", images=[Media(PNG, "image/png")]))
            second = await events_of(session.stream("Never mind"))
    assert any(request.images for request in model.requests)
    failure = first[-1].result.error
    # codex-acp does not tell us whose server it is, so a bare 500 may well be an outage.
    expected = ("overloaded", True) if (runtime, status) == ("codex-acp", 500) else ("model", False)
    assert failure is None or (failure.kind, failure.retryable) == expected
    assert (second[-1].result.text, times_said(model.requests[-1], "teal")) == ("ok", 1)
    assert of_type(first + second, events.Notice)


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("code", ["invalid_prompt", "context_length_exceeded"])
async def test_the_turn_after_a_refused_message_works(runtime, code, workspace):
    def provider(request):
        return fail(400, code) if times_said(request, "poison") else say("ok")

    with ScriptedModel(default=provider) as model:
        async with Host(CONFIGS[runtime](model), workspace=workspace) as host:
            session = host.session("s")
            await session.run("My colour is teal.")
            with pytest.raises(errors.ModelError):
                await session.run("poison")
            assert (await session.run("Never mind")).text == "ok"
            assert len((await session.run("And again")).attempts) == 1


@pytest.mark.parametrize("runtime", RUNTIMES)
async def test_a_session_goes_on_under_another_accounts_key(runtime, workspace):
    def provider(request):
        if ScriptedModel.api_key in str(request.headers):
            return [think("Pondering"), say("noted")]
        body = str({**request.body, "include": None, "tools": None})
        if "'encrypted_content': '" in body:
            return fail(400, "invalid_encrypted_content", message="Not yours.")
        if "'signature':" in body:
            return fail(400, message="Invalid `signature` in `thinking` block")
        return say("ok")

    with ScriptedModel(default=provider) as model:
        config = CONFIGS[runtime](model)
        async with Host(config, workspace=workspace) as host:
            await host.session("s").run("My colour is teal.", thinking="low")
        config = json.loads(json.dumps(config).replace(model.api_key, "sk-invented-other-account"))
        async with Host(config, workspace=workspace) as host:
            assert (await host.session("s").run("Which?", thinking="low")).text == "ok"
    assert [times_said(model.requests[-1], text) for text in ("teal", "Which?")] == [1, 1]


async def test_codex_gets_past_an_earlier_image_that_is_refused_with_a_500(workspace):
    def provider(request):
        return fail(500, message=LLAMA) if request.images and is_blind else say("ok")

    with ScriptedModel(default=provider) as model:
        async with Host(CONFIGS["codex"](model), workspace=workspace) as host:
            session, is_blind = host.session("s"), False
            await session.run("My colour is teal.", images=[Media(PNG, "image/png")])
            is_blind = True
            with pytest.raises(errors.OverloadedError):
                await session.run("Which?")
            assert (await session.run("Which?")).text == "ok"
    assert times_said(model.requests[-1], "teal") == 1
