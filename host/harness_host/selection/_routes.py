"""Turning a model ref, such as `openai/gpt-5.5`, into a route: its API, URL, headers and key."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from harness_host.config import Agent, Config, model_key
from harness_host.config._agents import DEFAULT_PROVIDER
from harness_host.config._places import Place, mistake
from harness_host.config._shape import Endpoint, ModelEntry, ProviderEntry
from harness_protocol import Provider, Route
from harness_protocol.errors import ConfigError, InputError

Settings = tuple[Place, ModelEntry | Endpoint]

# OpenClaw keeps these switches of its own among the params. A provider would reject them.
_NOT_SENT = frozenset(
    {"thinking", "fastMode", "cacheRetention", "cacheControlTtl", "context1m", "transport"}
)

_URL = re.compile(r"(?i)https?://[^\s/]\S*")
_BAD_URL = "expected a URL that starts with http:// or https://"
_BAD_HEADER = "an HTTP header takes one line of ASCII; retype it"


class Routes:
    """Resolves refs against the config and the providers that plugins registered."""

    def __init__(self, config: Config, providers: Mapping[str, Provider]) -> None:
        self._config = config
        self._providers = providers

    def resolve(self, ref: str, agent: Agent) -> Route:
        """The route of a ref or an alias, without its key. Raises `InputError` for a bad ref."""
        provider, model = self._split(_unaliased(ref, agent))
        headers: dict[str, str] = {}
        params: dict[str, Any] = {}
        api, base_url = self._defaults(provider)
        for scope in reversed(agent.scopes):
            params |= scope.settings.params
        for _, settings in reversed(self.settings(provider, model, agent)):
            params |= settings.params
            if isinstance(settings, Endpoint):
                headers |= settings.headers
                api, base_url = settings.api or api, settings.base_url or base_url
        params = {name: value for name, value in params.items() if name not in _NOT_SENT}
        return Route(
            provider=provider,
            model=model,
            api=api,
            base_url=base_url,
            headers=headers,
            params=params,
        )

    def settings(self, provider: str, model: str, agent: Agent) -> list[Settings]:
        """Every place in the config with settings for a model, the most specific first."""
        ref = f"{provider}/{model}".lower()
        # A bare id with a slash in it would be another provider's ref.
        exact = (ref, f"{provider}/{ref}", *([] if "/" in model else [model.lower()]))
        place = ("models", "providers", provider)
        entry = self._entry(provider)
        rows = [
            ((*place, "models", index), row)
            for index, row in enumerate(entry.models)
            if model_key(row.id) in (ref, model.lower())
        ]
        wildcards = _agent_entries(agent, (f"{provider}/*",))
        return [*_agent_entries(agent, exact), *rows, *wildcards, (place, entry)]

    def authorize(self, route: Route, own_key: str | None = None) -> Route:
        """The route with its key. Raises `ConfigError` if a value is unset or cannot be sent.

        A turn that has its `own_key` does not need the config's.
        """
        place = ("models", "providers", route.provider)
        self._config.require(*place, apart_from=(*place, "apiKey") if own_key else None)
        key = own_key or self._entry(route.provider).api_key or self._default_key(route)
        route = replace(route, api_key=key.strip() if key else None)
        self._check_variables(route)
        _check_sendable(route)
        return route

    def model_refs(self) -> list[str]:
        """Every ref that the config or a provider names."""
        refs = [
            self.resolve(ref, agent).ref
            for agent in self._config.agents.values()
            for ref in (agent.model, *agent.fallbacks, *named_models(agent))
        ]
        for name, entry in self._config.providers.items():
            refs += (f"{name}/{row.id.removeprefix(f'{name}/')}" for row in entry.models)
        for name, provider in self._providers.items():
            refs += (f"{name}/{model}" for model in provider.models)
        return list(dict.fromkeys(refs))

    def _entry(self, provider: str) -> ProviderEntry:
        return self._config.providers.get(provider) or ProviderEntry()

    def _split(self, ref: str) -> tuple[str, str]:
        provider, model = ref.split("/", 1) if "/" in ref else (DEFAULT_PROVIDER, ref)
        provider, model = provider.strip().lower(), model.strip()
        if all(row.id != model for row in self._entry(provider).models):
            model = model.removeprefix(f"{provider}/")
        if not provider or not model or not ref.strip().isprintable():
            raise InputError(f"{ref!r} is not a model; write provider/model, as in openai/gpt-5.5")
        return provider, model

    def _defaults(self, name: str) -> tuple[str | None, str | None]:
        """A registered provider's API kind and base URL."""
        if (provider := self._providers.get(name)) is None:
            return None, None
        return provider.api, os.environ.get(provider.base_url_env or "") or provider.base_url

    def _check_variables(self, route: Route) -> None:
        """Blame the environment for a bad value that came from there, and not the config."""
        provider, entry = self._providers.get(route.provider), self._entry(route.provider)
        if provider is None:
            return
        url = os.environ.get(provider.base_url_env or "")
        if url and url == route.base_url != entry.base_url and not _URL.fullmatch(url):
            raise ConfigError(f"the variable {provider.base_url_env}: {_BAD_URL}")
        if route.api_key and not entry.api_key and not is_header_text(route.api_key):
            raise ConfigError(f"the variable {provider.key_env}: {_BAD_HEADER}")

    def _default_key(self, route: Route) -> str | None:
        """The key in the provider's environment variable, which goes only to the provider's URL.

        A route with no URL gets no key here, because its harness may have a login of its own.
        """
        if route.base_url is None or route.base_url != self._defaults(route.provider)[1]:
            return None
        return os.environ.get(self._providers[route.provider].key_env or "")


def _check_sendable(route: Route) -> None:
    place = ("models", "providers", route.provider)
    if route.base_url and not _URL.fullmatch(route.base_url):
        raise mistake((*place, "baseUrl"), _BAD_URL)
    texts: dict[Place, str] = {("headers", k): k + v for k, v in route.headers.items()}
    for key, text in (texts | {("apiKey",): route.api_key or ""}).items():
        if not is_header_text(text):
            raise mistake((*place, *key), _BAD_HEADER)


def is_header_text(text: str) -> bool:
    return text.isascii() and text.isprintable()


def _unaliased(ref: str, agent: Agent) -> str:
    if "/" not in ref:
        for scope in agent.scopes:
            for spelt, entry in scope.settings.models.items():
                if entry.alias == ref.strip().lower():
                    return spelt
    return ref


def _agent_entries(agent: Agent, keys: tuple[str, ...]) -> Iterator[Settings]:
    for scope in agent.scopes:
        for key in keys:
            if spelt := scope.keys.get(key):
                yield (*scope.place, "models", spelt), scope.settings.models[spelt]


def named_models(agent: Agent) -> Iterator[str]:
    """The refs that an agent has settings for."""
    for scope in agent.scopes:
        yield from (ref for ref in scope.settings.models if "/" in ref and "*" not in ref)
