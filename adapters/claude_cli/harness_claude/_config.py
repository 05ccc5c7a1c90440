"""Adding `harnesses.claude-cli.config` to the settings that the CLI is given."""

from collections.abc import Iterator

from harness_claude import _variables as variables
from harness_claude._account import ACCOUNT_SETTINGS
from harness_claude._wire import Json
from harness_protocol import Attempt
from harness_protocol.errors import ConfigError

PLACE = "harnesses.claude-cli.config"

# What the host decides, and the keys that would change that.
_OURS = {
    "the model": ("model", "fallbackModel", "advisorModel", "agent"),
    "the account": (*ACCOUNT_SETTINGS, "customHeadersHelper", "forceLoginGatewayUrl"),
    "what needs approval": (
        *("permissions.allow", "permissions.defaultMode", "permissions.additionalDirectories"),
        "permissions.disableBypassPermissionsMode",
        *("sandbox.autoAllowBashIfSandboxed", "hooks", "disableAllHooks", "allowManagedHooksOnly"),
    ),
    "which plugins and skills load": (
        *("enabledPlugins", "prependPlugins", "appendPlugins", "extraKnownMarketplaces"),
        *("disableBundledSkills", "disableSkillShellExecution", "skillOverrides"),
    ),
    "which MCP servers load": (
        *("enableAllProjectMcpServers", "enabledMcpjsonServers"),
        *("allowedMcpServers", "deniedMcpServers"),
    ),
    "the project's instructions": ("claudeMd", "claudeMdExcludes"),
    "what sessions share": ("crossSessionInbound", "autoMemoryEnabled", "autoMemoryDirectory"),
}
_OF_THINKING = (
    "effortLevel",
    "lockedEffortLevel",
    "alwaysThinkingEnabled",
    "env.MAX_THINKING_TOKENS",
)
_SANDBOX_LIMITS = (
    *("sandbox.credentials", "sandbox.network.deniedDomains"),
    *("sandbox.filesystem.denyRead", "sandbox.filesystem.denyWrite"),
)
_SANDBOX_AGREED = (("sandbox.enabled", True), ("sandbox.failIfUnavailable", True))
_SECTIONS = (
    *("env", "permissions", "sandbox"),
    *("sandbox.credentials", "sandbox.filesystem", "sandbox.network"),
)
_LISTS = (
    *("permissions.deny", "permissions.ask", "sandbox.network.allowedDomains"),
    *(f"sandbox.filesystem.{kind}" for kind in ("allowRead", "denyRead", "denyWrite")),
    *("sandbox.filesystem.allowWrite", "sandbox.network.deniedDomains"),
)


def check_config(config: Json, own_variables: Json) -> None:
    """Raise `ConfigError` for a key that conflicts with the host in every turn."""
    for key, value in _keys(config):
        if key in _SECTIONS:
            raise ConfigError(f"{PLACE}.{key} must be an object")
        if key in _LISTS and not (isinstance(value, list) and all(type(v) is str for v in value)):
            raise ConfigError(f"{PLACE}.{key} must be a list of strings")
        for what, keys in _OURS.items():
            if key in keys:
                raise _conflict(key, f"the host, which decides {what}")
    for name in config.get("env", ()):
        if name in own_variables or not variables.is_plain(name):
            raise _conflict(f"env.{name}", "the host, which sets the CLI's own variables")


def check_config_for(attempt: Attempt, config: Json) -> None:
    """Raise `ConfigError` for a key that conflicts with an option of this attempt."""
    for key, value in _keys(config):
        if attempt.thinking and key in _OF_THINKING:
            raise _conflict(key, "the turn's thinking level")
        is_harmless = key.startswith(_SANDBOX_LIMITS) or (key, value) in _SANDBOX_AGREED
        if attempt.os_sandbox and key.startswith("sandbox.") and not is_harmless:
            raise _conflict(key, "os_sandbox, to which it can only add denials")


def merged(below: Json, above: Json) -> Json:
    """Two sets of settings as one. As in the CLI, objects merge and lists add up."""
    result = dict(below)
    for key, value in above.items():
        match result.get(key), value:
            case dict(under), dict():
                value = merged(under, value)
            case list(under), list():
                value = [*under, *(item for item in value if item not in under)]
        result[key] = value
    return result


def _keys(config: Json, prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in config.items():
        if isinstance(value, dict) and prefix + name in _SECTIONS:
            yield from _keys(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _conflict(key: str, other: str) -> ConfigError:
    return ConfigError(f"{PLACE}.{key} conflicts with {other}; remove it")
