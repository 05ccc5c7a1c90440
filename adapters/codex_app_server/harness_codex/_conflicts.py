"""Where Codex's own settings and the host's disagree, so that none is ignored in silence."""

import json
import os
from collections.abc import Iterator
from fnmatch import fnmatchcase

from harness_codex._launch import PROVIDER, Launch
from harness_codex._routes import may_have_login
from harness_codex._settings import Settings
from harness_codex._user_files import read_config, users_home, variable
from harness_codex._wire import Json
from harness_protocol import HarnessSettings
from harness_protocol.errors import ConfigError, SelectionError
from harness_protocol.transport import inherited_environment

_LOGIN_METHODS = {"apiKey": "api", "chatgpt": "chatgpt"}
_RESTRICTIONS = (
    "default_permissions",
    "sandbox_mode",
    "sandbox_workspace_write",
    "approval_policy",
    "shell_environment_policy",
    "web_search",
    "forced_login_method",
)
_UNRESTRICTED = (None, "danger-full-access", ":danger-full-access", "on-request", "live")


def require_login_method(own: Settings, kind: str | None, credential: str) -> None:
    """Raise `ConfigError` if Codex is told not to use this `kind` of OpenAI account."""
    if (method := _LOGIN_METHODS.get(kind or "")) is None:
        return
    forced, allowed = own.get("forced_login_method"), own.requirements.allowed_login_methods
    if forced not in (None, method):
        rule = f'forced_login_method = "{forced}"'
    elif allowed is not None and method not in allowed:
        rule = "managed allowed_login_methods"
    else:
        return
    raise ConfigError(f"Codex's {rule} rules out {credential}; run `codex login`")


def require_policy(own: Settings, needed: Json) -> None:
    """Raise `SelectionError` if an administrator pins a feature that the tool policy must set."""
    for key in _pinned(own, needed):
        raise SelectionError(
            f"Codex's managed requirements pin {key}, so it cannot enforce the tool policy"
        )


def notices(own: Settings, ours: Json, launch: Launch, settings: HarnessSettings) -> Iterator[str]:
    """One sentence for each setting that does not do here what it does in Codex alone."""
    for key, value in (ours | {"approvals_reviewer": "user"}).items():
        # An older Codex has our provider among its flags, which hide the user's.
        theirs = read_config(launch.home).get(key) if value == PROVIDER else own.written(key)
        if isinstance(value, bool | int | str) and theirs not in (None, value):
            yield f"the host sets Codex's {key} to {json.dumps(value)}, whatever its settings say"
    for key in _pinned(own, ours):
        yield f"Codex's managed requirements pin {key}, which the host would set otherwise"
    home = users_home(settings)
    for layer in own.layers:
        folder = layer.name.dot_codex_folder
        if layer.disabled_reason and layer.config and folder not in (None, str(home)):
            yield f"Codex ignores {folder}/config.toml until you trust that project in Codex"
    users_config = read_config(home)
    keys = [key for key in _RESTRICTIONS if users_config.get(key) not in _UNRESTRICTED]
    if launch.is_private and keys:
        yield (
            f"{home / 'config.toml'} ({', '.join(keys)}) does not apply to a provider with its "
            "own apiKey or baseUrl, unless harnesses.codex.env has CODEX_HOME"
        )
    if _wants_withheld_variables(own, launch, settings):
        yield (
            "Codex's shell_environment_policy lets through variables that the host does not give "
            "it; name those that commands need in harnesses.codex.env"
        )
    account = launch.account
    if account.credential == "CODEX_API_KEY":
        if may_have_login(settings):
            yield "CODEX_API_KEY is set, so Codex runs on that key and not on your login"
        elif variable("OPENAI_API_KEY", settings) not in (None, account.key):
            yield "CODEX_API_KEY is set, so Codex runs on that key and not on OPENAI_API_KEY"
    is_followed = account.base_url or account.default_url or own.get("openai_base_url")
    is_openai = own.provider in ("openai", PROVIDER) and account.source != "route"
    if variable("OPENAI_BASE_URL", settings) and is_openai and not is_followed:
        yield f"Codex ignores OPENAI_BASE_URL with {account.credential}; set its openai_base_url"


def _pinned(own: Settings, ours: Json) -> list[str]:
    pins = (own.requirements.feature_requirements or {}).items()
    return [f"features.{name}" for name, on in pins if ours.get(f"features.{name}", on) != on]


def _wants_withheld_variables(own: Settings, launch: Launch, settings: HarnessSettings) -> bool:
    policy = own.table("shell_environment_policy")
    patterns = policy.get("include_only") or (["*"] if policy.get("inherit") == "all" else [])
    if not patterns or policy.get("inherit") in ("core", "none"):
        return False
    withheld = os.environ.keys() - (inherited_environment() | launch.env | settings.env).keys()
    return any(fnmatchcase(name.upper(), p.upper()) for name in withheld for p in patterns)
