"""Counting an attempt's tokens and its cost."""

from collections.abc import Iterable
from functools import reduce

import msgspec
from msgspec.structs import astuple

from harness_claude._wire import Result, Tokens
from harness_protocol import TokenUsage, events


class UsageCounter:
    """Counts an attempt's tokens as each reply streams, until a result gives the exact total.

    A subagent's replies are not streamed to us, so `meter` takes them from the thread's totals.
    `baseline` is what those totals were at the last result, or None if we do not know.
    """

    def __init__(self) -> None:
        self.baseline: TokenUsage | None = None
        self._settled = TokenUsage()
        self._replies: dict[str, Tokens] = {}
        self._unstreamed = TokenUsage()

    def count(self, message_id: str, tokens: Tokens) -> None:
        """Take the newest counts of a reply. Those that are left out stand as they were."""
        given = {k: v for k, v in msgspec.structs.asdict(tokens).items() if v is not None}
        known = self._replies.get(message_id, tokens)
        self._replies[message_id] = msgspec.structs.replace(known, **given)

    def meter(self, totals: TokenUsage, baseline: TokenUsage) -> bool:
        """Take the thread's totals, which were asked for at `baseline`. True if they add tokens."""
        if baseline is not self.baseline:  # A result has overtaken them.
            return False
        counted = astuple(baseline.plus(total_of(self._replies.values())))
        rest = zip(astuple(totals), counted, strict=True)
        unstreamed = TokenUsage(*(max((a or 0) - (b or 0), 0) or None for a, b in rest))
        if (unstreamed.total_tokens or 0) <= (self._unstreamed.total_tokens or 0):
            return False
        self._unstreamed = unstreamed
        return True

    def settle(self, result: Result) -> None:
        models = result.model_usage_since_last_result.values()
        self._settled = self._settled.plus(total_of(models or [result.usage or Tokens()]))
        for model in models:  # The result's own `total_cost_usd` is that of the whole thread.
            if model.cost_usd and model.cost_basis != "unknown":
                self._settled = self._settled.plus(TokenUsage(cost_usd=model.cost_usd))
        self._replies.clear()
        self._unstreamed = TokenUsage()
        if result.model_usage:
            self.baseline = total_of(result.model_usage.values())

    def reading(self) -> events.Usage:
        total = self._settled.plus(total_of(self._replies.values())).plus(self._unstreamed)
        return events.Usage(*astuple(total))


def total_of(counts: Iterable[Tokens]) -> TokenUsage:
    return reduce(TokenUsage.plus, map(token_usage, counts), TokenUsage())


def token_usage(tokens: Tokens) -> TokenUsage:
    cached = tokens.cache_read_input_tokens
    read = (tokens.input_tokens or 0) + (cached or 0) + (tokens.cache_creation_input_tokens or 0)
    written = tokens.output_tokens or 0
    if not (read or written):  # The CLI gives zeros for what it was never told.
        return TokenUsage()
    return TokenUsage(read, written, cached, tokens.thinking_tokens or None, read + written)
