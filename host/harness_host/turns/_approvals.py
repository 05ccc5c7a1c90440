"""Approvals and questions: the two ways in which a turn waits for a person."""

from collections.abc import Callable, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import asdict, replace

from harness_host._handlers import ALWAYS, DEFER, ApprovalRequest, Defer, Handlers, InputRequest
from harness_host.plugins._hooks import call_user_code
from harness_host.store._turn_records import Answer, Request
from harness_host.tools._plain import plain_record
from harness_host.turns._control import Stopper
from harness_host.turns._event_log import EventLog
from harness_host.turns._grants import Grants, action_of, may_store_hash
from harness_host.turns._requests import Requests
from harness_host.turns._transcript import Transcript
from harness_protocol import Answers, Approval, Question, Secrets, format_questions, parse_answers
from harness_protocol.errors import StorageError
from harness_protocol.events import ApprovalDecided, ApprovalRequested, InputRequested

UNANSWERED = "the request ended before it was answered"


class Approvals(Struct, kw_only=True):
    """Puts one turn's approvals and questions to the caller's `approve` and `ask` handlers.

    A handler that is missing, or that fails, counts as a refusal. `mask` is given the answers to
    secret questions. `count` is how many requests the turn has made. Only a turn that can be parked
    has `grants`. `calls_began` has, for each host call that the harness awaits, how many entries
    the turn had at its start. `ALWAYS` is tied to the `place`: workspace, access and launcher.
    """

    turn_id: str
    session: str | None
    handlers: Handlers
    requests: Requests
    events: EventLog
    transcript: Transcript
    stopper: Stopper
    secrets: Secrets
    mask: Callable[[list[str]], None]
    grants: Grants | None = None
    count: int = 0
    calls_began: dict[str, int] = {}
    place: tuple[str, ...] = ()
    _allowed: set[str] = set()
    _reasons: dict[str, str] = {}

    async def approve(self, approval: Approval, is_host_call: bool = False) -> bool:
        if self.grants is None:
            return await self._approve(approval, is_host_call, ())
        entries = reversed(self.transcript.entries)
        call = next((e for e in entries if e.call and e.call.id == approval.item_id), None)
        grants = self.grants.asked_by(approval, is_held=bool(call and call.status == "denied"))
        approved = await self.grants.use(approval)
        if approved := approved or await self._approve(approval, is_host_call, grants):
            self.grants.note_given(approval)
        return approved

    async def allow(self, action: str, *, stores: bool = True) -> None:
        """Act on the answer `ALWAYS`. Unless it `stores` the action, that lasts for this turn."""
        self._allowed.add(action)
        if stores:
            await self.requests.allow(action)

    async def ask(self, questions: Sequence[Question]) -> Answers:
        if not questions:
            return {}
        event = plain_record(InputRequested(self._next_id(), tuple(questions)))
        request = replace(self._request(event.id, self.handlers.ask), questions=tuple(questions))
        answers: Answer | None = None
        if self.handlers.ask is None:
            self.events.put(event)
            self._warn_unanswered("no ask handler is set")
        else:
            try:
                handler = partial(self.call_handler, request)
                answers = await self.requests.put(plain_record(request), event, handler)
            except StorageError as error:
                self._warn_unanswered(error.message)
        return self.with_secrets_masked(questions, answers)

    def with_secrets_masked(self, questions: Sequence[Question], given: Answer | None) -> Answers:
        """An answer for each question. From now on, those that are secret are masked."""
        answers = {q.id: given.get(q.id, []) if isinstance(given, dict) else [] for q in questions}
        self.mask([text for q in questions if q.is_secret for text in answers[q.id]])
        return answers

    async def call_handler(self, request: Request) -> Answer | Defer:
        """The handler's answer. With no handler, the request is left to `Host.answer`."""
        handler = self.handlers.approve if request.approval else self.handlers.ask
        if handler is None or handler is DEFER:
            return DEFER
        try:
            reply = await call_user_code(handler, public_form(request))
            if isinstance(reply, Defer):
                return reply
            if not request.approval:
                return parse_answers(request.questions, reply or {})
            if reply is ALWAYS:
                return "always"
            if isinstance(reply, bool):  # The string "no" would count as true.
                return reply
            raise TypeError("approve must return True or False, or else ALWAYS or DEFER")
        except Exception as error:
            if request.approval:
                self._reasons[request.id] = f"the approve handler failed: {error!r}"
                self.events.warn(self._reasons[request.id])
                return False
            # We name only the error's type, because its text may quote a secret answer.
            self._warn_unanswered(f"the ask handler raised {type(error).__name__}")
            return {}

    async def _approve(
        self, approval: Approval, is_host_call: bool, grants: tuple[str, ...]
    ) -> bool:
        action = action_of(approval, is_host_call, self.place)
        if action in self._allowed or action in self.transcript.session.allowed:
            return True
        id = self._next_id()
        event = ApprovalRequested(id=id, **asdict(approval))
        if self.handlers.approve is None:
            self.events.put(event)
            self.events.put(ApprovalDecided(id, False, "no approve handler is set"))
            return False
        # The store gets no secret, so it cannot give back the arguments of a call that has one.
        has_secret = self.secrets.redact_json(approval.arguments) is not approval.arguments
        request = replace(
            self._request(id, self.handlers.approve),
            approval=approval,
            can_run=is_host_call and not has_secret,
            grants=grants,
            action=action if may_store_hash(approval, self.secrets) else None,
        )
        answer = None
        try:
            answer = await self.requests.put(request, event, partial(self.call_handler, request))
        except StorageError as error:
            self._reasons[id] = f"the request could not be stored: {error}"
        finally:
            reason = self._reasons.pop(id, UNANSWERED if answer is None else None)
            if answer is not None or not self.stopper.is_parking:
                self.events.put(ApprovalDecided(id, is_yes(answer), None if answer else reason))
        if answer == "always":
            await self.allow(action, stores=request.action is not None)
        return is_yes(answer)

    def _request(self, id: str, handler: object) -> Request:
        return Request(
            id=id,
            session=self.session,
            turn_id=self.turn_id,
            position=min(self.calls_began.values(), default=len(self.transcript.entries)),
            is_deferred=handler is DEFER,
        )

    def _warn_unanswered(self, why: str) -> None:
        self.events.warn(f"a question went unanswered: {why}")

    def _next_id(self) -> str:
        self.count += 1
        return f"{self.turn_id}-{self.count}"


def is_yes(answer: Answer | None) -> bool:
    return answer is True or answer == "always"


def public_form(request: Request) -> ApprovalRequest | InputRequest:
    id, session, turn_id = request.id, request.session, request.turn_id
    if request.approval:
        return ApprovalRequest(id=id, session=session, turn_id=turn_id, **asdict(request.approval))
    questions, prompt = request.questions, format_questions(request.questions)
    return InputRequest(id=id, session=session, turn_id=turn_id, questions=questions, prompt=prompt)
