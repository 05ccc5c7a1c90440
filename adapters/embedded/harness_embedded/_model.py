"""The model of one attempt: requests, their retries, and the tokens that they used."""

import random

import anyio
from msgspec.structs import astuple

from harness_embedded._apis import Reader, Request
from harness_embedded._endpoint import Endpoint
from harness_embedded._pool import ConnectionPool
from harness_embedded._settings import Settings
from harness_protocol import HostLink, Route, TokenUsage, events
from harness_protocol.errors import ModelError, OverloadedError

# Short on purpose: behind a provider that is down, a fallback model may be waiting.
_FIRST_DELAY_SECONDS = 0.25
_LONGEST_DELAY_SECONDS = 5


class Model:
    """Sends one attempt's requests, and retries those that may pass.

    `answered_by` is set if the provider rerouted a request to another model.
    """

    def __init__(
        self, route: Route, host: HostLink, pool: ConnectionPool, settings: Settings
    ) -> None:
        self._route, self._host, self._pool, self._settings = route, host, pool, settings
        self._endpoint = Endpoint.of(route)
        self._usage = TokenUsage()
        self.answered_by: str | None = None

    async def ask(self, request: Request, *, quietly: bool = False) -> Reader:
        """One whole reply, streamed to the host unless `quietly`. Raises a `HostError`."""
        retries = 0
        while True:
            reader = self._endpoint.api.reader((lambda _: None) if quietly else self._host.emit)
            try:
                await self._read(request, reader)
            except ModelError as error:
                retries += 1
                delay = _delay(error, retries)
                if delay is None or retries > self._settings.max_retries:
                    raise
                for text in () if quietly else reader.texts.values():
                    self._host.emit(events.MessageDiscarded(text.item_id))
                count = f"retry {retries} of {self._settings.max_retries}"
                self._host.emit(events.Notice(f"{count}: {error.message}", "retry"))
                await anyio.sleep(delay)
            else:
                return reader

    async def _read(self, request: Request, reader: Reader) -> None:
        connection = await self._pool.get(self._endpoint)
        body = self._endpoint.api.body(request)
        try:
            await connection.stream(body, self._route.headers, reader, self._settings.stall_seconds)
        finally:
            self._count(reader.usage)
        self._note_reroute(reader.answered_by)
        if reader.stop is None:
            raise OverloadedError(f"the reply from {self._endpoint.host} broke off; try again")
        if reader.stop == "refused":
            raise ModelError("the provider's content filter stopped the reply; rephrase the prompt")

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


def _delay(error: ModelError, retries: int) -> float | None:
    """How long to wait before a retry, or None if it is not worth one."""
    if not error.retryable:
        return None
    if (asked := error.retry_after_seconds) is not None:
        return asked if asked <= _LONGEST_DELAY_SECONDS else None
    backoff = min(_FIRST_DELAY_SECONDS * 2.0 ** (retries - 1), _LONGEST_DELAY_SECONDS)
    return backoff * random.uniform(0.75, 1)
