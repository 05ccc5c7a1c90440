"""The child's stdin and stdout."""

import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from harness_codex.testing._control import Answer, Director, Request
from harness_codex.testing._steps import Json

_BYTE_SECONDS = 0.0001


class Refusal(Exception):
    """An error to answer a request with. Codex uses one code for nearly all of them."""

    def __init__(self, message: str, code: int = -32600, data: Json | None = None) -> None:
        self.error = {"code": code, "message": message, **({"data": data} if data else {})}


def encode(message: Json) -> bytes:
    return msgspec.json.encode(message) + b"\n"


class Wire:
    """The fake's JSON-RPC connection to the host, on stdin and stdout.

    Any thread may write, but only one may read `messages`.
    """

    def __init__(self, director: Director) -> None:
        self.muted: frozenset[str] = frozenset()
        self._director = director
        self._bytewise = "bytewise" in director.settings.faults
        self._lock = threading.Lock()
        self._ids = itertools.count()
        self._asked: dict[object, tuple[str, Callable[[Json], None]]] = {}
        self._frozen = False

    def messages(self) -> Iterator[Json]:
        """Yield the host's requests and notifications, until end of input.

        A response is not yielded, but given to the callback that `ask` or `expect` registered.
        """
        for line in sys.stdin.buffer:
            if self._frozen:
                threading.Event().wait()
            try:
                message = msgspec.json.decode(line, type=Json)
            except (ValueError, RecursionError) as error:
                print(f"ERROR Failed to deserialize JSONRPCMessage: {error}", file=sys.stderr)
                continue
            if isinstance(message.get("method"), str):
                params = message.get("params")
                params = params if isinstance(params, dict) else {}
                self._director.report(Request(message["method"], params))
                yield message
            elif isinstance(key := message.get("id"), int | str) and (
                asked := self._asked.get(key)
            ):
                method, deliver = asked
                self._director.report(Answer(method, message.get("result"), message.get("error")))
                deliver(message)
        if self._frozen:
            threading.Event().wait()

    def write(self, data: bytes) -> None:
        # Write errors are ignored, because end of input will show that the host has gone.
        with self._lock, suppress(OSError):
            rest = memoryview(data)
            while rest and not self._frozen:
                rest = rest[os.write(1, rest[:1] if self._bytewise else rest) :]
                if self._bytewise:
                    time.sleep(_BYTE_SECONDS)

    def reply(self, request: Json, result: Any) -> None:
        self.write(encode({"id": request["id"], "result": result}))

    def refuse(self, request: Json, refusal: Refusal) -> None:
        self.write(encode({"id": request["id"], "error": refusal.error}))

    def notify(self, method: str, params: Json, *, times: int = 1) -> None:
        if method not in self.muted:
            self.write(encode({"method": method, "params": params}) * times)

    def ask(self, method: str, params: Json, deliver: Callable[[Json], None]) -> int:
        """Send a request, and return its id. The reading thread will `deliver` the answer."""
        number = next(self._ids)
        self.expect(number, method, deliver)
        self.write(encode({"id": number, "method": method, "params": params}))
        return number

    def expect(self, number: object, method: str, deliver: Callable[[Json], None]) -> None:
        self._asked[number] = (method, deliver)

    def freeze(self) -> None:
        with self._lock:
            self._frozen = True
