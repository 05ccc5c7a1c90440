"""The real CLI against what models and servers lack, limit and refuse."""

import pytest

import programs
from claude_cli.support import notices, real_host, watch
from claude_cli.test_turns import PNG
from harness_host import Host, errors
from harness_host.testing import ScriptedModel, call, fail, say
from harness_protocol import Media, Tool, ToolResult
from local_model.server import WITH_TOOLS, LlamaServer

pytestmark = [pytest.mark.anyio, pytest.mark.natives]


@pytest.fixture
def anyio_backend():
    return "asyncio"  # Nothing here depends on the event loop.


async def failed(host, **options):
    with pytest.raises(errors.ModelError) as failure:
        await host.run("go", **options)
    return failure.value.result


@pytest.mark.parametrize(
    ("model", "level", "kind", "effort", "notice"),
    [
        ("claude-opus-4-8", "max", "adaptive", "max", None),
        ("claude-opus-4-8", "off", "disabled", "high", None),
        ("claude-haiku-4-5", "max", "enabled", None, None),
        ("claude-opus-5-5", "off", "adaptive", "medium", "cannot be turned off on claude-opus-5-5"),
        ("fable", "off", "adaptive", "medium", "cannot be turned off on claude-fable"),
        ("claude-opus-5-5[1m]", "off", "adaptive", "medium", "cannot be turned off"),
        ("claude-opus-4-6", "xhigh", "adaptive", "high", "xhigh is not available"),
        ("claude-opus-4-5", "max", "enabled", "high", "max is not available"),
        ("claude-3-5-haiku-20241022", "high", None, None, "cannot think"),
    ],
)
async def test_a_thinking_level_is_sent_or_announced(desk, model, level, kind, effort, notice):
    desk.configure(env={"CLAUDE_CODE_EFFORT_LEVEL": "low", "MAX_THINKING_TOKENS": "0"})
    async with desk.host(desk.config(apiKey="sk-a"), model=f"anthropic/{model}") as host:
        for _ in range(2):
            seen, _ = await watch(host.session("s"), "go", thinking=level)
            assert [notice in text for text in notices(seen)] == ([True] if notice else [])
    body = desk.model.requests[-1].body
    sent = body.get("thinking", {}).get("type"), body.get("output_config", {}).get("effort")
    assert sent == (kind, effort)


async def test_the_users_cap_on_effort_holds(desk):
    desk.configure(maxEffortLevel="medium")
    async with desk.host(model="anthropic/claude-opus-4-8") as host:
        seen, _ = await watch(host, "go", thinking="max")
    assert notices(seen) == [
        "the thinking level max is not available on claude-opus-4-8; using medium"
    ]
    assert desk.model.requests[-1].body["output_config"]["effort"] == "medium"


@pytest.mark.parametrize("seconds", [5, 40, 3600])
@pytest.mark.parametrize(("status", "kind"), [(429, "rate_limit"), (529, "overloaded")])
async def test_a_limit_is_not_waited_out(workspace, status, kind, seconds):
    with ScriptedModel(default=fail(status, retry_after=seconds)) as model:
        async with real_host(model, workspace) as host:
            result = await failed(host)
    assert (result.error.kind, result.replay_safe) == (kind, True)
    assert len(model.requests) == (2 if seconds == 5 else 1)  # A second wait would pass 10 s.


@pytest.mark.parametrize(
    ("status", "message", "kind"),
    [
        (400, "This model's maximum context length is 4096 tokens", "context_overflow"),
        (500, "This model's maximum context length is 4096 tokens", "context_overflow"),
        (500, "Context size has been exceeded", "context_overflow"),
        (400, 'upstream: {"error": {"message": "input is too long"}}', "context_overflow"),
        (500, "image input is not supported", "model"),
        (400, "messages.1.content.0: Invalid `signature` in `thinking` block", "model"),
        (500, "the disk is on fire", "overloaded"),
    ],
)
async def test_a_refusal_has_its_kind_and_the_providers_words(workspace, status, message, kind):
    with ScriptedModel(default=fail(status, message=message)) as model:
        async with real_host(model, workspace) as host:
            result = await failed(host)
    error = result.error
    assert (error.kind, error.retryable, result.replay_safe) == (kind, kind == "overloaded", True)
    assert message.rpartition(': "')[2].rstrip('"}') in error.message
    assert "{" not in error.message


async def test_llama_cpp_refuses_an_overflow_and_an_image(workspace):
    with LlamaServer(*WITH_TOOLS) as server:
        config = server.config("claude-cli", programs.claude(), api="anthropic-messages")
        async with Host(config, workspace=workspace) as host:
            with pytest.raises(errors.ContextOverflowError, match="exceeds") as overflow:
                await host.run("apple pear " * 3000)
            result = await failed(host, images=[Media(PNG, "image/png")])
    assert "{" not in str(overflow.value)
    assert (result.error.kind, result.replay_safe) == ("model", True)
    assert "image input is not supported" in result.error.message


@pytest.mark.parametrize("kind", ["application/pdf", "text/csv", "audio/wav"])
async def test_a_tools_attachment_is_named_to_the_model(workspace, kind):
    async def export(arguments, context):
        return ToolResult(media=(Media(b"a,b\n", kind, "report"),))

    tool = Tool(name="export", description="Export", input_schema={"type": "object"}, run=export)
    with ScriptedModel(call("export", {}), say("ok")) as model:
        async with real_host(model, workspace, tools=[tool]) as host:
            await host.run("go")
    assert "report" in model.requests[-1].tool_results[0]
