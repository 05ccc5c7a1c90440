"""Runtime `embedded`: the in-process loop for plain model APIs."""

from harness_embedded._harness import EmbeddedHarness
from harness_embedded._providers import PROVIDERS
from harness_embedded._settings import read_settings
from harness_protocol import Manifest, Plugin, PluginApi

__all__ = ["plugin"]


def _register(api: PluginApi) -> None:
    entry = api.harnesses.get(EmbeddedHarness.id)
    settings, has_config = read_settings(api.config), bool(entry and entry.config)
    api.register_harness(EmbeddedHarness(settings, has_native_config=has_config))
    for provider in PROVIDERS.values():
        api.register_provider(provider)


plugin = Plugin(
    "embedded",
    Manifest(description="The in-process loop for plain model APIs.", essential=True),
    _register,
)
