"""Lining up a front end's history with the turns of its session. This has no I/O.

Messages are known by their ids alone. A reply's id names its turn, and a turn's idempotency key
holds a hash of the id of the user message that it was sent for.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence

import msgspec

from harness_host.http._ag_ui._input import AgUiMessage, RunAgentInput
from harness_host.http._ag_ui._interrupts import turn_id_of
from harness_host.http._ag_ui._translator import turn_of
from harness_host.store._turn_records import RecentTurn
from harness_host.turns._identity import key_of_hashes

_HASH_DIGITS = 32


class Thread:
    """A request's history beside the session's recent `turns`.

    If the history ends with a user message, `new` has that one, after any just before it that have
    no turn. `tries` are then the turns that were sent for a message with its id, oldest first.
    """

    def __init__(self, run: RunAgentInput, turns: Sequence[RecentTurn]) -> None:
        self.turns = turns
        self._resumed = {turn_id_of(entry.interrupt_id) for entry in run.resume or ()}
        chat = [m for m in run.messages if m.role in ("user", "assistant", "tool", "reasoning")]
        id_hashes = _id_hashes(chat)
        by_id, by_hash = {t.id: t for t in turns}, {t.digest[:_HASH_DIGITS]: t for t in turns}
        # Each message with its turn, if the host knows that.
        self._chat = [
            (m, by_hash.get(id_hash) if m.role == "user" else by_id.get(turn_of(m) or ""))
            for m, id_hash in zip(chat, id_hashes, strict=True)
        ]
        self.new: list[AgUiMessage] = []
        self.tries: list[RecentTurn] = []
        self._message_hash = self._request_hash = ""
        if chat and chat[-1].role == "user":
            self.new.append(self._chat.pop()[0])
            while self._chat and self._chat[-1][0].role == "user" and self._chat[-1][1] is None:
                self.new.append(self._chat.pop()[0])
            self.new.reverse()
            self.tries = [turn for turn in turns if turn.digest.startswith(id_hashes[-1])]
            self._message_hash = id_hashes[-1] + _hash(id_hashes[-1], chat[-1].parts)
            self._request_hash = self._message_hash + _hash(run.run_id)

    @property
    def retried(self) -> RecentTurn | None:
        """The turn that this very request has made before."""
        return next((turn for turn in self.tries if turn.digest == self._request_hash), None)

    @property
    def repeated(self) -> RecentTurn | None:
        """The turn of the last message, if the conversation has that message as it is now."""
        last = self._last_try
        return last if last and last.digest.startswith(self._message_hash) else None

    @property
    def replaced(self) -> RecentTurn | None:
        """The turn of the last message, if the user has regenerated or edited that.

        A message that follows no turn is not taken for an edit, since a script that sends only its
        latest message may well give each the same id.
        """
        follows_a_turn = any(turn for _, turn in self._chat)
        return self.repeated or (self._last_try if follows_a_turn else None)

    @property
    def known(self) -> set[str]:
        """The ids of the turns from which the front end has a message or an interrupt."""
        turns = (self.replaced, *(turn for _, turn in self._chat))
        return {turn.id for turn in turns if turn} | self._resumed

    @property
    def difference(self) -> str | None:
        """Says so if the history and the conversation do not end alike."""
        kept = [turn.id for turn in self.turns if not turn.is_archived]
        if not (known := self.known) or (kept and kept[-1] in known):
            return None
        if known.isdisjoint(kept):
            return "the session was reset or rewound, so the model lacks the earlier messages"
        return "the conversation has later turns than this history, and they stay"

    def key(self) -> str:
        """The idempotency key of a turn for the `new` messages.

        All requests that would follow the same try get one turn, whatever their `runId`.
        """
        after = self.tries[-1].id if self.tries else None
        return key_of_hashes(_hash(self._message_hash, after), self._request_hash)

    def unheard(self) -> list[AgUiMessage]:
        """The earlier messages that the model has not had, and should be given.

        They are those of a chat that began elsewhere, of a turn that failed or was stopped before a
        model read it, and of an undone reply to which the user has gone back. If none of the
        history is left in the conversation, what is archived was meant to be forgotten.
        """
        began_here = any(turn.was_heard for turn in self.turns if turn not in self.tries)
        unheard: list[AgUiMessage] = []
        has_kept_turn = False
        for message, turn in self._chat:
            if turn and turn.was_heard and not turn.is_archived:
                unheard, has_kept_turn = [], True
            elif (has_kept_turn or not turn.is_archived) if turn else not began_here:
                unheard.append(message)
        return [message for message in unheard if message.role != "reasoning"]

    @property
    def _last_try(self) -> RecentTurn | None:
        return self.tries[-1] if self.tries and not self.tries[-1].is_archived else None


def _id_hashes(chat: Sequence[AgUiMessage]) -> list[str]:
    """A hash of each user message's id, which also tells apart those that share an id."""
    counts: Counter[str] = Counter()
    hashes = []
    for message in chat:
        counts[message.id] += message.role == "user"
        hashes.append(_hash(message.id, counts[message.id]) if message.role == "user" else "")
    return hashes


def _hash(*values: object) -> str:
    return hashlib.blake2b(msgspec.json.encode(values), digest_size=_HASH_DIGITS // 2).hexdigest()
