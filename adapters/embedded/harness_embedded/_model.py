"""The model of one attempt: requests, their retries, and the tokens that they used."""

import random
from contextlib import nullcontext
from typing import TYPE_CHECKING

import anyio
import msgspec
from msgspec.structs import astuple

from harness_embedded._adjustments import Adjustments
from harness_embedded._apis import Reader, Request
from harness_embedded._conversation import User, reasoning_tokens, tokens
from harness_embedded._endpoint import Endpoint
from harness_embedded._failures import Refusal
from harness_embedded._model_calls import reported
from harness_embedded._outside import Outside
from harness_embedded._settings import Settings
from harness_protocol import Attempt, HostLink, TokenUsage, events, run_in_thread
from harness_protocol.errors import HostError, InvalidOutputError, ModelError, OverloadedError

if TYPE_CHECKING:
    from harness_embedded._connection import EmbeddedConnection

# Short on purpose: behind a provider that is down, a fallback model may be waiting.
_FIRST_DELAY_SECONDS = 0.25
_LONGEST_DELAY_SECONDS = 5


class Model:
    """Sends one attempt's requests, and retries those that may pass.

    `answered_by` is set if the provider rerouted a request to another model.
    """

    def __init__(
        self,
        attempt: Attempt,
        host: HostLink,
        connection: "EmbeddedConnection",
        endpoint: Endpoint,
        settings: Settings,
        outside: Outside,
    ) -> None:
        self._route, self._host, self._settings = attempt.route, host, settings
        self._traced, self._has_budget = attempt.traced, attempt.max_tokens is not None
        self._connection, self._endpoint, self._outside = connection, endpoint, outside
        self._adjustments = Adjustments(endpoint.api, attempt.route, self.warn)
        self._has_estimated = False
        self._usage = TokenUsage()
        self.answered_by: str | None = None

    def warn(self, message: str) -> None:
        self._host.emit(events.Notice(message))

    async def ask(self, request: Request, *, quietly: bool = False) -> Reader:
        """One whole reply, streamed to the host unless `quietly`. Raises a `HostError`."""
        retries = 0
        while True:
            sent = self._adjustments.apply(request)
            reader = self._endpoint.api.reader((lambda _: None) if quietly else self._host.emit)
            try:
                with reported(reader, self._host.emit) if self._traced else nullcontext():
                    await self._read(sent, reader)
            except (ModelError, InvalidOutputError) as error:
                if isinstance(error, Refusal) and self._adjustments.learn(sent, error.said):
                    reader.discard()
                    continue
                retries += 1
                delay = _delay(error, reader.should_retry, retries)
                if delay is None or retries > self._settings.max_retries:
                    raise
                reader.discard()
                count = f"retry {retries} of {self._settings.max_retries}"
                self._host.emit(events.Notice(f"{count}: {error.message}", "retry"))
                await anyio.sleep(delay)
            else:
                if reader.has_reasoned or reader.usage.reasoning_tokens:
                    self._adjustments.note_reasoning(sent, request.thinking)
                return reader

    async def _read(self, request: Request, reader: Reader) -> None:
        encode = self._endpoint.api.body
        if request.has_media:  # Encoding images can take tenths of a second.
            body = await run_in_thread(encode, request, abandon_on_cancel=True)
        else:
            body = encode(request)
        try:
            await self._connection.stream(
                self._endpoint, body, reader, self._settings.stall_seconds, self._outside
            )
        finally:
            is_unreported = reader.reply.parts and not reader.usage.total_tokens
            needs_estimate = self._has_budget and is_unreported
            self._count(self._estimate(request, reader) if needs_estimate else reader.usage)
        self._note_reroute(reader.answered_by)
        if reader.stop == "refused":
            why = f" ({reader.stop_detail})" if reader.stop_detail else ""
            raise ModelError(
                f"the provider's content filter stopped the reply{why}; rephrase the prompt"
            )
        reader.finish()
        if reader.stop is None:
            raise OverloadedError(
                f"the reply from {self._endpoint.server.host} broke off; try again"
            )
        if reader.stop == "off schema":
            reader.discard()
            reader.should_retry = reader.should_retry is not False
            kind = InvalidOutputError if request.output_schema else ModelError
            raise kind("the reply did not match its schema (schema_enforcement_failed); try again")
        if reader.flaw:
            self.warn(f"a part of the provider's stream was skipped: {reader.flaw}")

    def _estimate(self, request: Request, reader: Reader) -> TokenUsage:
        """Without this, a budget would never stop a turn on a server that reports no usage."""
        if not self._has_estimated:
            self._has_estimated = True
            self.warn("the provider reported no usage, so max_tokens is held to an estimate")
        tools = msgspec.json.encode(request.tools).decode()
        sent = tokens([User(request.instructions), User(tools), *request.messages])
        written = tokens([reader.reply]) + reasoning_tokens([reader.reply])
        return TokenUsage(sent, written, total_tokens=sent + written)

    def _count(self, usage: TokenUsage) -> None:
        if usage != TokenUsage():
            self._usage = self._usage.plus(usage)
            self._host.emit(events.Usage(*astuple(self._usage)))

    def _note_reroute(self, model: str | None) -> None:
        # A dated snapshot of the model that we asked for is no reroute.
        if (
            model
            and model != self.answered_by
            and not f"{model}-20".startswith(f"{self._route.model}-20")
        ):
            self.answered_by = model
            message = f"the provider answered with {model} instead of {self._route.model}"
            self._host.emit(events.Notice(message, "reroute"))


def _delay(error: HostError, should_retry: bool | None, retries: int) -> float | None:
    """How long to wait before a retry, or None if it is not worth one."""
    if not (error.retryable if should_retry is None else should_retry):
        return None
    if (asked := error.retry_after_seconds) is not None:
        return asked if asked <= _LONGEST_DELAY_SECONDS else None
    backoff = min(_FIRST_DELAY_SECONDS * 2.0 ** (retries - 1), _LONGEST_DELAY_SECONDS)
    return backoff * random.uniform(0.75, 1)
