"""One streamed request through a vendor's SDK.

The SDK supplies versioning, tracing and the connection pool. Its reply types are passed
over: compatible servers bend them, and they cost more to build than the rest of a delta's path.
"""

import importlib
import re
import ssl
import time
from contextvars import ContextVar
from functools import partial
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any

import anyio
import httpx2

from harness_embedded._apis import Reader
from harness_embedded._endpoint import Endpoint, Server
from harness_embedded._failures import http_failure, should_retry
from harness_embedded._outside import Outside
from harness_protocol import keep_from_forks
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
_PROXY_REFUSALS = "^40[137]|(?i:auth|password)"
_NEUTRAL_HEADERS = ("accept", "content-type", "user-agent", "anthropic-version", "x-stainless-")

# All attempts share one client, and the SDK passes nothing of ours on to it.
_outside: ContextVar[Outside] = ContextVar("outside")


class EmbeddedConnection:
    """A vendor SDK's client for one server. Making one blocks, since it imports the SDK."""

    def __init__(self, server: Server) -> None:
        self.server = server
        network = server.network.client_options(may_redirect=False)
        cookies = CookieJar(DefaultCookiePolicy(allowed_domains=() if server.for_tenants else None))
        self._sdk = importlib.import_module(server.api.sdk)
        # An SDK would put the path after a query, such as Azure's `?api-version=`.
        base_url, mark, query = server.base_url.partition("?")
        self._path = f"{server.api.path}{mark}{query}"
        try:
            self._client = getattr(self._sdk, _CLASSES[server.api.sdk])(
                api_key="unused",  # Given no key, an SDK would look for the user's own.
                base_url=server.api.root(base_url),
                max_retries=0,
                http_client=_through_outside(self._sdk.DefaultAsyncHttpxClient)(
                    follow_redirects=False,
                    cookies=cookies,
                    event_hooks={"request": [_trace]},
                    **network,
                ),
            )
        except httpx2.InvalidURL:
            raise ConfigError(f"the base URL at {server.host} is not valid; correct it") from None
        # The SDK adds headers from the environment, whoever serves the URL. The endpoint has those
        # that are meant for it.
        added = (name.title() for name in ("Authorization", *self._client.default_headers))
        unwanted = (name for name in added if not name.lower().startswith(_NEUTRAL_HEADERS))
        self._omitted = dict.fromkeys(unwanted, self._sdk.Omit())

    async def aclose(self) -> None:
        await self._client.close()

    async def stream(
        self,
        endpoint: Endpoint,
        body: bytes,
        reader: Reader,
        stall_seconds: float,
        outside: Outside,
    ) -> None:
        """Feed the reply's events to `reader`. Raises a `HostError` that names the cause."""
        outside.reply_id = reader.id
        _outside.set(outside)
        try:
            response = await self._post(endpoint, body, stall_seconds)
            try:
                reader.answered_by = response.headers.get("openai-model")
                reader.should_retry = should_retry(response.status_code, response.headers)
                await _read(response, reader)
            finally:
                with anyio.move_on_after(1, shield=True):
                    await response.aclose()
        except self._sdk.APIStatusError as error:
            reader.should_retry = should_retry(error.response.status_code, error.response.headers)
            raise self._status_failure(endpoint, error.response) from None
        except (self._sdk.APIConnectionError, httpx2.RequestError, OSError) as error:
            cause = error.__cause__ if isinstance(error, self._sdk.APIConnectionError) else error
            raise self._transport_failure(cause or error, stall_seconds) from None

    async def _post(self, endpoint: Endpoint, body: bytes, stall_seconds: float) -> httpx2.Response:
        response: httpx2.Response = await self._client.post(
            self._path,
            cast_to=httpx2.Response,
            content=body,
            stream=True,
            options={
                "headers": self._omitted | endpoint.headers,
                "timeout": httpx2.Timeout(stall_seconds, connect=_CONNECT_SECONDS),
            },
        )
        return response

    def _status_failure(self, endpoint: Endpoint, response: httpx2.Response) -> HostError:
        if response.status_code == 407 and self.server.network.proxy:
            return self._proxy_refusal("HTTP 407")
        failure = http_failure(response.status_code, response.content, response.headers)
        if isinstance(failure, AuthError) and endpoint.key is None:
            return AuthError(f"{failure.message} (none is set for {self.server.host})")
        if isinstance(failure, AuthError) and self.server.for_tenants:
            said = failure.message.rpartition("; ")[0]
            return AuthError(f"{said}; check the key that credentials gave")
        return failure

    def _proxy_refusal(self, said: object) -> ConfigError:
        return ConfigError(
            f"the proxy in {self.server.network.proxy_variable} refused to connect to "
            f"{self.server.host} ({said}); check its login, or exempt the host in NO_PROXY"
        )

    def _transport_failure(self, cause: BaseException, stall_seconds: float) -> HostError:
        host, network = self.server.host, self.server.network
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
        if isinstance(cause, httpx2.ProxyError) and re.search(_PROXY_REFUSALS, str(cause)):
            return self._proxy_refusal(cause)
        untrusted = _certificate_error(cause)
        failed = (
            f"the connection to {host} failed ({str(untrusted or cause) or type(cause).__name__})"
        )
        if untrusted:
            if network.ca_variable:
                return ConfigError(f"{failed}; check the certificates in {network.ca_variable}")
            return OverloadedError(f"{failed}; to trust a private CA, name it in SSL_CERT_FILE")
        proxy = f", and so is the proxy in {network.proxy_variable}," if network.proxy else ""
        return OverloadedError(
            f"{failed}; check that the server is up{proxy} and that baseUrl is right"
        )


def _through_outside(client: Any) -> Any:
    """An SDK's HTTP client class, changed so that the attempt's `Outside` sends its requests."""

    class Client(client):  # type: ignore[misc]
        async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
            return await _outside.get().send(request, partial(super().send, request, **options))

    return Client


def _certificate_error(error: BaseException | None) -> BaseException | None:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error


async def _trace(request: httpx2.Request) -> None:
    """Keep new connections from forks, or the provider would not see an interrupt close one."""

    async def on_step(step: str, facts: dict[str, Any]) -> None:
        if step.endswith(".connect_tcp.complete"):
            keep_from_forks(facts["return_value"].get_extra_info("socket"))

    request.extensions["trace"] = on_step


async def _read(response: httpx2.Response, reader: Reader) -> None:
    response.encoding = "utf-8-sig"  # As for every event stream, whatever its header says.
    # We leave the loop by cancelling it, since `break` would leave the generators under it open.
    failure: HostError | None = None
    with anyio.CancelScope() as reading:
        async for event in httpx2.EventSource(response, max_event_size=MAX_EVENT_BYTES):
            if failure or reader.is_over or not event.data:
                continue
            reader.first_chunk = reader.first_chunk or (time.time(), event.data)
            try:
                reader.feed(event.data)
            except HostError as error:
                failure = error
                reading.cancel()
            if reader.is_over:
                reading.deadline = anyio.current_time() + _DRAIN_SECONDS
    if failure:
        raise failure
