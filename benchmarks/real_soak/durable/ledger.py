"""Everything that is known of a run, gathered job by job. Only `final` comes from the store."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from benchmarks.real_soak.durable import records
from benchmarks.real_soak.durable.plan import Call, Job
from benchmarks.real_soak.records import StoredEntry, Transcript
from benchmarks.real_soak.words import Word
from harness_host import TurnResult, events

INSPECTOR = "inspector"
LAPSE = "lapse"
"""The fault of a worker that was out of touch for so long that it may have lost its lease."""


class Request(NamedTuple):
    """One model request: its marked words, and the job's calls and results that it holds."""

    at: float
    words: list[Word]
    calls: list[str]
    results: list[str]


@dataclass
class Fault:
    """What the soak did to a worker. It has effect from `at` until `until`."""

    kind: str
    at: float
    until: float = math.inf

    @property
    def seconds(self) -> float:
        return self.until - self.at

    def overlaps(self, other: "Fault") -> bool:
        return self.at < other.until and other.at < self.until


@dataclass
class Life:
    """One worker process. `drain` is the time that it gives its turns after SIGTERM.

    In a cluster, `place` is the number of its machine.
    """

    name: str
    drain: float
    place: int = 0
    faults: list[Fault] = field(default_factory=list)

    @property
    def ending(self) -> Fault | None:
        """The last kill or drain that it was dealt."""
        return next((f for f in self.faults[::-1] if f.kind.startswith(("kill", "drain"))), None)

    @property
    def closes_at(self) -> float:
        """When its drain runs out, which may be never."""
        return self.first("drain") + self.drain

    def first(self, kind: str) -> float:
        """When it was first hit in this way, which may be never."""
        return next((fault.at for fault in self.faults if fault.kind.startswith(kind)), math.inf)


class Run(NamedTuple):
    """A worker took the turn."""

    at: float
    worker: Life

    @property
    def lost_at(self) -> float:
        """When its worker was killed, or began to lose its lease. That may be never."""
        lapses = (f.at for f in self.worker.faults if f.kind == LAPSE and self.at < f.until)
        return min([self.worker.first("kill"), *lapses])


@dataclass
class Story:
    """What happened to one job. `logs` are by reader, and `marks` by call."""

    job: Job
    submitted: list[records.Submitted] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    marks: dict[str, list[tuple[int, float]]] = field(default_factory=lambda: defaultdict(list))
    answers: list[records.Answered] = field(default_factory=list)
    interrupted: float = math.inf
    steered: records.Steered | None = None
    logs: dict[str, list[records.Saw]] = field(default_factory=lambda: defaultdict(list))
    state: str | None = None
    stored: list[StoredEntry] = field(default_factory=list)

    @property
    def turn_id(self) -> str:
        return self.submitted[0].turn_id

    @property
    def final(self) -> list[events.AnyEvent]:
        """The log that a new process read when all the others had gone."""
        return [saw.event for saw in self.logs.get(INSPECTOR, ())]

    @property
    def result(self) -> TurnResult | None:
        return next((e.result for e in self.final if isinstance(e, events.TurnEnded)), None)

    @property
    def outcome(self) -> str:
        """The turn's status, or the kind of its error."""
        if (result := self.result) is None:
            return "lost"
        return result.error.kind if result.error else result.status

    @property
    def end(self) -> float:
        """When a reader first saw the turn's end."""
        seen = (saw for log in self.logs.values() for saw in log)
        return min((s.at for s in seen if isinstance(s.event, events.TurnEnded)), default=math.inf)

    @property
    def effects(self) -> list[float]:
        return sorted(at for marks in self.marks.values() for _, at in marks)

    def starts_of(self, call: Call) -> list[float]:
        return [at for tick, at in self.marks.get(call.id, ()) if tick == 0]

    def decisions_on(self, call: Call) -> list[records.Answered]:
        """The answers that counted. A runtime's own call may be asked about more than once."""
        return [answer for answer in self.answers if answer.call == call.id and answer.was_first]

    def statuses_of(self, call: Call) -> list[str]:
        """How the final log says that the call ended, each time that the model made it."""
        started = (event for event in self.final if isinstance(event, events.ToolStarted))
        ids = {event.item_id for event in started if call.id in str(event.arguments)}
        finished = (event for event in self.final if isinstance(event, events.ToolFinished))
        return [event.status for event in finished if event.item_id in ids]

    def was_cut_off(self, after: float) -> bool:
        """Whether, past that time, a run followed one whose worker was lost or had to close."""
        return any(
            min(run.lost_at, run.worker.closes_at) < following.at
            for run, following in pairwise(self.runs)
            if following.at > after
        )


class Ledger:
    """The stories of all jobs, and the facts that belong to no one job."""

    def __init__(self, plan: list[list[Job]]) -> None:
        self.sessions = [[Story(job) for job in jobs] for jobs in plan]
        self.stories = {story.job.id: story for stories in self.sessions for story in stories}
        self.ended: set[str] = set()
        """The jobs whose end a reader has seen."""
        self.lives: dict[str, Life] = {}
        self.dealt: Counter[str] = Counter()
        """How many faults of each kind there were."""
        self.lockouts: list[tuple[str, records.LockedOut]] = []
        self.survivors: list[str] = []
        self.mishaps: list[str] = []
        """What went wrong outside any job, such as a process that crashed."""
        # A worker can report a turn before its submitter does.
        self._runs: dict[str, list[Run]] = defaultdict(list)

    def submitted(self) -> Iterator[Story]:
        return (story for story in self.stories.values() if story.submitted)

    def story_of(self, call_id: str) -> Story:
        return self.stories[call_id.rpartition("c")[0]]

    def earlier(self, story: Story) -> list[Story]:
        return self.sessions[story.job.session][: story.job.number]

    def faults(self) -> list[tuple[Life, Fault]]:
        return [(life, fault) for life in self.lives.values() for fault in life.faults]

    def faults_around(self, story: Story) -> Iterator[tuple[str, Fault]]:
        """The faults that could bear on a turn, if they came in its time, and whom they hit."""
        for life, fault in self.faults():
            if "commit" in fault.kind or any(run.worker is life for run in story.runs):
                yield f"{life.name} (drain {life.drain} s)", fault

    def freezes(self) -> list[Fault]:
        return [fault for _, fault in self.faults() if fault.kind.startswith("freeze")]

    def add(self, sender: str, record: records.AnyRecord) -> None:
        match record:
            case records.Raised(traceback):
                self.mishaps.append(f"{sender} got an error {traceback}")
            case records.LockedOut():
                self.lockouts.append((sender, record))
            case records.Submitted(job):
                (story := self.stories[job]).submitted.append(record)
                story.runs = self._runs[story.turn_id]
            case records.Took(turn_id):
                self._runs[turn_id].append(Run(record.at, self.lives[sender]))
                self._runs[turn_id].sort(key=lambda run: run.at)
            case records.Saw(job, _, event):
                self.stories[job].logs[sender].append(record)
                if isinstance(event, events.TurnEnded):
                    self.ended.add(job)
            case records.Answered(job):
                self.stories[job].answers.append(record)
            case records.Interrupting(job):
                self.stories[job].interrupted = record.at
            case records.Steered(job):
                self.stories[job].steered = record
            case records.Inspected(job, state):
                self.stories[job].state = state
            case Transcript():
                self._add_transcript(record)

    def add_mark(self, call_id: str, tick: int, at: float) -> None:
        self.story_of(call_id).marks[call_id].append((tick, at))

    def _add_transcript(self, transcript: Transcript) -> None:
        own = {s.turn_id: s for s in self.submitted() if s.job.key == transcript.key}
        for entry in transcript.entries:
            if story := own.get(entry.turn_id):
                story.stored.append(entry)
            else:
                self.mishaps.append(f"{transcript.key} holds a turn that nobody submitted: {entry}")
