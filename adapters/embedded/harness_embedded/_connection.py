"""One streamed request through a vendor's SDK.

The SDK supplies authentication, versioning and the connection pool. Its reply types are passed
over: compatible servers bend them, and they cost more to build than the rest of a delta's path.
"""

import importlib
import json
from collections.abc import Mapping
from typing import Any

import anyio
import httpx2

from harness_embedded._apis import Json, Reader
from harness_embedded._endpoint import Endpoint
from harness_embedded._failures import http_failure
from harness_protocol.errors import (
    AuthError,
    ConfigError,
    HostError,
    ModelError,
    OverloadedError,
    ProtocolError,
    StalledError,
)

MAX_EVENT_BYTES = 64 << 20
_CONNECT_SECONDS = 10
_DRAIN_SECONDS = 0.5  # Reading a finished stream to its end lets the connection be used again.
_CLASSES = {"openai": "AsyncOpenAI", "anthropic": "AsyncAnthropic"}
_NEUTRAL_HEADERS = ("accept", "content-type", "user-agent", "anthropic-version", "x-stainless-")


class EmbeddedConnection:
    """A vendor SDK's client for one endpoint. Making one blocks, since it imports the SDK."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._sdk = importlib.import_module(endpoint.api.sdk)
        # An SDK would put the path after a query, such as Azure's `?api-version=`.
        base_url, mark, query = endpoint.base_url.partition("?")
        self._path = f"{endpoint.api.path}{mark}{query}"
        self._client = getattr(self._sdk, _CLASSES[endpoint.api.sdk])(
            # Given no key, an SDK would look for the user's own.
            api_key=endpoint.key or "unused",
            base_url=endpoint.api.root(base_url),
            max_retries=0,
            http_client=self._sdk.DefaultAsyncHttpxClient(follow_redirects=False),
        )
        self._headers = self._own_headers()

    async def aclose(self) -> None:
        await self._client.close()

    async def stream(
        self, body: Json, headers: Mapping[str, str], reader: Reader, stall_seconds: float
    ) -> None:
        """Feed the reply's events to `reader`. Raises a `HostError` that names the cause."""
        try:
            response = await self._post(body, headers, stall_seconds)
            try:
                reader.answered_by = response.headers.get("openai-model")
                await _read(response, reader)
            finally:
                with anyio.move_on_after(1, shield=True):
                    await response.aclose()
        except self._sdk.APIStatusError as error:
            refusal = error.response
            failure = http_failure(refusal.status_code, refusal.content, refusal.headers)
            if isinstance(failure, AuthError) and self._endpoint.key is None:
                failure = AuthError(f"{failure.message} (none is set for {self._endpoint.host})")
            raise failure from None
        except (self._sdk.APIConnectionError, httpx2.RequestError, OSError) as error:
            cause = error.__cause__ if isinstance(error, self._sdk.APIConnectionError) else error
            raise self._transport_failure(cause or error, stall_seconds) from None

    async def _post(
        self, body: Json, headers: Mapping[str, str], stall_seconds: float
    ) -> httpx2.Response:
        given = {name.title(): value.strip() for name, value in headers.items()}
        response: httpx2.Response = await self._client.post(
            self._path,
            cast_to=httpx2.Response,
            content=json.dumps(body, ensure_ascii=False).encode(errors="replace"),
            stream=True,
            options={
                "headers": self._headers | given,
                "timeout": httpx2.Timeout(stall_seconds, connect=_CONNECT_SECONDS),
            },
        )
        return response

    def _own_headers(self) -> dict[str, Any]:
        endpoint, omit = self._endpoint, self._sdk.Omit()
        headers: dict[str, Any] = {}
        if not endpoint.is_vendor:
            # The SDK adds the vendor's organisation and custom headers from the environment.
            names = (name.title() for name in self._client.default_headers)
            headers = {n: omit for n in names if not n.lower().startswith(_NEUTRAL_HEADERS)}
        headers["Authorization"] = f"Bearer {endpoint.key}" if endpoint.key else omit
        if endpoint.key and endpoint.api.key_header:
            headers[endpoint.api.key_header] = endpoint.key
        return headers

    def _transport_failure(self, cause: BaseException, stall_seconds: float) -> HostError:
        host = self._endpoint.host
        if isinstance(cause, httpx2.ReadTimeout):
            return StalledError(
                f"{host} sent nothing for {stall_seconds:g} s; if the model is only slow, "
                "raise plugins.entries.embedded.config.stallSeconds"
            )
        if isinstance(cause, httpx2.LocalProtocolError):
            return ConfigError(f"the provider's headers cannot be sent: {cause}")
        if isinstance(cause, httpx2.SSEError):
            if str(MAX_EVENT_BYTES) in str(cause):  # It has no class of its own.
                return ProtocolError(
                    f"{host} sent an event over the limit of {MAX_EVENT_BYTES >> 20} MiB"
                )
            return ModelError(f"{host} sent no usable stream; check baseUrl and api ({cause})")
        return OverloadedError(
            f"the connection to {host} failed ({str(cause) or type(cause).__name__}); "
            "check that the server is up and that baseUrl is right"
        )


async def _read(response: httpx2.Response, reader: Reader) -> None:
    # We leave the loop by cancelling it, since `break` would leave the generators under it open.
    failure: HostError | None = None
    with anyio.CancelScope() as reading:
        async for event in httpx2.EventSource(response, max_event_size=MAX_EVENT_BYTES):
            if failure or reader.is_over or not event.data:
                continue
            try:
                reader.feed(event.data)
            except HostError as error:
                failure = error
                reading.cancel()
            if reader.is_over:
                reading.deadline = anyio.current_time() + _DRAIN_SECONDS
    if failure:
        raise failure
