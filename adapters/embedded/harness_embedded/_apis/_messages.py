"""Anthropic's Messages API."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from harness_embedded._apis._api import Api, Request
from harness_embedded._apis._models import NEW_CLAUDE
from harness_embedded._apis._reader import Emit, Json, Reader, Stop, as_json_text, token_usage
from harness_embedded._conversation import (
    Call,
    Message,
    Opaque,
    Text,
    Thought,
    User,
    documents,
    visible,
)
from harness_embedded._failures import provider_failure
from harness_protocol import Media, Route, Thinking, ToolResult
from harness_protocol.plan import output_format

_MAX_TOKENS = 32_000
_BUDGETS = {
    "minimal": 1024,
    "low": 2048,
    "medium": 8192,
    "high": 16_384,
    "xhigh": 24_576,
    "max": 30_976,
}
_ROOM_TO_ANSWER = 1024
# These refuse a tool call that comes back without its thinking, and none signs what came before it.
_NEEDS_THOUGHTS = re.compile(r"(?i)claude-(3|[a-z]+-4)|deepseek|kimi|mimo|minimax|glm")
_NO_THOUGHT = {"type": "thinking", "thinking": "", "signature": ""}
_KNOWN = ("message_", "content_block_", "ping", "error")
_STOPS: dict[str, Stop] = {
    "max_tokens": "cut off",
    "model_context_window_exceeded": "cut off",
    "pause_turn": "paused",
    "refusal": "refused",
    "schema_enforcement_failed": "off schema",
}


class _Details(Struct):
    thinking_tokens: int | None = None
    category: str | None = None
    explanation: str | None = None


class _Usage(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens_details: _Details | None = None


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
    stop_details: _Details | None = None


class _Start(Struct):
    usage: _Usage | None = None


class _Event(Struct):
    type: str = ""
    index: int = 0
    content_block: Json | None = None
    delta: _Block | None = None
    message: _Start | None = None
    usage: _Usage | None = None
    error: Any = None


class _MessagesReader(Reader):
    decoder = msgspec.json.Decoder(_Event)
    known = _KNOWN

    def __init__(self, emit: Emit) -> None:
        super().__init__(emit)
        self._open: dict[int, Call | Thought | Opaque] = {}
        self._opaque_input = ""
        self._counts: Json = {}

    def _take(self, event: _Event) -> None:
        if event.error:
            raise provider_failure(event.error)
        if event.content_block:
            self._begin(event.index, event.content_block)
        elif event.delta and (reason := event.delta.stop_reason):
            details = event.delta.stop_details or _Details()
            self.stop = _STOPS.get(reason, "done")
            self.stop_detail = details.explanation or details.category or ""
        elif event.delta:
            self._extend(event.index, event.delta)
        if usage := event.usage or (event.message and event.message.usage):
            self._count(usage)
        if event.type == "content_block_stop":
            self._end(event.index)
        if event.type == "message_stop":
            self.stop, self.is_over = self.stop or "done", True

    def _begin(self, index: int, fields: Json) -> None:
        kind = fields.get("type")
        if kind == "redacted_thinking":
            self._add(Thought(fields))
        elif kind not in (None, "text", "thinking", "tool_use"):
            self._open[index] = self._add(Opaque(fields))
        else:
            block = self._convert(fields, _Block, is_call=kind == "tool_use")
            self._open.pop(index, None)
            if kind == "tool_use":
                extra: Json = {
                    name: fields[name] for name in ("caller", "toolset_name") if name in fields
                }
                call = Call(block.id, block.name, as_json_text(block.input), extra)
                self._open[index] = self._add(call)
            elif kind == "thinking":
                self.has_reasoned = True
                self._open[index] = self._add(Thought(dict(_NO_THOUGHT)))
            self._extend(index, block)

    def _extend(self, index: int, block: _Block) -> None:
        match self._open.get(index):
            case None:
                self._say(index, block.text)
            case Call() as call:
                call.text += block.partial_json
            case Thought(data):
                data["thinking"] += block.thinking
                data["signature"] += block.signature or ""
                self._think(block.thinking)
            case Opaque():
                self._opaque_input += block.partial_json

    def _end(self, index: int) -> None:
        if isinstance(part := self._open.get(index), Opaque):
            with suppress(ValueError):  # It has no input, or was cut off.
                part.data["input"] = json.loads(self._opaque_input)
            self._opaque_input = ""

    def _count(self, usage: _Usage) -> None:
        self._counts |= {k: v for k, v in msgspec.structs.asdict(usage).items() if v is not None}
        known = _Usage(**self._counts)
        cached, input = known.cache_read_input_tokens, known.input_tokens
        if input is not None:  # This API counts only what was neither read from nor put in a cache.
            input += (cached or 0) + (known.cache_creation_input_tokens or 0)
        thought = (known.output_tokens_details or _Details()).thinking_tokens
        self.usage = token_usage(input, known.output_tokens, cached, thought)


class Messages(Api):
    sdk = "anthropic"
    path = "/v1/messages"
    reader = _MessagesReader
    key_header = "X-Api-Key"
    quirks: ClassVar[Mapping[str, str]] = {
        "adaptive": r"thinking\.type\.enabled\W+is not supported",
        "between_tools": r"between_tools",
        "thinking in every reply": r"content\[]\.thinking.*passed back",  # DeepSeek
    }

    def root(self, base_url: str) -> str:
        return super().root(base_url).removesuffix("/v1")

    def levels(self, route: Route) -> list[Thinking]:
        if (limit := _limit_on_budget(route)) is None:
            return super().levels(route)
        most = max(limit - _ROOM_TO_ANSWER, min(limit - 1, _BUDGETS["minimal"]))
        return [level for level in super().levels(route) if _BUDGETS.get(level, 0) <= most]

    def levels_limited_by(self, route: Route) -> str:
        return f" within maxTokens {limit}" if (limit := _limit_on_budget(route)) else ""

    def binds_thoughts(self, model: str) -> bool:
        # An unknown name may be a gateway's alias for the newest Claude.
        return super().binds_thoughts(model) or not _NEEDS_THOUGHTS.search(model)

    def _needs_padding(self, messages: Sequence[Message], quirks: Collection[str]) -> bool:
        return "thinking in every reply" in quirks

    def _spell(self, messages: Sequence[Message], route: Route, pads: bool) -> Iterator[Json]:
        return (item for each in messages for item in _items(each, needs_thought=pads))

    def _spellings(self, request: Request) -> dict[str, str]:
        return {"maxTokens": "max_tokens"}

    def _body(self, request: Request) -> Json:
        tools = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.input_schema}
            for tool in request.tools
        ]
        body: Json = {
            "system": request.instructions,
            "messages": self._conversation(request),
            "tools": tools or None,
            "max_tokens": _MAX_TOKENS,
            **_thinking(request),
        }
        if request.route.provider == "anthropic":
            body["cache_control"] = {"type": "ephemeral"}
        if form := output_format(request.output_schema, request.route):
            wanted = {"type": "json_schema", "schema": form["schema"]}
            body.setdefault("output_config", {})["format"] = wanted
        return body


def _limit_on_budget(route: Route) -> int | None:
    """The user's limit on the output, which a thinking budget must stay below."""
    limit = route.params.get("maxTokens", route.params.get("max_tokens"))
    return limit if isinstance(limit, int) and not NEW_CLAUDE.search(route.model) else None


def _thinking(request: Request) -> Json:
    if (level := request.thinking) is None:
        return {}
    if level == "off":
        return {
            "thinking": {
                "type": "between_tools" if "between_tools" in request.quirks else "disabled"
            }
        }
    if not ("adaptive" in request.quirks or NEW_CLAUDE.search(request.route.model)):
        return {"thinking": {"type": "enabled", "budget_tokens": _BUDGETS[level]}}
    return {
        "thinking": {"type": "adaptive", "display": "summarized"},
        "output_config": {"effort": level},
    }


def _items(message: Message, *, needs_thought: bool) -> Iterator[Json]:
    if isinstance(message, User):
        files = ({"type": "document", "source": _source(d)} for d in documents(message.media))
        yield {"role": "user", "content": [*files, *_blocks(message)]}
        return
    blocks: list[Json] = []
    for part in message.parts:
        if isinstance(part, Call):
            use = {"type": "tool_use", "id": part.id, "name": part.name, "input": part.arguments}
            blocks.append(use | part.extra)
        elif not isinstance(part, Text):
            blocks.append(part.data)
        elif part.text.strip():
            blocks.append({"type": "text", "text": part.text})
    if blocks and needs_thought and not message.thoughts:
        blocks.insert(0, _NO_THOUGHT)
    if blocks:
        yield {"role": "assistant", "content": blocks}
    if message.calls:
        yield {"role": "user", "content": [_result(call) for call in message.calls]}


def _result(call: Call) -> Json:
    head = {"type": "tool_result", "tool_use_id": call.id, "is_error": call.result.is_error}
    return {**head, "content": _blocks(call.result)}


def _blocks(content: User | ToolResult) -> list[Json]:
    text, images = visible(content)
    shown = ({"type": "image", "source": _source(image)} for image in images)
    return [{"type": "text", "text": text}, *shown]


def _source(media: Media) -> Json:
    return {"type": "base64", "media_type": media.mime_type, "data": media.base64}
