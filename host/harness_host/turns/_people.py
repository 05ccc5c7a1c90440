"""Approvals and questions: the two ways in which a turn waits for a person."""

from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import asdict

from harness_host._calls import call
from harness_host._options import ApprovalRequest, InputRequest, Options
from harness_host.turns._clock import Clock
from harness_host.turns._outlet import Outlet
from harness_protocol import Answers, Approval, Question, events, format_questions, parse_answers


class People(Struct, kw_only=True):
    """Asks the caller's `approve` and `ask`. No answer, or a failure, is a no."""

    turn_id: str
    session: str | None
    options: Options
    clock: Clock
    outlet: Outlet
    keep_secret: Callable[[list[str]], None]
    _requests: int = 0

    async def approve(self, approval: Approval) -> bool:
        id, facts = self._next_id(), asdict(approval)
        self.outlet.put(events.ApprovalRequested(id=id, **facts))
        approved, reason = False, "the request ended before it was answered"
        try:
            if (approve := self.options.get("approve")) is None:
                reason = "no approve handler is set"
                return False
            request = ApprovalRequest(id=id, session=self.session, turn_id=self.turn_id, **facts)
            with self.clock.paused():
                answer = await call(approve, request)
            if not isinstance(answer, bool):  # Not truthiness: the string "no" is true.
                raise TypeError("approve must return True or False")
            approved, reason = answer, ""
        except Exception as error:
            self.outlet.warn(reason := f"the approve handler failed: {error!r}")
        finally:
            self.outlet.put(events.ApprovalDecided(id, approved, reason or None))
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
        self.outlet.put(events.InputRequested(request.id, request.questions))
        try:
            if (ask := self.options.get("ask")) is None:
                return self._unanswered(questions, "no ask handler is set")
            with self.clock.paused():
                answers = parse_answers(questions, await call(ask, request) or {})
        except Exception as error:
            # Only its type: the text may quote a secret answer.
            return self._unanswered(questions, f"the ask handler raised {type(error).__name__}")
        self.keep_secret([text for q in questions if q.is_secret for text in answers[q.id]])
        return answers

    def _unanswered(self, questions: Sequence[Question], why: str) -> Answers:
        self.outlet.warn(f"a question went unanswered: {why}")
        return parse_answers(questions, {})

    def _next_id(self) -> str:
        self._requests += 1
        return f"{self.turn_id}-{self._requests}"
