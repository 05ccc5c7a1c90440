"""The tokens of one attempt."""

import msgspec

from harness_claude._wire import Result, Tokens
from harness_protocol import TokenUsage, events


class Meter:
    """Counts each reply as it streams, until a result gives the total of the CLI's turn."""

    def __init__(self) -> None:
        self._settled = TokenUsage()
        self._replies: dict[str, Tokens] = {}

    def count(self, message_id: str, tokens: Tokens) -> None:
        """Take the newest counts of a reply. Those that are left out stand as they were."""
        given = {k: v for k, v in msgspec.structs.asdict(tokens).items() if v is not None}
        known = self._replies.get(message_id, tokens)
        self._replies[message_id] = msgspec.structs.replace(known, **given)

    def settle(self, result: Result) -> None:
        for tokens in result.model_usage_since_last_result.values() or [result.usage or Tokens()]:
            self._settled = self._settled.plus(_usage(tokens))
        self._replies.clear()

    def reading(self) -> events.Usage:
        total = self._settled
        for tokens in self._replies.values():
            total = total.plus(_usage(tokens))
        return events.Usage(*msgspec.structs.astuple(total))


def _usage(tokens: Tokens) -> TokenUsage:
    cached = tokens.cache_read_input_tokens
    read = (tokens.input_tokens or 0) + (cached or 0) + (tokens.cache_creation_input_tokens or 0)
    written = tokens.output_tokens or 0
    if not (read or written):  # The CLI gives zeros for what it was never told.
        return TokenUsage()
    return TokenUsage(read, written, cached, tokens.thinking_tokens or None, read + written)
