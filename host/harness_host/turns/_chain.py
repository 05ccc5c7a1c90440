"""A turn's attempts, one model after another, and the result that they add up to."""

from dataclasses import dataclass, field
from functools import reduce

from msgspec.structs import replace

from harness_host.turns._attempt import AttemptRun
from harness_host.turns._request import Request
from harness_protocol import AttemptSummary, TokenUsage, TurnResult, is_silent
from harness_protocol.errors import HostError, InvalidOutputError

MODEL_FAILURES = ("auth", "rate_limit", "usage_limit", "overloaded")


@dataclass
class Chain:
    attempts: list[AttemptRun] = field(default_factory=list)
    refused: AttemptSummary | None = None

    def has_tried(self, ref: str) -> bool:
        return any(attempt.choice.route.ref == ref for attempt in self.attempts)

    def reason_to_go_on(self) -> str | None:
        """Why the next model should be tried, or None if this turn must end here."""
        last = self.attempts[-1]
        summary = last.summary
        if not last.replay_safe:
            return None
        if summary.error is not None:
            return summary.error.message if summary.error.kind in MODEL_FAILURES else None
        return summary.outcome and f"its answer was {summary.outcome}"

    def refuse(self, model: str, error: HostError) -> None:
        """No runtime could be selected for the next model, which ends the chain."""
        self.refused = AttemptSummary(model=model, runtime=None, status="failed", error=error.info)

    def result(self, request: Request | None) -> TurnResult:
        """Deliver the last attempt's answer, and sum up. With no attempt, the turn was stopped."""
        summaries = [attempt.summary for attempt in self.attempts]
        summaries += [self.refused] if self.refused else []
        if not summaries:
            return TurnResult(status="interrupted")
        end = summaries[-1]
        result = TurnResult(
            status=end.status,
            outcome=end.outcome,
            model=end.model,
            runtime=end.runtime,
            attempts=tuple(summaries),
            error=end.error,
            usage=reduce(
                TokenUsage.plus, (a.projection.usage for a in self.attempts), TokenUsage()
            ),
        )
        if self.refused or request is None:
            return result
        return _checked(_with_answer(result, self.attempts[-1]), request)


def _with_answer(result: TurnResult, last: AttemptRun) -> TurnResult:
    text, media = last.projection.messages.finish(), tuple(last.projection.media)
    has_token = is_silent(text)
    return replace(
        result,
        text="" if has_token else text,
        media=media,
        silent=has_token and not media and result.status == "completed",
        runtime_version=last.harness.version,
        thread=last.thread.state if last.thread and last.began else None,
        replay_safe=last.replay_safe,
    )


def _checked(result: TurnResult, request: Request) -> TurnResult:
    if request.output is None or result.status != "completed":
        return result
    try:
        return replace(result, output=request.output.parse(result.text))
    except InvalidOutputError as error:
        return replace(result, status="failed", error=error.info, silent=False, outcome=None)
