"""A child's part in a recording: the tap that writes it, and the rules for playing it back."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

from msgspec.structs import replace

from harness_protocol._contract.context import HarnessContext
from harness_protocol._contract.playback import (
    ChildFailed,
    ChildNote,
    ChildStarted,
    SideAnswer,
    SideRequest,
)
from harness_protocol.errors import HostError
from harness_protocol.transport._jsonrpc import METHOD_NOT_FOUND, Dialect, Fault, RequestId

Json = dict[str, Any]

_numbers = itertools.count(1)


class Wiretap:
    """Writes one child's traffic to the host's recording. It does nothing if there is none."""

    def __init__(self, harness: str, context: HarnessContext) -> None:
        self._harness, self._child = harness, next(_numbers)
        self._tap, self._note = context.tap, context.note or (lambda _: None)
        self._side_ids = itertools.count(1)

    def line(self, sent: bool, line: bytes) -> None:
        if self._tap:
            self._tap(self._harness, self._child, "host" if sent else "harness", line)

    def started(self, name: str) -> None:
        self._note(ChildStarted(self._child, name))

    def failed(self, failure: HostError) -> None:
        self._note(ChildFailed(self._child, failure.info))

    def add(self, note: ChildNote) -> None:
        """Record a note that another process made of this child, under its own number."""
        self._note(replace(note, child=self._child))

    @contextmanager
    def side_request(self, request: object) -> Iterator[None]:
        """Record a request that did not come over the wire, and that the block answers."""
        self._note(SideRequest(self._child, id := next(self._side_ids), request))
        yield
        self._note(SideAnswer(self._child, id))


class PlaybackPipe:
    """Takes the place of a connection's `LinePipe` in a replay."""

    is_deserted = False

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self.write = write


class Head(NamedTuple):
    """A request (`method` and `id`), a notification (`method`) or a reply (`id`)."""

    method: str | None = None
    id: RequestId | None = None
    params: Any = None
    is_error: bool = False


class ReplayRules:
    """What a replay must know of one runtime's wire. A harness's `replay_rules()` returns them.

    By giving rules, a harness promises that it starts no program, opens no connection and changes
    no file that a message names while its context has a `playback`.

    The replay waits until the adapter sends each recorded message whose method is in `prompts`,
    `interrupts` or `cues`. It may send more or fewer of the others. `openings` are the requests
    that open a thread: a replay lacks the recorded session, so one of them can stand for another.
    `own_ids` are the params of a cue that the adapter makes up afresh, and the child repeats.
    `sandboxes_itself` says that `os_sandbox` is wholly the child's business. `defaults` are the
    results of requests that the adapter did not yet make when older recordings were written.
    """

    dialect: ClassVar[Dialect] = Dialect()
    prompts: ClassVar[tuple[str, ...]] = ()
    interrupts: ClassVar[tuple[str, ...]] = ()
    cues: ClassVar[tuple[str, ...]] = ()
    openings: ClassVar[tuple[str, ...]] = ()
    own_ids: ClassVar[tuple[str, ...]] = ()
    sandboxes_itself: ClassVar[bool] = False
    defaults: ClassVar[Mapping[str, object]] = {}

    def head(self, message: Json) -> Head:
        params = message.get("params")
        return Head(message.get("method"), message.get("id"), params, bool(message.get("error")))

    def with_id(self, reply: Json, id: RequestId) -> Json:
        """A recorded reply, as the reply to the request `id`."""
        return reply | {"id": id}

    def answer(self, id: RequestId, method: str, refusal: str) -> object:
        """The reply to a request that the recording lacks."""
        if method in self.defaults:
            return self.dialect.response(id, self.defaults[method])
        return self.dialect.error(id, Fault(METHOD_NOT_FOUND, refusal))

    def edit(self, message: Json) -> Json:
        """A child's message, without whatever would lead the adapter to a file of this machine."""
        return message

    def is_greeting(self, head: Head) -> bool:
        """Whether a child's first message shows that it is of this kind, whatever its id."""
        return False

    def describe(self, prompt: Head, messages: Sequence[Json]) -> Json:
        """What the wire tells of a turn, for a recording that has nothing but the wire.

        `messages` are all of the child's. The keys are those of an `Attempt` in JSON, with the
        route's `provider`, `model` and `api` beside them. It may raise `LookupError` or `TypeError`
        for messages that are malformed.
        """
        return {}
