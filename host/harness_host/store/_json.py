"""The JSON that rows hold, apart from entries and events."""

import json

import msgspec
from msgspec.structs import replace

from harness_host.store._records import Omission
from harness_host.store._turn_records import Answer, Request
from harness_protocol import TokenUsage

_decode_usage = msgspec.json.Decoder(dict[str, TokenUsage]).decode


def encode(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # An error's message can quote half a surrogate pair.
        return json.dumps(msgspec.to_builtins(value), ensure_ascii=False).encode(errors="replace")


def decode_omissions(stored: str | bytes | None) -> tuple[Omission, ...]:
    return msgspec.json.decode(stored, type=tuple[Omission, ...]) if stored else ()


def decode_request(body: bytes, is_deferred: int, answer: bytes | None = None) -> Request:
    return replace(
        msgspec.json.decode(body, type=Request),
        is_deferred=bool(is_deferred),
        answer=None if answer is None else decode_answer(answer),
    )


def decode_answer(data: bytes) -> Answer:
    answer: Answer = msgspec.json.decode(data, type=Answer)
    return answer


def add_usage(by_model: dict[str, TokenUsage], stored: str | bytes | None) -> None:
    for model, used in _decode_usage(stored or "{}").items():
        by_model[model] = by_model.get(model, TokenUsage()).plus(used)
