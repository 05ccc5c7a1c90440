"""Our routes, token counts and model calls as attributes of the OpenTelemetry GenAI conventions."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import msgspec

from harness_protocol import Route, TokenUsage, events

Attributes = dict[str, str | bool | int | float | Sequence[str] | None]

# Each provider that the conventions name: the ids that people give it, and its endpoints' hosts.
_PROVIDERS = {
    "openai": (("codex", "openai-codex", "codex-cli"), r"api\.openai\.com"),
    "anthropic": (("claude-cli",), r"api\.anthropic\.com"),
    "aws.bedrock": (("bedrock", "amazon-bedrock"), r"bedrock-.+\.(amazonaws\.com|api\.aws)"),
    "azure.ai.openai": (("azure", "azure-openai"), r"openai\.azure\.com"),
    "azure.ai.inference": (("azure-ai",), r"(services|inference|models)\.ai\.azure\.com"),
    "gcp.gemini": (("gemini",), r"generativelanguage\.googleapis\.com"),
    "gcp.vertex_ai": (("vertex", "google-vertex"), r"(.+-)?aiplatform\.googleapis\.com"),
    "gcp.gen_ai": (("google",), r"googleapis\.com"),
    "cohere": ((), r"api\.cohere\.(ai|com)"),
    "deepseek": ((), r"api\.deepseek\.com"),
    "groq": ((), r"api\.groq\.com"),
    "ibm.watsonx.ai": (("watsonx",), r"ml\.cloud\.ibm\.com"),
    "mistral_ai": (("mistral",), r"mistral\.ai"),
    "moonshot_ai": (("moonshot",), r"api\.moonshot\.(ai|cn)"),
    "perplexity": ((), r"api\.perplexity\.ai"),
    "x_ai": (("xai",), r"api\.x\.ai"),
}

# Each attribute under `gen_ai.request`: its type, and its other names among a route's params.
_PARAMS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "max_tokens": (int, ("maxTokens", "max_completion_tokens", "max_output_tokens")),
    "temperature": (float, ()),
    "top_p": (float, ("topP",)),
    "top_k": (float, ()),
    "frequency_penalty": (float, ()),
    "presence_penalty": (float, ()),
    "seed": (int, ()),
    "stop_sequences": (list[str], ("stop",)),
}


def of_model(route: Route) -> Attributes:
    return {"gen_ai.provider.name": _provider(route), "gen_ai.request.model": route.model}


def of_request(route: Route) -> Attributes:
    """Where a route's requests go, if the config says so, and their sampling settings."""
    attributes: Attributes = {}
    attributes["server.address"], attributes["server.port"] = _server(route)
    for name, (kind, other_names) in _PARAMS.items():
        for key in route.params.keys() & {name, *other_names}:
            value = route.params[key]
            with suppress(msgspec.ValidationError):  # It is for the provider to refuse the value.
                given = [value] if isinstance(value, str) else value
                attributes[f"gen_ai.request.{name}"] = msgspec.convert(given, kind)
    return attributes


def of_response(call: events.ModelCall) -> Attributes:
    attributes: Attributes = {
        **of_usage(call.usage),
        "gen_ai.usage.cache_creation.input_tokens": call.cache_creation_tokens,
        "gen_ai.response.id": call.response_id,
        "gen_ai.response.model": call.model,
    }
    if reason := call.finish_reason or (call.error and "error"):
        attributes["gen_ai.response.finish_reasons"] = [reason]
    if call.first_chunk_at is not None:
        attributes["gen_ai.request.stream"] = True
        waited = max(call.first_chunk_at - call.started_at, 0.0)
        attributes["gen_ai.response.time_to_first_chunk"] = waited
    return attributes


def of_usage(usage: TokenUsage) -> Attributes:
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_input_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
    }


def _provider(route: Route) -> str:
    """The conventions' name for the route's host, else for its provider's id, else that id."""
    host = _server(route)[0] or ""
    for name, (_, hosts) in _PROVIDERS.items():
        if re.fullmatch(rf"(.+\.)?{hosts}", host):
            return name
    by_id = (name for name, (ids, _) in _PROVIDERS.items() if route.provider in ids)
    return next(by_id, route.provider)


def _server(route: Route) -> tuple[str | None, int | None]:
    with suppress(ValueError):  # It is for the runtime to refuse the URL.
        url = urlsplit(route.base_url or "")
        if url.hostname:
            return url.hostname, url.port or (443 if url.scheme == "https" else 80)
    return None, None
