"""Chat Completions, as OpenAI, Ollama, llama.cpp, vLLM and Gemini serve it."""

from collections.abc import Iterator, Sequence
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
from harness_embedded._conversation import Assistant, Call, Message, User, visible
from harness_embedded._failures import provider_failure
from harness_protocol import ToolSpec
from harness_protocol.errors import OverloadedError
from harness_protocol.plan import is_strict


class _Function(Struct):
    name: str | None = None
    arguments: str | Json | None = None


class _CallDelta(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    # Gemini's thought signature. Gemini refuses the call's result unless this is sent back.
    extra_content: Any = None


class _Delta(Struct):
    content: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_CallDelta] | None = None


class _Choice(Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None
    error: Any = None


class _Details(Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_CHUNK = msgspec.json.Decoder(_Chunk)


class _CompletionsReader(Reader):
    def __init__(self, emit: Emit) -> None:
        super().__init__(emit)
        self._open_calls: dict[int, Call] = {}
        self._reasoning: dict[str, list[str]] = {}

    def feed(self, data: str) -> None:
        if data == "[DONE]":
            self.stop, self.is_over = self.stop or "done", True
            return
        chunk = decode(_CHUNK, data)
        if chunk.error:
            raise provider_failure(chunk.error)
        if usage := chunk.usage:
            cached = (usage.prompt_tokens_details or _Details()).cached_tokens
            thought = (usage.completion_tokens_details or _Details()).reasoning_tokens
            self.usage = token_usage(usage.prompt_tokens, usage.completion_tokens, cached, thought)
        for choice in (chunk.choices or ())[:1]:
            if choice.error:
                raise provider_failure(choice.error)
            if choice.finish_reason in ("error", "abort"):
                raise OverloadedError("the provider gave up on its reply; try again")
            if choice.delta:
                self._take(choice.delta)
            if reason := choice.finish_reason:
                filtered = reason.startswith("content_filter")
                self.stop = "refused" if filtered else "length" if reason == "length" else "done"

    def reply(self) -> Assistant:
        self.thoughts = [{name: "".join(pieces)} for name, pieces in self._reasoning.items()]
        return super().reply()

    def _take(self, delta: _Delta) -> None:
        if thought := delta.reasoning_content or delta.reasoning:
            name = "reasoning_content" if delta.reasoning_content else "reasoning"
            self._reasoning.setdefault(name, []).append(thought)
            self._think(thought)
        self._say(0, delta.content or delta.refusal)
        for part in delta.tool_calls or ():
            function = part.function or _Function()
            call = self._call_for(part, function)
            call.name = call.name or function.name or ""
            if isinstance(function.arguments, dict):
                call.text = msgspec.json.encode(function.arguments).decode()
            else:
                call.text += function.arguments or ""
            if part.extra_content:
                call.extra = {"extra_content": part.extra_content}

    def _call_for(self, part: _CallDelta, function: _Function) -> Call:
        # Gemini and older Ollama send whole calls, all with one index or none, and maybe no id.
        call = self._open_calls.get(part.index or 0)
        if call is None or (
            part.id != call.id if part.id else function.name and call.text.endswith("}")
        ):
            call = self._open_calls[part.index or 0] = Call(part.id or "", "")
            self.calls.append(call)
        return call


class Completions(Api):
    sdk = "openai"
    path = "/chat/completions"
    reader = _CompletionsReader

    def _body(self, request: Request) -> Json:
        is_openai = request.route.provider == "openai"
        body: Json = {
            "messages": [
                {"role": "system", "content": request.instructions},
                *(item for message in _alternating(request.messages) for item in _items(message)),
            ],
            "tools": [_tool(tool, is_openai) for tool in request.tools] or None,
            "stream_options": {"include_usage": True},
            "reasoning_effort": effort(request.thinking),
        }
        # Only OpenAI gets the format. Other servers force it on every reply, so the model could
        # never call a tool.
        if is_openai and (schema := request.output_schema) and schema.get("type") == "object":
            named = {"name": "answer", "schema": schema, "strict": is_strict(schema)}
            body["response_format"] = {"type": "json_schema", "json_schema": named}
        return body


def _tool(tool: ToolSpec, is_openai: bool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    strict = {"strict": True} if is_openai and tool.strict else {}
    return {"type": "function", "function": function | strict}


def _alternating(messages: Sequence[Message]) -> list[Message]:
    """Join adjacent user messages, which many chat templates refuse."""
    joined: list[Message] = []
    for message in messages:
        if isinstance(message, User) and joined and isinstance(last := joined[-1], User):
            joined[-1] = User(f"{last.text}\n\n{message.text}", last.media + message.media)
        else:
            joined.append(message)
    return joined


def _items(message: Message) -> Iterator[Json]:
    if isinstance(message, User):
        text, images = visible(message)
        parts = [{"type": "image_url", "image_url": {"url": image.data_url}} for image in images]
        yield {
            "role": "user",
            "content": [{"type": "text", "text": text}, *parts] if parts else text,
        }
        return
    item: Json = {"role": "assistant", "content": message.text}
    for thought in message.thoughts:
        item |= thought
    if message.calls:
        item["tool_calls"] = [_call(call) for call in message.calls]
    yield item
    for call, result in message.answered:
        yield {"role": "tool", "tool_call_id": call.id, "content": visible(result)[0]}
    # A tool message holds only text, so the tools' images follow in a user message.
    if images := [image for result in message.results for image in visible(result)[1]]:
        yield from _items(User("The images that the tools returned:", tuple(images)))


def _call(call: Call) -> Json:
    function = {"name": call.name, "arguments": call.arguments_json}
    return {"id": call.id, "type": "function", "function": function, **call.extra}
