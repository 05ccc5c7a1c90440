"""Chat Completions, as OpenAI serves it, and as the many servers that follow it do."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from harness_embedded._apis._api import Api, Request, effort
from harness_embedded._apis._reader import Emit, Json, Reader, Stop, as_json_text, token_usage
from harness_embedded._conversation import (
    Call,
    Message,
    Thought,
    User,
    documents,
    file_name,
    replies,
    visible,
)
from harness_embedded._failures import provider_failure
from harness_protocol import Route, ToolSpec
from harness_protocol.errors import OverloadedError
from harness_protocol.plan import output_format, repair_policy

_GAVE_UP = ("error", "abort", "insufficient_system_resource", "network_error")
_STOPS: dict[str, Stop] = {"length": "cut off", "model_length": "cut off"}
_OPENAI_HOSTS = ("api.openai.com", ".openai.azure.com")


class _Function(Struct):
    name: str | None = None
    arguments: str | Json | None = None


class _CallDelta(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    # Gemini's thought signature. Gemini refuses the call's result unless this is sent back.
    extra_content: Any = None


class _Piece(Struct):
    """Mistral's reasoning models send their content as a list of these."""

    text: str | None = None
    thinking: "list[_Piece] | str | None" = None


class _Delta(Struct):
    content: str | list[_Piece] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[Json] | None = None  # OpenRouter's, with the signatures.
    extra_content: Any = None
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
    prompt_cache_hit_tokens: int | None = None  # DeepSeek's.
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Chunk(Struct):
    type: Any = ""
    object: Any = None
    code: Any = None
    message: Any = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class _CompletionsReader(Reader):
    decoder = msgspec.json.Decoder(_Chunk)

    def __init__(self, emit: Emit) -> None:
        super().__init__(emit)
        self._open_calls: dict[int, Call] = {}
        self._reasoning: dict[str, list[str]] = {}
        self._details: list[Json] = []
        self._signature: Any = None

    def finish(self) -> None:
        fields: Json = {name: "".join(pieces) for name, pieces in self._reasoning.items()}
        if self._details:
            fields["reasoning_details"] = self._details
        if self._signature:
            fields["extra_content"] = self._signature
        if fields:
            self.reply.parts.insert(0, Thought(fields))
        super().finish()

    def _done(self) -> None:
        self.stop, self.is_over = self.stop or "done", True

    def _take(self, event: _Chunk) -> None:
        if event.error or event.object == "error":  # vLLM has sent the second form.
            raise provider_failure(event.error or {"code": event.code, "message": event.message})
        if usage := event.usage:
            cached = (usage.prompt_tokens_details or _Details()).cached_tokens
            cached = usage.prompt_cache_hit_tokens if cached is None else cached
            thought = (usage.completion_tokens_details or _Details()).reasoning_tokens
            self.usage = token_usage(usage.prompt_tokens, usage.completion_tokens, cached, thought)
        for choice in (event.choices or ())[:1]:
            if choice.error:
                raise provider_failure(choice.error)
            if choice.finish_reason in _GAVE_UP:
                raise OverloadedError("the provider gave up on its reply; try again")
            if choice.delta:
                self._take_reasoning(choice.delta)
                self._take_content(choice.delta.content or choice.delta.refusal)
                self._take_calls(choice.delta)
            if reason := choice.finish_reason:
                is_filtered = reason.startswith("content_filter")
                self.stop = "refused" if is_filtered else _STOPS.get(reason, "done")

    def _take_reasoning(self, delta: _Delta) -> None:
        if plain := delta.reasoning_content or delta.reasoning:
            self._reason("reasoning_content" if delta.reasoning_content else "reasoning", plain)
        self._signature = delta.extra_content or self._signature
        for detail in delta.reasoning_details or ():
            field = "summary" if "summary" in detail else "text"
            text = detail[field] if isinstance(detail.get(field), str) else ""
            self._think(None if plain else text)
            # A signature holds only for the whole text, which comes in fragments.
            if self._details and _continues(detail, last := self._details[-1]):
                whole = f"{last.get(field) or ''}{text}"
                last |= {name: value for name, value in detail.items() if value}
                last |= {field: whole} if whole else {}
            else:
                self._details.append(detail)

    def _take_content(self, content: str | list[_Piece] | None) -> None:
        if not isinstance(content, list):
            self._say(0, content)
            return
        for piece in content:
            inner = piece.thinking or ""
            whole = inner if isinstance(inner, str) else "".join(p.text or "" for p in inner)
            self._reason("thinking", whole)
            self._say(0, piece.text)

    def _reason(self, field: str, piece: str | None) -> None:
        if piece:
            self._reasoning.setdefault(field, []).append(piece)
            self._think(piece)

    def _take_calls(self, delta: _Delta) -> None:
        for part in delta.tool_calls or ():
            function = part.function or _Function()
            call = self._call_for(part, function)
            call.name = call.name or function.name or ""
            if isinstance(function.arguments, dict):
                call.text = as_json_text(function.arguments)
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
            call = self._open_calls[part.index or 0] = self._add(Call(part.id or "", ""))
        return call


def _continues(detail: Json, last: Json) -> bool:
    return (
        detail.get("type") in ("reasoning.text", "reasoning.summary")
        and all(detail.get(name) == last.get(name) for name in ("type", "index"))
        and not last.get("signature")
    )


class Completions(Api):
    sdk = "openai"
    path = "/chat/completions"
    reader = _CompletionsReader
    quirks: ClassVar[Mapping[str, str]] = {
        "max_completion_tokens": r"max_tokens.*max_completion_tokens",
        "reasoning_content": r"reasoning_content.*(passed back|is missing)|Missing .?reasoning_c",
        "no stream_options": r"stream_options",
    }

    def _needs_padding(self, messages: Sequence[Message], quirks: Collection[str]) -> bool:
        # DeepSeek and Kimi want the field on every reply, even one that another model wrote.
        thoughts = (thought for reply in replies(messages) for thought in reply.thoughts)
        return "reasoning_content" in quirks or any("reasoning_content" in t.data for t in thoughts)

    def _spell(self, messages: Sequence[Message], route: Route, pads: bool) -> Iterator[Json]:
        is_mistral = repair_policy(route).call_ids == "nine-alphanumerics"
        last_role = ""
        for item in (item for each in _alternating(messages) for item in _items(each)):
            role = item["role"]
            if is_mistral and (last_role, role) == ("tool", "user"):  # It refuses that order.
                yield {"role": "assistant", "content": "I have the results."}
            last_role = role
            if pads and role == "assistant":
                item.setdefault("reasoning_content", "")
            yield item

    def _spellings(self, request: Request) -> dict[str, str]:
        route, new = request.route, "max_completion_tokens"
        if new in request.quirks:
            return {"maxTokens": new, "max_tokens": new}
        # OpenAI's reasoning models refuse the old name, and some other servers ignore the new one.
        host = urlsplit(route.base_url or "").hostname or ""
        is_openai = route.provider == "openai" or host.endswith(_OPENAI_HOSTS)
        return {"maxTokens": new if is_openai else "max_tokens"}

    def _body(self, request: Request) -> Json:
        is_openai = request.route.provider == "openai"
        system = {"role": "system", "content": request.instructions}
        body: Json = {
            "messages": self._conversation(request, system),
            "tools": [_tool(tool, is_openai) for tool in request.tools] or None,
            "reasoning_effort": effort(request.thinking),
        }
        if "no stream_options" not in request.quirks:
            body["stream_options"] = {"include_usage": True}
        # Only OpenAI gets the format. Other servers force it on every reply, so the model could
        # never call a tool.
        if is_openai and (form := output_format(request.output_schema, request.route)):
            named = {"name": "answer", **form}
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
        parts += (
            {"type": "file", "file": {"filename": file_name(each), "file_data": each.data_url}}
            for each in documents(message.media)
        )
        yield {
            "role": "user",
            "content": [{"type": "text", "text": text}, *parts] if parts else text,
        }
        return
    item: Json = {"role": "assistant", "content": message.text}
    for thought in message.thoughts:
        item |= thought.data
    if thinking := item.pop("thinking", None):
        pieces = [{"type": "thinking", "thinking": [{"type": "text", "text": thinking}]}]
        item["content"] = pieces + [{"type": "text", "text": message.text}] * bool(message.text)
    if message.calls:
        item["tool_calls"] = [_call(call) for call in message.calls]
    yield item
    for call in message.calls:
        yield {"role": "tool", "tool_call_id": call.id, "content": visible(call.result)[0]}
    # A tool message holds only text, so the tools' images follow in a user message.
    if images := [image for call in message.calls for image in visible(call.result)[1]]:
        yield from _items(User("The images that the tools returned:", tuple(images)))


def _call(call: Call) -> Json:
    function = {"name": call.name, "arguments": call.arguments_json}
    return {"id": call.id, "type": "function", "function": function, **call.extra}
