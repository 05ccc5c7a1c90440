"""An attempt's assistant text: at most one final message, and `NO_REPLY` never streamed."""

from collections.abc import Callable

from msgspec.structs import replace

from harness_protocol import Entry, is_silent, may_become_silent
from harness_protocol.events import AnyEvent, Message, MessageDiscarded, TextDelta

# Up to here a held message is judged after every delta. A long <think> block is judged ever more
# rarely, or holding it would take quadratic time.
_ALWAYS_JUDGED_BYTES = 512


class _Draft:
    """A message that is still streaming. Its deltas are `held` while they may spell the token."""

    __slots__ = ("held", "judged_at", "utf8")

    def __init__(self) -> None:
        self.utf8 = bytearray()
        self.held: list[TextDelta] | None = []
        self.judged_at = 0

    @property
    def text(self) -> str:
        return self.utf8.decode()


class Messages:
    """A state machine with no I/O. `answer` is the latest message that may be the final one."""

    def __init__(
        self,
        put: Callable[[AnyEvent], None],
        put_delta: Callable[[TextDelta], None],
        record: Callable[[str, Entry], None],
    ) -> None:
        self._put, self._put_delta, self._record = put, put_delta, record
        self._drafts: dict[str, _Draft] = {}
        self._ended: set[str] = set()
        self.answer: Message | None = None
        self.delivered = False

    @property
    def answer_text(self) -> str:
        return self.answer.text if self.answer else ""

    @property
    def spoke(self) -> bool:
        return bool(self._drafts or self._ended)

    def delta(self, delta: TextDelta) -> None:
        draft = self._drafts.get(delta.item_id)
        if draft is None:
            if delta.item_id in self._ended:
                return
            draft = self._drafts[delta.item_id] = _Draft()
        draft.utf8 += delta.text.encode()
        if draft.held is None:
            self._put_delta(delta)
            return
        draft.held.append(delta)
        if (size := len(draft.utf8)) < _ALWAYS_JUDGED_BYTES or size > draft.judged_at * 1.1:
            draft.judged_at = size
            if not may_become_silent(draft.text):
                self._release(draft)

    def message(self, message: Message) -> None:
        if message.item_id in self._ended:
            return
        self._ended.add(message.item_id)
        draft = self._drafts.pop(message.item_id, None) or _Draft()
        if not message.text.strip():
            self._withdraw(message.item_id, draft)
            return
        if message.phase == "final":
            self.demote()
            self.answer = message
        self._record(message.item_id, Entry("assistant", message.text, phase=message.phase))
        if is_silent(message.text):
            self._withdraw(message.item_id, draft)
            return
        self._release(draft)
        # A reader that only prints deltas must see the whole message too.
        if len(message.text) > len(streamed := draft.text) and message.text.startswith(streamed):
            self._put_delta(TextDelta(message.item_id, message.text[len(streamed) :]))
        if message.phase != "final":
            self._deliver(message)

    def discard(self, discarded: MessageDiscarded) -> None:
        self._ended.add(discarded.item_id)
        if draft := self._drafts.pop(discarded.item_id, None):
            self._withdraw(discarded.item_id, draft)

    def demote(self) -> None:
        """The work goes on, so what looked like the answer was commentary."""
        if (answer := self.answer) is not None:
            self.answer = None
            self._record(answer.item_id, Entry("assistant", answer.text, phase="commentary"))
            self._deliver(replace(answer, phase="commentary"))

    def complete(self) -> None:
        """The attempt completed. With no other answer, the last unfinished message is it."""
        if self.answer is None and self._drafts:
            item_id, draft = next(reversed(self._drafts.items()))
            self.message(Message(item_id, draft.text))
        self._discard_drafts()

    def take_back(self) -> None:
        """Another attempt follows, and gives the answer."""
        self._discard_drafts()
        if (answer := self.answer) is not None and not is_silent(answer.text):
            self._record(answer.item_id, Entry("assistant", answer.text, phase="commentary"))
            self._put(MessageDiscarded(answer.item_id))

    def finish(self) -> str:
        """No attempt follows: deliver the answer. Returns it, or else the unfinished text."""
        partial = ""
        for item_id, draft in self._drafts.items():
            if draft.held is None:
                self._record(item_id, Entry("assistant", partial := draft.text))
        if self.answer is None:
            return partial
        self._deliver(self.answer)
        return self.answer.text

    def _discard_drafts(self) -> None:
        for item_id in list(self._drafts):
            self.discard(MessageDiscarded(item_id))

    def _release(self, draft: _Draft) -> None:
        held, draft.held = draft.held, None
        for delta in held or ():
            self._put_delta(delta)

    def _withdraw(self, item_id: str, draft: _Draft) -> None:
        if draft.held is None:
            self._put(MessageDiscarded(item_id))

    def _deliver(self, message: Message) -> None:
        if not is_silent(message.text):
            self.delivered = True
            self._put(message)
