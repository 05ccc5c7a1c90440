"""Anthropic's Messages API."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from harness_embedded._apis._api import Api, Emit, Json, Reader, Request, decode, token_usage
from harness_embedded._conversation import Call, Message, User, visible
from harness_embedded._failures import provider_failure
from harness_protocol import Thinking, ToolResult
from harness_protocol.plan import is_strict

_MAX_TOKENS = 32_000
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16_384, "xhigh": 24_576}
# From 4.6 on, Claude takes an effort. Older models, and other makers', take a budget.
_TAKES_EFFORT = re.compile(r"claude-[a-z]+-(4[-.][6-9]|[5-9])\b")
# Anthropic's structured output refuses a schema with bounds, or with a definition that could be
# recursive.
_NOT_IN_A_FORMAT = re.compile(rb'imum"|Items"|"multipleOf"|"\$defs".*"\$ref"')
_KNOWN = ("message_", "content_block_", "ping", "error")
_CUT_OFF = ("max_tokens", "model_context_window_exceeded")


class _Usage(Struct, omit_defaults=True):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class _Block(Struct):
    """A content block, or a delta to one, or to the message."""

    type: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    text: str = ""
    thinking: str = ""
    signature: str | None = None
    data: str = ""
    partial_json: str = ""
    stop_reason: str | None = None


class _Start(Struct):
    usage: _Usage | None = None


class _Event(Struct):
    type: str = ""
    index: int = 0
    content_block: _Block | None = None
    delta: _Block | None = None
    message: _Start | None = None
    usage: _Usage | None = None
    error: Any = None


_EVENT = msgspec.json.Decoder(_Event)


class _MessagesReader(Reader):
    def __init__(self, emit: Emit) -> None:
        super().__init__(emit)
        self._open_calls: dict[int, Call] = {}
        self._open_thoughts: dict[int, Json] = {}
        self._counts: dict[str, int] = {}

    def feed(self, data: str) -> None:
        if self._passed_on(data, _KNOWN):
            return
        event = decode(_EVENT, data)
        if event.error:
            raise provider_failure(event.error)
        if event.content_block:
            self._begin(event.index, event.content_block)
        if block := event.content_block or event.delta:
            self._extend(event.index, block)
        if usage := event.usage or (event.message and event.message.usage):
            self._count(usage)
        if event.type == "message_stop":
            self.stop, self.is_over = self.stop or "done", True

    def _begin(self, index: int, block: _Block) -> None:
        if block.type == "tool_use":
            whole = msgspec.json.encode(block.input).decode() if block.input else ""
            self._open_calls[index] = Call(block.id, block.name, whole)
            self.calls.append(self._open_calls[index])
        elif block.type == "thinking":
            self._open_thoughts[index] = {"type": block.type, "thinking": "", "signature": ""}
            self.thoughts.append(self._open_thoughts[index])
        elif block.type == "redacted_thinking":
            self.thoughts.append({"type": block.type, "data": block.data})

    def _extend(self, index: int, block: _Block) -> None:
        if reason := block.stop_reason:
            cut_off = reason in _CUT_OFF
            self.stop = "refused" if reason == "refusal" else "length" if cut_off else "done"
        elif call := self._open_calls.get(index):
            call.text += block.partial_json
        elif thought := self._open_thoughts.get(index):
            thought["thinking"] += block.thinking
            thought["signature"] += block.signature or ""
            self._think(block.thinking)
        else:
            self._say(index, block.text)

    def _count(self, usage: _Usage) -> None:
        self._counts |= msgspec.to_builtins(usage)
        known = _Usage(**self._counts)
        cached, input = known.cache_read_input_tokens, known.input_tokens
        if input is not None:  # This API counts only what was neither read from nor put in a cache.
            input += (cached or 0) + (known.cache_creation_input_tokens or 0)
        self.usage = token_usage(input, known.output_tokens, cached, None)


class Messages(Api):
    sdk = "anthropic"
    path = "/v1/messages"
    reader = _MessagesReader
    key_header = "X-Api-Key"

    def root(self, base_url: str) -> str:
        return super().root(base_url).removesuffix("/v1")

    def _body(self, request: Request) -> Json:
        tools = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.input_schema}
            for tool in request.tools
        ]
        body: Json = {
            "system": request.instructions,
            "messages": [item for message in request.messages for item in _items(message)],
            "tools": tools or None,
            "max_tokens": _MAX_TOKENS,
            **_thinking(request.thinking, request.route.model),
        }
        if request.route.provider == "anthropic":
            body["cache_control"] = {"type": "ephemeral"}
        if (schema := request.output_schema) and _fits_a_format(schema):
            body.setdefault("output_config", {})["format"] = {
                "type": "json_schema",
                "schema": schema,
            }
        return body


def _thinking(level: Thinking | None, model: str) -> Json:
    if level is None:
        return {}
    if level == "off":
        return {"thinking": {"type": "disabled"}}
    if not _TAKES_EFFORT.search(model):
        return {"thinking": {"type": "enabled", "budget_tokens": _BUDGETS[level]}}
    return {
        "thinking": {"type": "adaptive", "display": "summarized"},
        "output_config": {"effort": "low" if level == "minimal" else level},
    }


def _fits_a_format(schema: Json) -> bool:
    return is_strict(schema) and not _NOT_IN_A_FORMAT.search(msgspec.json.encode(schema))


def _items(message: Message) -> Iterator[Json]:
    if isinstance(message, User):
        yield {"role": "user", "content": _blocks(message)}
        return
    text = [{"type": "text", "text": message.text}] if message.text.strip() else []
    uses = [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
        for call in message.calls
    ]
    yield {"role": "assistant", "content": [*message.thoughts, *text, *uses]}
    if message.calls:
        yield {"role": "user", "content": [_result(*pair) for pair in message.answered]}


def _result(call: Call, result: ToolResult) -> Json:
    head = {"type": "tool_result", "tool_use_id": call.id, "is_error": result.is_error}
    return {**head, "content": _blocks(result)}


def _blocks(content: User | ToolResult) -> list[Json]:
    text, images = visible(content)
    sources = ({"type": "base64", "media_type": i.mime_type, "data": i.base64} for i in images)
    return [{"type": "text", "text": text}, *({"type": "image", "source": s} for s in sources)]
