"""OpenAI's Responses API, without server-side state."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from harness_embedded._apis._api import Api, Request, effort
from harness_embedded._apis._reader import Emit, Json, Reader, as_json_text, token_usage
from harness_embedded._conversation import (
    Call,
    Message,
    Opaque,
    Text,
    Thought,
    User,
    documents,
    file_name,
    visible,
)
from harness_embedded._failures import provider_failure
from harness_protocol import Route, ToolResult
from harness_protocol.plan import output_format

_REASONS_BY_DEFAULT = re.compile(r"gpt-[5-9]|o\d|codex")
_OF_A_THOUGHT = ("type", "id", "summary", "content", "encrypted_content")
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
    output: list[Json] | None = None
    usage: _Usage | None = None
    incomplete_details: _Details | None = None
    error: Any = None


class _Part(Struct):
    text: str | None = None
    refusal: str | None = None


class _Item(Struct):
    type: str = ""
    id: str | None = None
    phase: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    content: list[_Part] | None = None
    encrypted_content: str | None = None


class _Event(Struct):
    type: str = ""
    delta: Any = None
    summary_index: int | None = None
    item: Json = {}
    response: _Response = msgspec.field(default_factory=_Response)
    error: Any = None
    code: Any = None
    message: Any = None


class _ResponsesReader(Reader):
    decoder = msgspec.json.Decoder(_Event)
    known = _KNOWN

    def __init__(self, emit: Emit) -> None:
        super().__init__(emit)
        # This count is the key of the open message, since not every server numbers its items.
        self._messages_done = 0
        self._taken: list[_Item] = []

    def _take(self, event: _Event) -> None:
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
                self._take_item(event.item)
            case "completed" | "incomplete":
                self._end(event.response, is_whole=event.type.endswith("completed"))
            case "failed":
                raise provider_failure(event.response.error)

    def _take_item(self, fields: Json) -> None:
        item = self._convert(fields, _Item, is_call=fields.get("type") == "function_call")
        if (item.id or item.call_id) and item in self._taken:
            return
        self._taken.append(item)
        if item.type == "function_call":
            extra = {"namespace": item.namespace} if item.namespace else {}
            self._add(
                Call(item.call_id or "", item.name or "", as_json_text(item.arguments), extra)
            )
        elif item.type == "reasoning" and (item.encrypted_content or item.content):
            given = {name: fields[name] for name in _OF_A_THOUGHT if fields.get(name)}
            self._add(Thought({"summary": [], **given}))
        elif item.type == "message":
            text = self._text(self._messages_done)
            text.phase = item.phase
            text.text = "".join(part.text or part.refusal or "" for part in item.content or ())
            self._messages_done += 1
        elif item.type not in ("", "reasoning"):
            self._add(Opaque(fields))

    def _end(self, response: _Response, *, is_whole: bool) -> None:
        # Some servers send their items only here.
        for fields in () if self._taken else response.output or ():
            self._take_item(fields)
        if usage := response.usage:
            cached = (usage.input_tokens_details or _Details()).cached_tokens
            reasoning = (usage.output_tokens_details or _Details()).reasoning_tokens
            self.usage = token_usage(usage.input_tokens, usage.output_tokens, cached, reasoning)
        reason = response.incomplete_details and response.incomplete_details.reason
        if reason == "content_filter":
            self.stop = "refused"
        else:
            self.stop = "done" if is_whole and not reason else "cut off"
            self.stop_detail = "" if reason == "max_output_tokens" else reason or ""
        self.is_over = True


class Responses(Api):
    sdk = "openai"
    path = "/responses"
    reader = _ResponsesReader
    quirks: ClassVar[Mapping[str, str]] = {
        "no summary": r"reasoning summaries|reasoning\.summary",  # Not for every organisation.
        "no encryption": r"(?i)encrypted content is not supported",
    }

    def _spell(self, messages: Sequence[Message], route: Route, pads: bool) -> Iterator[Json]:
        return (item for each in messages for item in _items(each))

    def _spellings(self, request: Request) -> dict[str, str]:
        return {"maxTokens": "max_output_tokens"}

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
            "input": self._conversation(request),
            "tools": tools or None,
            "store": False,
        }
        if request.thinking:
            summary = {} if "no summary" in request.quirks else {"summary": "auto"}
            body["reasoning"] = {"effort": effort(request.thinking), **summary}
        reasons = request.thinking or _REASONS_BY_DEFAULT.match(request.route.model)
        if reasons and "no encryption" not in request.quirks:
            body["include"] = ["reasoning.encrypted_content"]
        if form := output_format(request.output_schema, request.route):
            body["text"] = {"format": {"type": "json_schema", "name": "answer", **form}}
        return body


def _items(message: Message) -> Iterator[Json]:
    if isinstance(message, User):
        files = (
            {"type": "input_file", "filename": file_name(each), "file_data": each.data_url}
            for each in documents(message.media)
        )
        yield {"type": "message", "role": "user", "content": [*files, *_parts(message)]}
        return
    for part in message.parts:
        if isinstance(part, Call):
            named = {"call_id": part.id, "name": part.name, "arguments": part.arguments_json}
            yield {"type": "function_call", **named, **part.extra}
        elif not isinstance(part, Text):
            yield part.data
        elif part.text:
            content = [{"type": "output_text", "text": part.text, "annotations": []}]
            phase = {"phase": part.phase} if part.phase else {}
            yield {"type": "message", "role": "assistant", "content": content, **phase}
    for call in message.calls:
        parts = _parts(call.result)
        output = parts if len(parts) > 1 else parts[0]["text"]
        yield {"type": "function_call_output", "call_id": call.id, "output": output}


def _parts(content: User | ToolResult) -> list[Json]:
    text, images = visible(content)
    return [
        {"type": "input_text", "text": text},
        *({"type": "input_image", "image_url": i.data_url, "detail": "auto"} for i in images),
    ]
