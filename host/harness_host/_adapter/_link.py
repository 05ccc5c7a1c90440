"""`FarLink`, the `HostLink` of an attempt whose host is at the other end of a launcher."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from msgspec.structs import replace

from harness_host._launcher.messages import Waiting
from harness_host.turns._masking import masked
from harness_protocol import Answers, Approval, Binding, Question, Secrets, ToolCall, Verdict
from harness_protocol.events import HarnessEvent, ReasoningDelta, TextDelta, ToolOutput
from harness_protocol.stdio._server import WireLink
from harness_protocol.stdio.endpoint import Endpoint
from harness_protocol.stdio.messages import AttemptParams
from harness_protocol.transport import Watchdog

Delta = TextDelta | ReasoningDelta | ToolOutput


class FarLink(WireLink):
    """Follows the host's `Waits`, and masks this machine's own keys, which the host cannot know.

    Without `host_checks`, the harness asks about each native call only for the watchdog's sake.
    """

    knows_waits = True

    def __init__(
        self,
        host: Endpoint,
        attempt_id: str,
        own_keys: Secrets,
        watchdog: Watchdog,
        on_bound: Callable[[], None],
    ) -> None:
        super().__init__(host, attempt_id)
        self._own_keys, self._watchdog, self._on_bound = own_keys, watchdog, on_bound
        self.host_checks = True
        self._held: Delta | None = None
        self._waiting = ExitStack()

    def emit(self, event: HarnessEvent, /) -> None:
        if not isinstance(event, Delta):
            self.flush()
            super().emit(masked(event, self._own_keys))
            return
        text = event.text
        if (held := self._held) and (type(held), held.item_id) == (type(event), event.item_id):
            text, self._held = held.text + text, None
        self.flush()
        text = self._own_keys.redact(text)
        end = len(text) - self._own_keys.unfinished(text)
        if end < len(text):  # The next piece may complete a key.
            self._held = replace(event, text=text[end:])
        if end:
            super().emit(replace(event, text=text[:end]))

    async def bind(self, binding: Binding, /) -> None:
        self._on_bound()
        await super().bind(binding)

    async def check_tool(self, call: ToolCall, /) -> Verdict:
        verdict = Verdict(True)
        if self.host_checks:
            verdict = await super().check_tool(masked(call, self._own_keys))
        # After a freeze, this may run before anything else has noticed that the host gave up.
        return Verdict(False, "The host is gone.") if self._watchdog.is_overdue else verdict

    async def approve(self, approval: Approval, /) -> bool:
        return await super().approve(masked(approval, self._own_keys))

    async def ask(self, questions: Sequence[Question], /) -> Answers:
        return await super().ask([masked(question, self._own_keys) for question in questions])

    def flush(self) -> None:
        if (held := self._held) is not None:
            self._held = None
            super().emit(held)

    def follow(self, state: Waiting) -> None:
        """The new state is entered before the old one is left, so that no cap sees a gap."""
        with self._waiting:
            self._waiting = ExitStack()
            if state.is_aside:
                self._waiting.enter_context(self.waits.stepping_aside())
            if state.can_give_way:
                give_way = partial(self._host.notify, "launcher/giveWay", AttemptParams(self._id))
                self._waiting.enter_context(self.waits.offering(give_way))
