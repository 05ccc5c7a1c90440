"""What a turn's attempts add up to."""

from collections.abc import Sequence
from functools import reduce

from msgspec.structs import replace

from harness_host.turns._attempt import AttemptRun
from harness_host.turns._request import Request
from harness_protocol import AttemptSummary, ErrorInfo, Secrets, TokenUsage, TurnResult, is_silent
from harness_protocol.errors import InvalidOutputError


def sum_up(
    attempts: Sequence[AttemptRun], refused: AttemptSummary | None, request: Request
) -> TurnResult:
    """Deliver the last attempt's answer, unless the model after it was `refused`."""
    summaries = (*(attempt.summary for attempt in attempts), *([refused] if refused else []))
    end, usages = summaries[-1], (attempt.projection.usage for attempt in attempts)
    result = TurnResult(
        status=end.status,
        outcome=end.outcome,
        model=end.model,
        runtime=end.runtime,
        attempts=summaries,
        error=end.error,
        usage=reduce(TokenUsage.plus, usages, TokenUsage()),
    )
    return result if refused else _checked(_with_answer(result, attempts[-1]), request)


def as_failed(result: TurnResult, error: ErrorInfo) -> TurnResult:
    """The result of a turn that failed after all. It keeps whatever was said."""
    return replace(result, status="failed", error=error, outcome=None, silent=False)


def redacted(result: TurnResult, secrets: Secrets) -> TurnResult:
    """The result with no secret in its errors, which is where keys turn up."""

    def clean(error: ErrorInfo | None) -> ErrorInfo | None:
        return error and replace(error, message=secrets.redact(error.message))

    attempts = tuple(replace(attempt, error=clean(attempt.error)) for attempt in result.attempts)
    return replace(result, error=clean(result.error), attempts=attempts)


def _with_answer(result: TurnResult, last: AttemptRun) -> TurnResult:
    text, media = last.projection.messages.finish(), tuple(last.projection.media)
    return replace(
        result,
        text="" if is_silent(text) else text,
        media=media,
        silent=is_silent(text, has_media=bool(media)) and result.status == "completed",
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
        return as_failed(result, error.info)
