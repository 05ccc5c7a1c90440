"""A made-up ledger of submitted turns, in which tests plant faults."""

from msgspec.structs import replace

from benchmarks.real_soak.durable import records
from benchmarks.real_soak.durable.checks import CHECKS
from benchmarks.real_soak.durable.ledger import INSPECTOR, Ledger, Life, Request
from benchmarks.real_soak.durable.plan import Call, Job
from benchmarks.real_soak.records import StoredEntry, Transcript
from benchmarks.real_soak.words import answer_to, word
from harness_host import TurnResult, events
from harness_protocol import ErrorInfo

CALL = Call("soak0x1c0", "guarded_mark")
READER = "reader"


class Run:
    """The ledger of a healthy session: a plain turn from 1 to 9, and then `story`.

    That is begun by `first` at 102 and parked. It is approved at 104, and `second` goes on with it
    at 105. Its tool runs at 106, and it ends at 109.
    """

    def __init__(self, runtime="codex", beside=()):
        plain = Job(0, 0, runtime, "talk")
        job = Job(0, 1, runtime, "approve", replies=((CALL, *beside),))
        self.ledger = ledger = self.new_ledger([[plain, job]])
        self.earlier, self.story = ledger.sessions[0]
        self.first, self.second = Life("first", 30), Life("second", 0.5)
        ledger.lives = {"first": self.first, "second": self.second}
        self._play(self.earlier, 0, [], [])
        history = [word(plain, "prompt"), word(plain, "answer")]
        tool_events = [
            events.ToolStarted("call", CALL.tool, {"name": CALL.id}),
            events.ApprovalRequested(id="request", tool=CALL.tool),
            events.ApprovalDecided("request", True),
            events.ToolFinished("call", "completed", CALL.result),
        ]
        self._play(self.story, 100, history, tool_events)
        ledger.add("desk", records.Answered(job.id, "request", CALL.id, True, 104, True))
        ledger.add("second", records.Took("turn-1", at=105))
        ledger.add_mark(CALL.id, 0, 106)
        words = [*history, word(job, "prompt")]
        self.story.requests.append(Request(107, words, [CALL.id], [CALL.id]))

    def new_ledger(self, plan):
        return Ledger(plan)

    def _play(self, story, start, history, tool_events):
        job, add = story.job, self.ledger.add
        id, text = f"turn-{job.number}", answer_to(job)
        add("first", records.Took(id, at=start + 2))  # A worker can be quicker than the submitter.
        add("submitter", records.Submitted(job.id, id, at=start + 1))
        story.requests.append(Request(start + 3, [*history, word(job, "prompt")], [], []))
        log = [events.TurnStarted(id), *tool_events, events.Message("answer", text)]
        log.append(events.TurnEnded(TurnResult(status="completed", text=text, replay_safe=False)))
        for reader, at in ((READER, start + 9), (INSPECTOR, 1000)):
            for seq, event in enumerate(log, 1):
                add(reader, records.Saw(job.id, 10 * seq, event, at=at))
        add(INSPECTOR, records.Inspected(job.id, "ended"))
        entry = StoredEntry(id, "completed", "user", str(word(job, "prompt")))
        add(INSPECTOR, Transcript(job.key, [entry]))

    @property
    def sent(self):
        """The words of the last request."""
        return self.story.requests[-1].words

    def edit(self, kind, *replacements):
        """Put other events in the place of those of a kind, for every reader."""
        for log in self.story.logs.values():
            log[:] = [
                replace(saw, seq=saw.seq + number, event=event)
                for saw in log
                for number, event in enumerate(
                    replacements if isinstance(saw.event, kind) else [saw.event]
                )
            ]

    def end(self, status, kind=None, *, replay_safe=False, text=""):
        error = kind and ErrorInfo(kind=kind, message="it went wrong")
        result = TurnResult(status=status, error=error, replay_safe=replay_safe, text=text)
        self.edit(events.TurnEnded, events.TurnEnded(result))
        self.story.stored[0].turn_status = status

    def answer(self, **changes):
        self.story.answers[0] = replace(self.story.answers[0], **changes)

    def restart(self, at):
        """Another worker sends the turn's message anew."""
        self.ledger.add("second", records.Took("turn-1", at=at))
        self.story.requests.append(self.story.requests[0]._replace(at=at + 0.1))
        self.story.requests.sort()

    def judge(self):
        return CHECKS.judge(self.ledger)

    def findings(self):
        return "\n".join(finding.message for finding in self.judge())
