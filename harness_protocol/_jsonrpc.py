"""JSON-RPC 2.0 messages, to and from bytes."""

import json
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from harness_protocol.errors import InputError, ProtocolError

T = TypeVar("T")
RequestId = int | str

INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
REQUEST_CANCELLED = -32800


class RpcError(ProtocolError):
    """An error response. Raise it while serving a request to send one."""

    def __init__(self, code: int, message: str, data: Any = None) -> None:
        super().__init__(message)
        self.code, self.data = code, data


class Fault(msgspec.Struct, omit_defaults=True):
    """The `error` member of a response."""

    code: int
    message: str = ""
    data: Any = None


class Envelope(msgspec.Struct, gc=False):
    """A request (`method` and `id`), a notification (`method`) or a response.

    A response has an `id`, and a `result` or an `error`. The payload stays undecoded until its
    type is known.
    """

    method: str | None = None
    id: RequestId | None = None
    params: Raw = Raw(b"{}")
    result: Raw = Raw()
    error: Fault | None = None


class Dialect:
    """How messages look on the wire. Override it for a program with another envelope."""

    def __init__(self) -> None:
        self.parse = msgspec.json.Decoder(Envelope).decode

    def request(self, id: int, method: str, params: object) -> object:
        return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}

    def notification(self, method: str, params: object) -> object:
        return {"jsonrpc": "2.0", "method": method, "params": params}

    def response(self, id: RequestId, result: object) -> object:
        return {"jsonrpc": "2.0", "id": id, "result": result}

    def error(self, id: RequestId | None, fault: Fault) -> object:
        return {"jsonrpc": "2.0", "id": id, "error": fault}


def encode(message: object) -> bytes:
    try:
        return msgspec.json.encode(message)
    except UnicodeEncodeError:
        raise InputError("the text holds a lone surrogate, so it is not valid Unicode") from None


def decode(payload: Raw | bytes, type: type[T], *, what: str) -> T:
    """Decode a payload, or raise a `ProtocolError` that names `what` and the field."""
    try:
        return msgspec.json.decode(payload, type=type)
    except (ValueError, RecursionError) as error:
        raise ProtocolError(f"{what} is malformed: {error}") from None


def mend(line: bytes) -> bytes:
    """Repair what a message can survive.

    JavaScript programs emit half characters when they cut a string. A malformed `error` still
    fails its request, which would otherwise wait for ever.
    """
    message = json.loads(line)
    if isinstance(message, dict) and "id" in message and (error := message.get("error")):
        try:
            msgspec.convert(error, Fault)
        except msgspec.ValidationError:
            quoted = f"a malformed `error`: {error!r:.1000}"
            message["error"] = {"code": INTERNAL_ERROR, "message": quoted}
    return json.dumps(message, ensure_ascii=False).encode(errors="replace")
