"""Everything that is known of a run, gathered act by act."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.real_soak import records
from benchmarks.real_soak.plan import Act
from benchmarks.real_soak.words import Word


class Request(NamedTuple):
    """The marked words of one model request, in order, and the word that the reply ends with."""

    at: float
    words: list[Word]
    reply: Word | None


@dataclass
class Fault:
    """A signal that the soak sent to a child. It has effect from `at` until `until`."""

    act: Act
    signal: str
    pids: list[int]
    at: float
    until: float = math.inf

    def reaches(self, act: Act) -> bool:
        """Whether the child was one that serves the act's session."""
        is_shared = act.runtime.startswith("codex")
        return act.runtime == self.act.runtime and (is_shared or act.session == self.act.session)


@dataclass
class Life:
    """One worker process, from its start until it was killed or closed."""

    loop: str
    rests: list[records.Rest] = field(default_factory=list)
    killed_at: float | None = None
    survivors: list[str] = field(default_factory=list)


@dataclass
class Story:
    """What happened in one act. `cut_at` is when its host was killed and all its children gone."""

    act: Act
    began: float | None = None
    turn_id: str | None = None
    stopped: float | None = None
    asked: float | None = None
    approved: float | None = None
    ended: records.Ended | None = None
    done: records.Done | None = None
    cut_at: float | None = None
    requests: list[Request] = field(default_factory=list)
    marks: list[tuple[int, float]] = field(default_factory=list)
    stored: list[records.StoredEntry] = field(default_factory=list)

    @property
    def end(self) -> float:
        """When the turn was over."""
        if self.ended:
            return self.ended.at
        return self.cut_at or (self.done.at if self.done else math.inf)

    @property
    def status(self) -> str | None:
        """The status that the caller got or, if the host was killed first, the stored one."""
        if self.ended:
            return self.ended.status
        return self.stored[0].turn_status if self.stored else None


class Ledger:
    """The stories of all acts, and the facts that belong to no one act."""

    def __init__(self, plan: list[list[Act]]) -> None:
        self.sessions = [[Story(act) for act in acts] for acts in plan]
        self.stories = {story.act.id: story for stories in self.sessions for story in stories}
        self.faults: dict[str, Fault] = {}
        self.lives: list[Life] = []
        self.left_on_disk: dict[str, set[str]] = {}
        """For each act, the files of the state directory that hold its words at the end."""
        self.mishaps: list[str] = []
        """What went wrong outside any act, such as a worker that crashed."""
        self._by_turn: dict[str, Story] = {}

    def begun(self) -> Iterator[Story]:
        return (story for story in self.stories.values() if story.began is not None)

    def earlier(self, story: Story) -> list[Story]:
        """The acts before this one in its conversation, which a reset or a delete began."""
        before = self.sessions[story.act.session][: story.act.number]
        start = max((other.act.number + 1 for other in before if other.act.clears), default=0)
        return before[start:]

    def later(self, story: Story) -> list[Story]:
        """This act, and those that its session finished after it."""
        rest = self.sessions[story.act.session][story.act.number :]
        return [other for other in rest if other.done]

    def faults_during(self, story: Story, margin: float = 0) -> list[Fault]:
        return [
            fault
            for fault in self.faults.values()
            if fault.reaches(story.act)
            and fault.at <= story.end + margin
            and fault.until >= story.began - margin
        ]

    def lost_its_child(self, story: Story) -> bool:
        """Whether the turn failed because the soak killed the child that served it."""
        return (
            story.ended is not None
            and story.ended.error_kind in ("crashed", "handshake")
            and "signal 9" in story.ended.error
            and any(fault.signal == "SIGKILL" for fault in self.faults_during(story))
        )

    def was_killed(self, story: Story) -> bool:
        """Whether the soak killed the turn's host or its child, so that reports may be lost."""
        return (story.cut_at is not None and not story.ended) or self.lost_its_child(story)

    def add(self, record: records.AnyRecord) -> None:
        match record:
            case records.Began(act):
                self.stories[act].began = self.stories[act].began or record.at
            case records.Opened(act, turn_id):
                self.stories[act].turn_id = turn_id
                self._by_turn[turn_id] = self.stories[act]
            case records.Stopped(act):
                self.stories[act].stopped = record.at
            case records.Asked(act):
                self.stories[act].asked = record.at
            case records.Approved(act):
                self.stories[act].approved = record.at
            case records.Signalled(act, signal, pids):
                self.faults[act] = Fault(self.stories[act].act, signal, pids, record.at)
            case records.Released(act):
                self.faults[act].until = record.at
            case records.Ended():
                self.stories[record.act].ended = record
            case records.Done(act):
                self.stories[act].done = record
            case records.Transcript():
                self._add_transcript(record)
            case records.Rest():
                self.lives[-1].rests.append(record)

    def cut_short(self, at: float) -> None:
        """The worker is dead, and so are its children. What was under way ends here."""
        for story in self.begun():
            if not story.done and story.cut_at is None:
                story.cut_at = at
        for fault in self.faults.values():
            fault.until = min(fault.until, at)

    def _add_transcript(self, transcript: records.Transcript) -> None:
        turns: dict[str, list[records.StoredEntry]] = {}
        for entry in transcript.entries:
            turns.setdefault(entry.turn_id, []).append(entry)
        for turn_id, entries in turns.items():
            story = self._by_turn.get(turn_id)
            if story and story.act.key == transcript.key:
                story.stored = entries
            elif any(entry.role != "compaction" for entry in entries):
                self.mishaps.append(f"{transcript.key} holds a turn that it never ran: {entries}")
