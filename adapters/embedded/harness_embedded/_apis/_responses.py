"""OpenAI's Responses API, without server-side state."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from harness_embedded._apis._api import (
    Api,
    Emit,
    Json,
    Reader,
    Request,
    decode,
    effort,
    token_usage,
)
from harness_embedded._conversation import Call, Message, User, visible
from harness_embedded._failures import provider_failure
from harness_protocol import ToolResult
from harness_protocol.plan import is_strict

_REASONS_BY_DEFAULT = re.compile(r"gpt-[5-9]|o\d|codex")
_KNOWN = (
    *("error", "keepalive", "response.created", "response.queued", "response.in_progress"),
    *("response.output_", "response.content_part", "response.refusal", "response.reasoning"),
    *("response.function_call", "response.completed", "response.incomplete", "response.failed"),
)


class _Details(Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    reason: str | None = None


class _Usage(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Response(Struct):
    usage: _Usage | None = None
    incomplete_details: _Details | None = None
    error: Any = None


class _Part(Struct, omit_defaults=True):
    type: str
    text: str | None = None
    refusal: str | None = None


class _Item(Struct):
    type: str = ""
    id: str | None = None
    phase: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    encrypted_content: str | None = None


class _Event(Struct):
    type: str = ""
    delta: Any = None
    summary_index: int | None = None
    item: _Item = msgspec.field(default_factory=_Item)
    response: _Response = msgspec.field(default_factory=_Response)
    error: Any = None
    code: Any = None
    message: Any = None


_EVENT = msgspec.json.Decoder(_Event)


class _ResponsesReader(Reader):
    def __init__(self, emit: Emit) -> None:
        super().__init__(emit)
        # This count is the key of the open message, since not every server numbers its items.
        self._messages_done = 0
        self._taken: list[_Item] = []

    def feed(self, data: str) -> None:
        if data == "[DONE]" or self._passed_on(data, _KNOWN):
            return
        event = decode(_EVENT, data)
        if event.error or event.type == "error":
            raise provider_failure(event.error or {"code": event.code, "message": event.message})
        match event.type.removeprefix("response."):
            case "output_text.delta" | "refusal.delta" if isinstance(event.delta, str):
                self._say(self._messages_done, event.delta)
            case "reasoning_summary_text.delta" | "reasoning_text.delta" if isinstance(
                event.delta, str
            ):
                self._think(event.delta)
            case "reasoning_summary_part.added" if event.summary_index:
                self._think("\n\n")
            case "output_item.done":
                self._take(event.item)
            case "completed" | "incomplete":
                self._finish(event.response)
            case "failed":
                raise provider_failure(event.response.error)

    def _take(self, item: _Item) -> None:
        if (item.id or item.call_id) and item in self._taken:
            return
        self._taken.append(item)
        if item.type == "function_call":
            self.calls.append(Call(item.call_id or "", item.name or "", str(item.arguments or "")))
        elif item.type == "reasoning" and (item.encrypted_content or item.content):
            thought = {"type": item.type, "id": item.id, "summary": item.summary or []}
            secret = {"encrypted_content": item.encrypted_content, "content": item.content}
            thought |= {name: value for name, value in secret.items() if value}
            self.thoughts.append(msgspec.to_builtins(thought))
        elif item.type == "message":
            text = self._text(self._messages_done)
            text.is_commentary = item.phase == "commentary"
            if whole := "".join(part.text or part.refusal or "" for part in item.content or ()):
                text.pieces = [whole]
            self._messages_done += 1

    def _finish(self, response: _Response) -> None:
        if usage := response.usage:
            cached = (usage.input_tokens_details or _Details()).cached_tokens
            reasoning = (usage.output_tokens_details or _Details()).reasoning_tokens
            self.usage = token_usage(usage.input_tokens, usage.output_tokens, cached, reasoning)
        reason = response.incomplete_details and response.incomplete_details.reason
        self.stop = "refused" if reason == "content_filter" else "length" if reason else "done"
        self.is_over = True


class Responses(Api):
    sdk = "openai"
    path = "/responses"
    reader = _ResponsesReader
    max_tokens = "max_output_tokens"

    def _body(self, request: Request) -> Json:
        tools = [
            {
                "type": "function",
                "name": tool.name,
                "description": tool.description,
                "parameters": tool.input_schema,
                "strict": tool.strict,
            }
            for tool in request.tools
        ]
        body: Json = {
            "instructions": request.instructions,
            "input": [item for message in request.messages for item in _items(message)],
            "tools": tools or None,
            "store": False,
        }
        if request.thinking:
            body["reasoning"] = {"effort": effort(request.thinking), "summary": "auto"}
        if request.thinking or _REASONS_BY_DEFAULT.match(request.route.model):
            body["include"] = ["reasoning.encrypted_content"]
        if (schema := request.output_schema) and schema.get("type") == "object":
            named = {"name": "answer", "schema": schema, "strict": is_strict(schema)}
            body["text"] = {"format": {"type": "json_schema", **named}}
        return body


def _items(message: Message) -> Iterator[Json]:
    if isinstance(message, User):
        yield {"type": "message", "role": "user", "content": _parts(message)}
        return
    yield from message.thoughts
    if message.text:
        content = [{"type": "output_text", "text": message.text, "annotations": []}]
        yield {"type": "message", "role": "assistant", "content": content}
    for call in message.calls:
        named = {"call_id": call.id, "name": call.name, "arguments": call.arguments_json}
        yield {"type": "function_call", **named}
    for call, result in message.answered:
        parts = _parts(result)
        output = parts if len(parts) > 1 else parts[0]["text"]
        yield {"type": "function_call_output", "call_id": call.id, "output": output}


def _parts(content: User | ToolResult) -> list[Json]:
    text, images = visible(content)
    return [
        {"type": "input_text", "text": text},
        *({"type": "input_image", "image_url": i.data_url, "detail": "auto"} for i in images),
    ]
