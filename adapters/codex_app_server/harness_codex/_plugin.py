"""The plugin: the harness, and the providers of older model refs."""

from functools import partial

from harness_codex._harness import CodexHarness
from harness_codex._routes import LEGACY_PROVIDERS, RESPONSES_API, guess_auth
from harness_protocol import HarnessSettings, Manifest, Plugin, PluginApi, Provider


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


plugin = Plugin("codex", Manifest(description="OpenAI Codex, through its app-server"), _register)
