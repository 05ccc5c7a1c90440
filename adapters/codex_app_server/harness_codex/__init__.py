"""The `codex` runtime: turns on OpenAI's Codex, through `codex app-server`."""

from functools import partial

from harness_codex._app_server import AppServerSection
from harness_codex._harness import CodexHarness
from harness_codex._routes import LEGACY_PROVIDERS, RESPONSES_API, guess_auth
from harness_protocol import HarnessSettings, Manifest, Plugin, PluginApi, Provider

__all__ = ["CodexHarness", "plugin"]


def _register(api: PluginApi) -> None:
    settings = api.harnesses.get(CodexHarness.id, HarnessSettings())
    api.register_harness(CodexHarness(settings))
    for id in LEGACY_PROVIDERS:
        api.register_provider(
            Provider(
                id=id,
                api=RESPONSES_API,
                auth=partial(guess_auth, settings),
                replaced_by="openai",
                runtime=CodexHarness.id,
            )
        )


plugin = Plugin(
    "codex",
    Manifest(description="OpenAI Codex, through its app-server"),
    _register,
    (AppServerSection,),
)
