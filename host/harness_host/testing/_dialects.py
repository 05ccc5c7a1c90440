"""How each model API spells a reply: as stream events, and as one body. No I/O."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from harness_host.testing._request import Json
from harness_host.testing._tools import ToolCall
from harness_protocol.script import Fail, Usage

Events = Iterator[Json | str]

# For each status: OpenAI's code, Anthropic's type and Google's status.
_ERRORS = {
    400: ("invalid_request_error", "invalid_request_error", "INVALID_ARGUMENT"),
    401: ("invalid_api_key", "authentication_error", "UNAUTHENTICATED"),
    403: ("permission_denied", "permission_error", "PERMISSION_DENIED"),
    404: ("model_not_found", "not_found_error", "NOT_FOUND"),
    429: ("rate_limit_exceeded", "rate_limit_error", "RESOURCE_EXHAUSTED"),
    500: ("server_error", "api_error", "INTERNAL"),
    503: ("service_unavailable", "overloaded_error", "UNAVAILABLE"),
    529: ("server_is_overloaded", "overloaded_error", "UNAVAILABLE"),
}


def _codes(failure: Fail) -> tuple[str, str, str]:
    return _ERRORS.get(failure.status) or _ERRORS[500 if failure.status >= 500 else 400]


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


class Dialect(ABC):
    """Builds one reply in the wire format of one model API, as stream events or as one body.

    Each piece of text or reasoning is a call of `begin`, any number of `delta`, and `end`.
    """

    def __init__(self, model: str, usage: Usage) -> None:
        self.model, self.usage = model, usage
        self.id = uuid.uuid4().hex
        self.parts: list[Json] = []
        self.calls: list[Json] = []

    def start(self) -> Events:
        yield from ()

    def begin(self, thinking: bool, phase: str | None) -> Events:
        yield from ()

    @abstractmethod
    def delta(self, thinking: bool, piece: str) -> Events: ...

    @abstractmethod
    def end(self, thinking: bool, text: str) -> Events: ...

    @abstractmethod
    def call(self, call: ToolCall) -> Events: ...

    @abstractmethod
    def finish(self) -> Events: ...

    @abstractmethod
    def whole(self) -> Json:
        """The body for a client that does not stream, once the events have been drained."""

    def error(self, failure: Fail) -> Json:
        code = failure.code or _codes(failure)[0]
        return {"error": {"type": code, "code": code, "message": failure.message, "param": None}}

    def stream_error(self, failure: Fail) -> Json:
        return self.error(failure)


class Responses(Dialect):
    """A reply of OpenAI's Responses API."""

    _sequence = 0

    def _event(self, kind: str, **fields: Any) -> Json:
        self._sequence += 1
        return {"type": f"response.{kind}", "sequence_number": self._sequence, **fields}

    def _item_event(self, kind: str, **fields: Any) -> Json:
        place = {"item_id": self.parts[-1]["id"], "output_index": len(self.parts) - 1}
        return self._event(kind, **place, **fields)

    def _add(self, item: Json) -> Json:
        self.parts.append(item)
        return self._event("output_item.added", output_index=len(self.parts) - 1, item=item)

    def _done(self, **fields: Any) -> Json:
        item = self.parts[-1] = {**self.parts[-1], **fields, "status": "completed"}
        return self._event("output_item.done", output_index=len(self.parts) - 1, item=item)

    def _response(self, status: str, **fields: Any) -> Json:
        head = {"id": f"resp_{self.id}", "object": "response", "created_at": int(time.time())}
        return {**head, "model": self.model, "status": status, "output": self.parts[:], **fields}

    def start(self) -> Events:
        yield self._event("created", response=self._response("in_progress"))

    def begin(self, thinking: bool, phase: str | None) -> Events:
        if thinking:
            yield self._add({"type": "reasoning", "id": _new_id("rs"), "summary": []})
            part: Json = {"type": "summary_text", "text": ""}
            yield self._item_event("reasoning_summary_part.added", summary_index=0, part=part)
            return
        message = {"type": "message", "id": _new_id("msg"), "role": "assistant", "content": []}
        yield self._add({**message, "status": "in_progress", "phase": phase})
        part = {"type": "output_text", "text": "", "annotations": []}
        yield self._item_event("content_part.added", content_index=0, part=part)

    def delta(self, thinking: bool, piece: str) -> Events:
        if thinking:
            yield self._item_event("reasoning_summary_text.delta", summary_index=0, delta=piece)
        else:
            yield self._item_event("output_text.delta", content_index=0, delta=piece, logprobs=[])

    def end(self, thinking: bool, text: str) -> Events:
        if thinking:
            yield self._item_event("reasoning_summary_text.done", summary_index=0, text=text)
            summary = [{"type": "summary_text", "text": text}]
            yield self._done(summary=summary, encrypted_content="c2NyaXB0ZWQ=")
        else:
            yield self._item_event("output_text.done", content_index=0, text=text, logprobs=[])
            yield self._done(content=[{"type": "output_text", "text": text, "annotations": []}])

    def call(self, call: ToolCall) -> Events:
        item = {"id": _new_id("fc"), "call_id": _new_id("call"), "name": call.name}
        if call.namespace:
            item["namespace"] = call.namespace
        if call.freeform:
            yield self._add({**item, "type": "custom_tool_call", "input": ""})
            yield self._done(input=call.arguments)
        else:
            yield self._add({**item, "type": "function_call", "arguments": ""})
            yield self._item_event("function_call_arguments.delta", delta=call.arguments)
            yield self._done(arguments=call.arguments)

    def finish(self) -> Events:
        yield self._event("completed", response=self.whole())

    def whole(self) -> Json:
        usage = {
            "input_tokens": self.usage.input_tokens,
            "input_tokens_details": {"cached_tokens": self.usage.cached_tokens},
            "output_tokens": self.usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.usage.reasoning_tokens},
            "total_tokens": self.usage.input_tokens + self.usage.output_tokens,
        }
        return self._response("completed", usage=usage)

    def stream_error(self, failure: Fail) -> Json:
        return self._event("failed", response=self._response("failed", **self.error(failure)))


class Completions(Dialect):
    """A reply of OpenAI's Chat Completions API."""

    def _body(self, kind: str, choices: list[Json], **fields: Any) -> Json:
        head = {"id": f"chatcmpl-{self.id}", "object": kind, "created": int(time.time())}
        return {**head, "model": self.model, "choices": choices, **fields}

    def _chunk(self, delta: Json, finish: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return self._body("chat.completion.chunk", [choice])

    def start(self) -> Events:
        yield self._chunk({"role": "assistant", "content": ""})

    def delta(self, thinking: bool, piece: str) -> Events:
        yield self._chunk({"reasoning_content" if thinking else "content": piece})

    def end(self, thinking: bool, text: str) -> Events:
        self.parts.append({"reasoning_content" if thinking else "content": text})
        yield from ()

    def call(self, call: ToolCall) -> Events:
        index, head = len(self.calls), {"id": _new_id("call"), "type": "function"}
        self.calls.append({**head, "function": {"name": call.name, "arguments": call.arguments}})
        named = {"index": index, **head, "function": {"name": call.name, "arguments": ""}}
        yield self._chunk({"tool_calls": [named]})
        rest = {"index": index, "function": {"arguments": call.arguments}}
        yield self._chunk({"tool_calls": [rest]})

    def finish(self) -> Events:
        whole = self.whole()
        yield self._chunk({}, whole["choices"][0]["finish_reason"])
        yield self._body("chat.completion.chunk", [], usage=whole["usage"])
        yield "[DONE]"

    def whole(self) -> Json:
        message: Json = {"role": "assistant", "tool_calls": self.calls or None}
        for key in ("content", "reasoning_content"):
            message[key] = "".join(part.get(key, "") for part in self.parts) or None
        finish = "tool_calls" if self.calls else "stop"
        usage = {
            "prompt_tokens": self.usage.input_tokens,
            "prompt_tokens_details": {"cached_tokens": self.usage.cached_tokens},
            "completion_tokens": self.usage.output_tokens,
            "completion_tokens_details": {"reasoning_tokens": self.usage.reasoning_tokens},
            "total_tokens": self.usage.input_tokens + self.usage.output_tokens,
        }
        choice = {"index": 0, "message": message, "finish_reason": finish}
        return self._body("chat.completion", [choice], usage=usage)


class Messages(Dialect):
    """A reply of Anthropic's Messages API."""

    def _block(self, kind: str, **fields: Any) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self.parts), **fields}

    def start(self) -> Events:
        message = self.whole()
        message["usage"]["output_tokens"] = 1
        yield {"type": "message_start", "message": {**message, "stop_reason": None}}

    def begin(self, thinking: bool, phase: str | None) -> Events:
        thought = {"type": "thinking", "thinking": "", "signature": ""}
        block = thought if thinking else {"type": "text", "text": ""}
        yield self._block("start", content_block=block)

    def delta(self, thinking: bool, piece: str) -> Events:
        kind = "thinking" if thinking else "text"
        yield self._block("delta", delta={"type": f"{kind}_delta", kind: piece})

    def end(self, thinking: bool, text: str) -> Events:
        signed = {"signature": "c2NyaXB0ZWQ="}
        if thinking:
            yield self._block("delta", delta={"type": "signature_delta", **signed})
        yield self._block("stop")
        thought = {"type": "thinking", "thinking": text, **signed}
        self.parts.append(thought if thinking else {"type": "text", "text": text})

    def call(self, call: ToolCall) -> Events:
        block = {"type": "tool_use", "id": _new_id("toolu"), "name": call.name, "input": {}}
        yield self._block("start", content_block=block)
        delta = {"type": "input_json_delta", "partial_json": call.arguments}
        yield self._block("delta", delta=delta)
        yield self._block("stop")
        self.calls.append(block)
        self.parts.append({**block, "input": _parsed(call.arguments)})

    def finish(self) -> Events:
        whole = self.whole()
        delta = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
        yield {"type": "message_delta", "delta": delta, "usage": whole["usage"]}
        yield {"type": "message_stop"}

    def whole(self) -> Json:
        head = {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self.model}
        usage = {
            # This API leaves cached tokens out of the input count.
            "input_tokens": self.usage.input_tokens - self.usage.cached_tokens,
            "cache_read_input_tokens": self.usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.usage.output_tokens,
        }
        stop = {"stop_reason": "tool_use" if self.calls else "end_turn", "stop_sequence": None}
        return {**head, "content": self.parts[:], **stop, "usage": usage}

    def error(self, failure: Fail) -> Json:
        kind = failure.code or _codes(failure)[1]
        return {"type": "error", "error": {"type": kind, "message": failure.message}}


class Gemini(Dialect):
    def _chunk(self, parts: list[Json], **fields: Any) -> Json:
        candidate = {"index": 0, "content": {"role": "model", "parts": parts}, **fields}
        return {"candidates": [candidate], "modelVersion": self.model, "responseId": self.id}

    def _last(self, parts: list[Json]) -> Json:
        usage = {
            "promptTokenCount": self.usage.input_tokens,
            "cachedContentTokenCount": self.usage.cached_tokens,
            "candidatesTokenCount": self.usage.output_tokens - self.usage.reasoning_tokens,
            "thoughtsTokenCount": self.usage.reasoning_tokens,
            "totalTokenCount": self.usage.input_tokens + self.usage.output_tokens,
        }
        return {**self._chunk(parts, finishReason="STOP"), "usageMetadata": usage}

    def delta(self, thinking: bool, piece: str) -> Events:
        if not thinking:
            yield self._chunk([{"text": piece}])

    def end(self, thinking: bool, text: str) -> Events:
        self.parts.append({"text": text, "thought": thinking})
        if thinking:  # This API sends each thought whole.
            yield self._chunk(self.parts[-1:])

    def call(self, call: ToolCall) -> Events:
        self.parts.append({"functionCall": {"name": call.name, "args": _parsed(call.arguments)}})
        yield self._chunk(self.parts[-1:])

    def finish(self) -> Events:
        yield self._last([{"text": ""}])

    def whole(self) -> Json:
        return self._last(self.parts)

    def error(self, failure: Fail) -> Json:
        status = failure.code or _codes(failure)[2]
        return {"error": {"code": failure.status, "status": status, "message": failure.message}}


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments  # The script asked for malformed arguments.


DIALECTS: dict[str | None, type[Dialect]] = {
    "openai-responses": Responses,
    "openai-completions": Completions,
    "anthropic-messages": Messages,
    "gemini": Gemini,
}
