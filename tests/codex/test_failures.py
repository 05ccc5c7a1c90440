"""A provider's failure has its true kind and its own words."""

import json

import pytest

from codex.support import PIXEL
from harness_codex._failures import classify, is_hopeless
from harness_codex._wire import Failure
from harness_host import errors, tool
from harness_host.testing import call, fail, say
from harness_protocol import Media, ToolResult

LLAMA = "request (9000 tokens) exceeds the available context size (2048 tokens), try increasing it"
VLLM = "This model's maximum context length is 4096 tokens. However, you requested 9000 tokens"
LM_STUDIO = (
    "The number of tokens to keep from the initial prompt is greater than the context length"
)
OLLAMA = "the input length exceeds the context length"
OPENROUTER = "This endpoint's maximum context length is 8192 tokens"


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        ({"error": {"code": 400, "message": LLAMA}}, "context_overflow", LLAMA),
        ({"object": "error", "message": VLLM, "code": 400}, "context_overflow", VLLM),
        ({"error": LM_STUDIO}, "context_overflow", LM_STUDIO),
        ({"detail": "Unsupported parameter: store"}, "model", "Unsupported parameter: store"),
        ([{"error": {"message": "no such field"}}], "model", "no such field"),
        (
            {"error": {"message": "failed", "metadata": {"raw": json.dumps({"error": OLLAMA})}}},
            "context_overflow",
            OLLAMA,
        ),
    ],
)
@pytest.mark.parametrize("frame", ["%s", "unexpected status 422 Unprocessable: %s, url: http://x"])
def test_any_shape_of_error_body_becomes_a_sentence(body, kind, words, frame):
    error = classify(Failure(frame % json.dumps(body), "other"))
    assert (error.kind, words in error.message) == (kind, True)
    assert not set(error.message) & set('{}["')


@pytest.mark.parametrize(
    "words",
    [
        "stream disconnected before completion: error sending request for url (http://vision/v1)",
        "Previous response was not found. Retrying the full request.",
    ],
)
def test_a_failure_that_only_sounds_like_a_refusal_is_retried(words):
    failure = Failure("Reconnecting... 1/4", {"responseStreamDisconnected": {}}, words)
    assert (is_hopeless(failure), classify(failure).kind) == (False, "overloaded")


@pytest.mark.anyio
@pytest.mark.slow
async def test_a_refusal_is_reported_without_retries(open_host, model):
    refusals = [
        (fail(400, "exceed_context_size_error", message=LLAMA), "context_overflow"),
        (fail(400, "BadRequestError", message=VLLM), "context_overflow"),
        (fail(422, message=OPENROUTER), "context_overflow"),
        (fail(400, "unknown", message=LLAMA, in_stream=True), "context_overflow"),
        (fail(400, "invalid_encrypted_content", message="It was not verified"), "model"),
        (fail(400, "unknown", message="image input is not supported", in_stream=True), "model"),
        (fail(400, message="Expected a {name} here"), "model"),
    ]
    async with open_host(access="workspace-write") as host:
        for step, kind in refusals:
            model.script(default=step)
            before = len(model.requests)
            with pytest.raises(errors.ModelError) as raised:
                await host.run("go")
            error = raised.value
            assert (error.kind, error.result.replay_safe) == (kind, True), step
            assert (step.message in error.message, '"' in error.message) == (True, False)
            # Codex may begin a retry before it comes to our interrupt, but it makes no more.
            assert len(model.requests) - before < 4


@pytest.mark.anyio
@pytest.mark.slow
async def test_a_lasting_500_is_put_down_to_an_image_only_if_there_is_one(open_host, model):
    model.script(default=fail(500, message="image input is not supported"))
    async with open_host(access="workspace-write") as host:
        for images, kind in (([], "overloaded"), ([Media(PIXEL, "image/png")], "model")):
            with pytest.raises(errors.ModelError, match="status 500") as raised:
                await host.run("go", images=images)
            assert (raised.value.kind, raised.value.result.replay_safe) == (kind, True)


@pytest.mark.anyio
@pytest.mark.slow
@pytest.mark.parametrize("variant", [("extra", "asyncio", "gpt-5.5")], ids="-".join)
async def test_a_session_outlives_a_tools_image_that_the_server_answers_with_500(open_host, model):
    @tool
    def photo() -> ToolResult:
        """Take a photo."""
        return ToolResult("Here.", media=(Media(PIXEL, "image/png"),))

    model.script(call("photo"), default=lambda request: fail(500) if request.images else say("Hi."))
    async with open_host(tools=[photo]) as host:
        with pytest.raises(errors.ModelError, match="may not take images"):
            await host.session("s").run("go")
        assert (await host.session("s").run("more")).text == "Hi."
