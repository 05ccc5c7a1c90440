"""The providers that need no config."""

import os

from harness_protocol import AuthState, Provider

# Where a vendor's SDK looks for a bearer token, if it finds no key.
TOKEN_VARIABLES = {"anthropic": "ANTHROPIC_AUTH_TOKEN"}


def _provider(id: str, api: str, *models: str) -> Provider:
    key_env = f"{id.upper()}_API_KEY"

    def auth() -> AuthState:
        for variable in filter(os.getenv, (key_env, TOKEN_VARIABLES.get(id, ""))):
            return AuthState("ready", variable)
        return AuthState("missing", f"set {key_env}, or models.providers.{id}.apiKey in the config")

    return Provider(
        id=id,
        api=api,
        base_url_env=f"{id.upper()}_BASE_URL",
        key_env=key_env,
        models=models,
        auth=auth,
    )


PROVIDERS = {
    provider.id: provider
    for provider in (
        _provider("openai", "openai-responses", "gpt-5.5", "gpt-5.4", "gpt-5.4-mini"),
        _provider(
            "anthropic",
            "anthropic-messages",
            "claude-opus-4-8",
            "claude-sonnet-4-6",
            "claude-haiku-4-5",
        ),
    )
}
