"""One recorded child, and the matching of what a live adapter sends with what was sent to it."""

from collections import defaultdict, deque
from collections.abc import Iterable

import msgspec

from harness_host.telemetry._notes import current_attempt
from harness_host.testing._replay._file import Row
from harness_host.testing._replay._names import Names
from harness_protocol._contract.playback import Listener
from harness_protocol.transport import Head, ReplayRules


class RecordedChild:
    """The rows of one child. `listener` is the adapter's connection that has taken its place.

    `reached` is the index of the furthest row that the adapter has sent.
    """

    def __init__(self, harness: str, rows: list[Row], rules: ReplayRules, names: Names) -> None:
        self.harness, self.rows, self.rules, self._names = harness, rows, rules, names
        self.listener: Listener | None = None
        self.reached = -1
        self.is_cued = self.is_interrupted = False
        self._requests: list[Row] = []
        self._due: defaultdict[object, deque[Row]] = defaultdict(deque)
        for row in rows:
            if row.sender == "host" and self.is_optional(row.head):
                self._requests.append(row)
            elif row.sender == "host":
                self._due[_key(row.head)].append(row)

    @property
    def is_gone(self) -> bool:
        return self.listener is not None and self.listener.failure is not None

    def is_optional(self, head: Head) -> bool:
        """Whether an adapter may send such a message at other times than it did, or not at all."""
        rules = self.rules
        return head.method not in (None, *rules.prompts, *rules.cues, *rules.interrupts)

    def take_due(self, live: Head) -> bool:
        """Match a cue, an interrupt or a reply. False if the recording has no more of it."""
        if not (due := self._due[_key(live)]):
            return False
        due.remove(row := _first(filter(is_ours, due)) or due[0])
        self._take(row, live)
        self.is_cued |= live.method is not None
        self.is_interrupted |= live.method in self.rules.interrupts
        if isinstance(row.head.params, dict) and isinstance(live.params, dict):
            for name in self.rules.own_ids:
                recorded, ours = row.head.params.get(name), live.params.get(name)
                if isinstance(recorded, str) and isinstance(ours, str):
                    self._names.add_id(recorded, ours)
                    self._names.show_as(ours, recorded)
        return True

    def take_optional(self, live: Head, position: int, *, is_at_rest: bool) -> Row | None:
        """Match a request whose place may differ. Returns its row, if the recording has one.

        The best row is one that is about to be played, and the next best one that was passed over.
        While no turn is under way, any row will do, and is answered out of its order.
        """
        alike = [row for row in self._requests if self._stands_for(live, row) and is_ours(row)]
        free = [row for row in alike if row.live is None]
        waited_for = (due[0].index for due in self._due.values() if due)
        horizon = min((index for index in waited_for if index >= position), default=None)
        coming = (r for r in free if position <= r.index and (horizon is None or r.index < horizon))
        passed = (row for row in reversed(free) if row.index < position)
        if row := _first(coming) or _first(passed):
            self._take(row, live)
            row.is_answered = row.partner is not None and row.partner.index < position
        elif is_at_rest and (row := _first(free) or _first(alike)):
            row.live, row.is_answered = live, True
        return row

    def play(self, row: Row) -> None:
        """Send one of the child's rows. A reply goes only to a request that the adapter made."""
        if row.head.method or row.head.id is None:
            self._feed(row.text.encode() if row.text else msgspec.json.encode(self._edited(row)))
        elif (request := row.partner) and not request.is_answered:
            self.reply(request, row, request.live)

    def reply(self, request: Row, reply: Row, live: Head | None) -> None:
        if live is None or live.id is None:
            return
        message = self.rules.with_id(self._edited(reply), live.id)
        parts = request.head.params, message.get("result")
        if live.method != request.head.method and all(isinstance(p, dict) for p in parts):
            # The reply that resumes a thread need not repeat its id, which the request has.
            message["result"] = request.head.params | message["result"]
        self._feed(msgspec.json.encode(message))

    def answer_unrecorded(self, live: Head, place: str) -> None:
        if live.id is not None and live.method is not None:
            refusal = f"{place}: the recording has no answer to {live.method}"
            self._feed(msgspec.json.encode(self.rules.answer(live.id, live.method, refusal)))

    def _stands_for(self, live: Head, row: Row) -> bool:
        if live.method == row.head.method:
            return True
        was_refused = row.partner is not None and row.partner.head.is_error
        return {live.method, row.head.method} <= set(self.rules.openings) and not was_refused

    def _take(self, row: Row, live: Head) -> None:
        row.live, self.reached = live, max(self.reached, row.index)

    def _edited(self, row: Row) -> dict[str, object]:
        return self.rules.edit(row.message) if isinstance(row.message, dict) else row.message

    def _feed(self, line: bytes) -> None:
        if self.listener is not None:
            self.listener.feed(self._names.live(line))


def is_ours(row: Row) -> bool:
    """Whether the attempt that is sending a message may have sent this row."""
    return None in (row.attempt, ours := current_attempt.get()) or row.attempt == ours


def _key(head: Head) -> object:
    return head.method or ("reply", head.id)


def _first(rows: Iterable[Row]) -> Row | None:
    return next(iter(rows), None)
