"""What a Codex child starts from, and the settings that the host gives it.

Codex is dropping its `-c` flag, so each thread brings our settings in its `config`. The few that
concern the whole process are in the private home's `config.toml`. Only an older release that cannot
do without them gets those as flags, where we may not write that file.
"""

import json
import os
import re
from functools import partial
from typing import NamedTuple
from urllib.parse import urlsplit

from harness_codex import _variables
from harness_codex._given_config import GivenConfig
from harness_codex._home import make_home
from harness_codex._program import Program, find_program, package_files, packaged_version
from harness_codex._retries import LOG_FILTER
from harness_codex._routes import OFFICIAL_URL, Account
from harness_codex._settings import Settings
from harness_codex._user_files import (
    SYSTEM_FOLDER,
    content,
    login_identity,
    read_config,
    users_home,
    variable,
)
from harness_codex._versions import NO_FLAGS_VERSION, is_before
from harness_codex._wire import Json
from harness_protocol import HarnessContext, HarnessSettings
from harness_protocol.errors import ConfigError
from harness_protocol.transport import Origin, inherited_environment

PROVIDER = "harness-host"
_KEY_VARIABLE = "HARNESS_HOST_PROVIDER_KEY"
_HEADER_VARIABLE = "HARNESS_HOST_PROVIDER_HEADER_{}"
_KEY_NAME = re.compile(r"\AHARNESS_HOST_PROVIDER_|_API_KEY\Z|\ACODEX_ACCESS_TOKEN\Z")

_REQUIRED: Json = {
    "thread_unload_delay_secs": 0,
    "features.unbounded_connection_retries": False,
    "features.goals": False,  # A goal makes Codex start turns of its own.
}
_PREFERRED: Json = {
    "tools.update_plan.enabled": True,
    "features.default_mode_request_user_input": True,
    "suppress_unstable_features_warning": True,
    "features.skill_search": False,  # It only ranks skills for Codex's metrics, in every turn.
}
_NO_SIDE_TRAFFIC: Json = {
    "analytics.enabled": False,
    "check_for_update_on_startup": False,
    "features.apps": False,
    "features.plugins": False,
}
NO_SNAPSHOT: Json = {"features.shell_snapshot": False}
"""A snapshot of the shell would write its environment to disk."""
_HOME_FILES = ("config.toml", ".env", "hooks.json", "rules/default.rules")
_SYSTEM_FILES = ("config.toml", "managed_config.toml", "requirements.toml")


class Needs(NamedTuple):
    """What a child must be started with, where only a running Codex can show that."""

    flags: bool = False
    variables: frozenset[str] = frozenset()

    def joined(self, other: "Needs") -> "Needs":
        return Needs(self.flags or other.flags, self.variables | other.variables)


class Launch:
    """The home and the variables of one child. Raises `ConfigError` if those cannot work.

    Secrets travel in `env`: any user can read a command line, and Codex logs a thread's config.
    """

    def __init__(
        self,
        program: Program,
        account: Account,
        needs: Needs,
        context: HarnessContext,
        settings: HarnessSettings,
    ) -> None:
        self.program, self.account, self._settings = program, account, settings
        self.given = GivenConfig(settings.config)
        self._process_config = _process_config(account)
        self.home = users_home(settings)
        self.is_private = account.has_private_home(settings)
        if account.source == "route":
            text = "".join(f"{line}\n" for line in _assignments(self._process_config))
            private = make_home(context.state_dir, text)
            self.home = private if self.is_private else self.home
        for url in filter(None, (account.base_url, account.default_url)):
            _require_public(url)

        # What the files already show spares most children a second start.
        own = self.given.over(Settings(read_config(self.home)))
        if self.is_private:  # Someone may have put a file of their own there.
            flags = own.provider != PROVIDER
        else:
            version = packaged_version(program)
            flags = account.has_own_provider and is_before(version, NO_FLAGS_VERSION)
        self.needs = needs.joined(Needs(flags, _variables.named_in(own, account)))
        self._passed = self.needs.variables | _variables.read_by_codex(account)
        self.env = self._environment()

    def command(self, hooks: Json) -> list[str]:
        flags = _assignments(self._process_config | hooks) if self.needs.flags else []
        return [*self.program.command, *(part for flag in flags for part in ("-c", flag))]

    def watch(self, origin: Origin) -> None:
        """Add all that the child reads only once to its origin."""
        settings = self._settings
        origin.add(partial(find_program, settings))
        origin.add(lambda: [variable(name, settings) for name in self._passed])
        for path in (*package_files(self.program), *(SYSTEM_FOLDER / n for n in _SYSTEM_FILES)):
            origin.add_file(path)
        for name in _variables.CERTIFICATES:
            origin.add_file(variable(name, settings) or "")
        if self.is_private:  # A home that was deleted and made again has a new file.
            origin.add_file(self.home / "config.toml")
            return
        origin.add(partial(users_home, settings))
        origin.add(partial(os.path.realpath, self.home))
        for name in _HOME_FILES:
            origin.add(partial(content, self.home / name))
        if self.account.source == "login":
            origin.add(partial(login_identity, self.home))

    def thread_config(self, own: Settings) -> Json:
        """Our settings for each thread, given Codex's own."""
        config = {key: value for key, value in _PREFERRED.items() if own.written(key) is None}
        config |= _REQUIRED
        if self.account.source == "route":
            config |= _NO_SIDE_TRAFFIC
        if self.account.has_own_provider:
            config["model_provider"] = PROVIDER
            config[f"model_providers.{PROVIDER}"] = self._provider(own)
        hidden = self._hidden(own)
        # We hide a key from the shell by blanking it. An `exclude` list would replace the user's.
        chosen = own.table("shell_environment_policy.set")
        config |= {f"shell_environment_policy.set.{n}": "" for n in hidden if n not in chosen}
        if hidden or self.account.source == "route":
            config |= NO_SNAPSHOT
        self.given.require_agreement(config, "the host makes that setting itself")
        if "RUST_LOG" not in self._settings.env:
            config |= _unset_in_shell("RUST_LOG", own)
        return self.given.config | config

    def _environment(self) -> dict[str, str]:
        env = {name: os.environ[name] for name in self._passed if os.environ.get(name)}
        env |= _variables.check_certificates(self.account, self._settings)
        env |= {_HEADER_VARIABLE.format(n): v for n, (_, v) in enumerate(self.account.headers)}
        env["NO_COLOR"] = "1"  # Its stderr goes into errors, and is coloured even on a pipe.
        env["RUST_LOG"] = LOG_FILTER
        if self.account.key:
            env[_KEY_VARIABLE] = self.account.key
        if self.is_private:
            env["CODEX_HOME"] = str(self.home)
        if self.program.helpers:
            env["PATH"] = os.environ.get("PATH", os.defpath) + os.pathsep + self.program.helpers
        return env

    def _hidden(self, own: Settings) -> list[str]:
        """The variables that are for Codex alone: keys, and all that its settings made us pass."""
        given = self.env | self._settings.env
        names = {name for name in given if _KEY_NAME.search(name)}
        names |= self.needs.variables & self.env.keys() - self._settings.env.keys()
        names |= _variables.credentials_in(own, self.account)  # Codex may have them from `.env`.
        return sorted(names - inherited_environment().keys())

    def _provider(self, own: Settings) -> Json:
        account = self.account
        given = {name: _HEADER_VARIABLE.format(n) for n, (name, _) in enumerate(account.headers)}
        provider: Json = {
            "name": PROVIDER,
            "base_url": account.base_url,
            "wire_api": "responses",
            "requires_openai_auth": account.source == "login",
            "request_max_retries": 0,  # Codex reports none of these, and makes them for each retry.
            "stream_max_retries": 4,
            "env_http_headers": given,
        }
        if account.base_url is None:  # It stands for Codex's built-in one, which goes by this name.
            provider["name"] = "OpenAI"
            provider["base_url"] = own.get("openai_base_url") or account.default_url or OFFICIAL_URL
            taken = {name.lower() for name in given}
            stock = () if account.is_tenant else _variables.ORGANIZATION_HEADERS.items()
            given |= {name: value for name, value in stock if name.lower() not in taken}
        if account.source == "login" and not own.get("openai_base_url"):
            del provider["base_url"]  # It depends on the kind of login.
        if account.key:
            provider["env_key"] = _KEY_VARIABLE
        return provider


def _unset_in_shell(name: str, own: Settings) -> Json:
    """The setting that adds a variable to those that the user keeps from the agent's shell.

    Codex has two forms for that, and a setting in one form discards those in the other.
    """
    policy = own.table("shell_environment_policy")
    if policy.get("filters"):
        return {f"shell_environment_policy.filters.{name}": "exclude"}
    return {"shell_environment_policy.exclude": [*(policy.get("exclude") or ()), name]}


def _process_config(account: Account) -> Json:
    """The settings that Codex reads for the whole process. Each thread completes the provider."""
    if not account.has_own_provider:
        return {}
    provider: Json = {"name": PROVIDER}
    config: Json = {"model_provider": PROVIDER, f"model_providers.{PROVIDER}": provider}
    if account.source == "login":
        provider["requires_openai_auth"] = True
    else:
        provider["base_url"] = "unset:"  # With none, Codex might ask OpenAI for its models.
        config["cli_auth_credentials_store"] = "ephemeral"  # Keeps any stored login unread.
    return config | _NO_SIDE_TRAFFIC if account.source == "route" else config


def _require_public(url: str) -> None:
    parts = urlsplit(url)
    if "@" in parts.netloc or parts.query:
        raise ConfigError(
            "Codex logs a baseUrl or OPENAI_BASE_URL, so that can hold no user, password or "
            "query; put credentials in apiKey or headers"
        )


def _assignments(settings: Json) -> list[str]:
    return [f"{key}={_toml(value)}" for key, value in settings.items()]


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_toml(k)}={_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
