"""Approvals and questions: the two ways in which a turn waits for a person."""

from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import asdict

from harness_host._handlers import ApprovalRequest, Handlers, InputRequest
from harness_host.plugins._hooks import call_user_code
from harness_host.turns._control import Clock
from harness_host.turns._event_log import EventLog
from harness_protocol import Answers, Approval, Question, Waits, format_questions, parse_answers
from harness_protocol.events import ApprovalDecided, ApprovalRequested, InputRequested


class Approvals(Struct, kw_only=True):
    """Puts one turn's approvals and questions to the caller's `approve` and `ask` handlers.

    A handler that is missing, or that fails, counts as a refusal. While a handler runs, the turn's
    clock stands still, and the turn counts against no cap. `mask` is given the answers to secret
    questions.
    """

    turn_id: str
    session: str | None
    handlers: Handlers
    clock: Clock
    events: EventLog
    mask: Callable[[list[str]], None]
    _requests: int = 0

    async def approve(self, approval: Approval) -> bool:
        id, facts = self._next_id(), asdict(approval)
        self.events.put(ApprovalRequested(id=id, **facts))
        approved, reason = False, "the request ended before it was answered"
        try:
            if (approve := self.handlers.approve) is None:
                reason = "no approve handler is set"
                return False
            request = ApprovalRequest(id=id, session=self.session, turn_id=self.turn_id, **facts)
            with self.clock.paused(), Waits.current().stepping_aside():
                answer = await call_user_code(approve, request)
            if not isinstance(answer, bool):  # The string "no" would count as true.
                raise TypeError("approve must return True or False")
            approved, reason = answer, ""
        except Exception as error:
            self.events.warn(reason := f"the approve handler failed: {error!r}")
        finally:
            self.events.put(ApprovalDecided(id, approved, reason or None))
        return approved

    async def ask(self, questions: Sequence[Question]) -> Answers:
        if not questions:
            return {}
        request = InputRequest(
            id=self._next_id(),
            session=self.session,
            turn_id=self.turn_id,
            questions=tuple(questions),
            prompt=format_questions(questions),
        )
        self.events.put(InputRequested(request.id, request.questions))
        try:
            if (ask := self.handlers.ask) is None:
                return self._unanswered(questions, "no ask handler is set")
            with self.clock.paused(), Waits.current().stepping_aside():
                answers = parse_answers(questions, await call_user_code(ask, request) or {})
        except Exception as error:
            # We name only the error's type, because its text may quote a secret answer.
            return self._unanswered(questions, f"the ask handler raised {type(error).__name__}")
        self.mask([text for q in questions if q.is_secret for text in answers[q.id]])
        return answers

    def _unanswered(self, questions: Sequence[Question], why: str) -> Answers:
        self.events.warn(f"a question went unanswered: {why}")
        return parse_answers(questions, {})

    def _next_id(self) -> str:
        self._requests += 1
        return f"{self.turn_id}-{self._requests}"
