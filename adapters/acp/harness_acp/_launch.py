"""The command and the variables that make a known agent honour an attempt's options.

ACP has no field for most options, and agents read these only at their start. So a session gets a
new child whenever they change.
"""

import os
import pwd
import shlex
import shutil
from typing import Any

import msgspec
from msgspec.structs import replace

from harness_protocol import Attempt, HarnessSettings, Route
from harness_protocol.errors import AuthError, ConfigError, SelectionError

_SCRIPT = os.path.join(os.path.dirname(os.path.realpath(__file__)), "_turn_env.sh")
_KEY = "HARNESS_HOST_API_KEY"
_MOST_VARIABLE_BYTES = 130_000  # Linux starts no program that has a variable of 128 KiB.
_OFFICIAL_URLS = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}
_CODEX_PROVIDER = "harness-host"
# Each of these outranks `apiKeyHelper`, or sends the request elsewhere.
_CLAUDE_LOGINS = (
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "ANTHROPIC_CUSTOM_HEADERS",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS",
    "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_GATEWAY",
    "CLAUDE_CODE_USE_MANTLE",
    "CLAUDE_CODE_USE_VERTEX",
)
# Claude's modes give way to any `allow` rule in its settings. These rules do not.
_CLAUDE_ASKS = {
    "permissions": {
        "ask": [
            "Bash",
            "PowerShell",
            "Edit",
            "Write",
            "NotebookEdit",
            "EnterWorktree",
            "ExitWorktree",
        ]
    },
    "sandbox": {"autoAllowBashIfSandboxed": False},
}
_CLAUDE_OPTIONS = {
    # Some releases pay for one more model request after each turn, to guess the next prompt.
    "promptSuggestions": False,
    # Each of these would have Claude start a turn of its own later.
    "env": {"CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1"},
    "disallowedTools": ["CronCreate", "Monitor", "ScheduleWakeup", "Workflow"],
}


def for_any_agent(settings: HarnessSettings, attempt: Attempt) -> HarnessSettings:
    """The limits that codex-acp needs even before we know that it is the agent. Others ignore them.

    A goal would make Codex start turns of its own. And it runs a command unasked if its sandbox
    allows it, so only the lack of a shell can keep a rule against commands.
    """
    off = ("goals", "shell_tool") if "exec" in attempt.denied_tools else ("goals",)
    return _with_json(settings, "CODEX_CONFIG", {"features": dict.fromkeys(off, False)})


def for_codex(settings: HarnessSettings, attempt: Attempt) -> HarnessSettings:
    features: dict[str, bool] = {}
    config: dict[str, Any] = {"features": features}
    if attempt.env or attempt.credentials:
        features["shell_snapshot"] = False  # It would write the variables to disk.
    if attempt.env and os.path.basename(shell := _login_shell()) != "bash":
        raise SelectionError(
            f"codex-acp runs commands in the login shell, {shell}, and env needs bash; leave env "
            "out, or use the runtime codex"
        )
    if not attempt.project_instructions:
        config["project_doc_max_bytes"] = 0
    if attempt.max_tool_calls is not None:  # It does not report the calls of a subagent.
        features |= {"multi_agent": False, "multi_agent_v2": False}
        config["agents"] = {"enabled": False}
    if attempt.credentials:
        url = _endpoint(attempt.route, "openai", "openai-responses")
        provider = {"name": _CODEX_PROVIDER, "base_url": url, "env_key": _KEY}
        config |= {
            "model_provider": _CODEX_PROVIDER,
            "model_providers": {_CODEX_PROVIDER: provider},
        }
        settings = _with(settings, MODEL_PROVIDER=_CODEX_PROVIDER)
    return _for_commands(_with_json(settings, "CODEX_CONFIG", config), attempt)


def for_claude(settings: HarnessSettings, attempt: Attempt) -> HarnessSettings:
    if not attempt.project_instructions:
        settings = _with(settings, CLAUDE_CODE_DISABLE_CLAUDE_MDS="1")
    if attempt.credentials:
        url = _endpoint(attempt.route, "anthropic", "anthropic-messages")
        settings = _with(settings, **dict.fromkeys(_CLAUDE_LOGINS, ""), ANTHROPIC_BASE_URL=url)
    return _for_commands(settings, attempt, "CLAUDE_ENV_FILE")


def claude_meta(settings: HarnessSettings, attempt: Attempt) -> dict[str, Any]:
    """The `_meta` of a session. Its `settings` outrank those of the user and of the workspace."""
    own: dict[str, Any] = dict(_CLAUDE_ASKS) if settings.asks_first else {}
    if attempt.credentials:
        # These settings go on a command line, which any user can read, so they name no key.
        own["apiKeyHelper"] = f"printenv {_KEY}"
        own["env"] = {name: settings.env[name] for name in (*_CLAUDE_LOGINS, "ANTHROPIC_BASE_URL")}
    return {"claudeCode": {"options": _CLAUDE_OPTIONS | ({"settings": own} if own else {})}}


def for_opencode(settings: HarnessSettings, attempt: Attempt) -> HarnessSettings:
    if attempt.max_tool_calls is not None:  # It does not report the calls of a subagent.
        settings = _with_json(settings, "OPENCODE_PERMISSION", {"task": "deny"})
    if attempt.env:
        if (bash := shutil.which("bash", path=settings.env.get("PATH"))) is None:
            raise SelectionError("opencode needs bash for env; install it, or leave env out")
        settings = _with_json(settings, "OPENCODE_CONFIG_CONTENT", {"shell": bash})
    if attempt.credentials:
        route = attempt.route
        # opencode pastes the key into the text of its config, and then expands `{file:...}` in it.
        if set(route.api_key or "") & set('"\\{}'):
            raise AuthError("opencode cannot take a key with a quote, a backslash or a brace")
        options = {"apiKey": f"{{env:{_KEY}}}"}
        if route.base_url:
            options["baseURL"] = route.base_url
        config = {
            "enabled_providers": [route.provider],
            "provider": {route.provider: {"options": options}},
        }
        settings = _with_json(settings, "OPENCODE_CONFIG_CONTENT", config)
        settings = _with(settings, OPENCODE_AUTH_CONTENT="{}")  # In place of its stored logins.
    return _for_commands(settings, attempt)


def for_gemini(settings: HarnessSettings, attempt: Attempt) -> HarnessSettings:
    """Its file tools refuse any folder that it was not started with."""
    folders = (*attempt.writable, *attempt.readable)
    if split := next((folder for folder in folders if "," in folder), None):
        raise SelectionError(f"gemini-cli would split the folder {split} at its comma; rename it")
    flags = (f"--include-directories={folder}" for folder in folders)
    return _for_commands(replace(settings, command=(*settings.command, *flags)), attempt)


def _for_commands(
    settings: HarnessSettings, attempt: Attempt, setup: str = "BASH_ENV"
) -> HarnessSettings:
    """Add the turn's key, and a script that hides it from commands and gives them the `env`.

    Under its own name, a variable such as `PATH` or `NODE_OPTIONS` would configure the agent too.
    `setup` is the variable that names a script to run before each command.
    """
    if not (attempt.env or attempt.credentials):
        return settings
    exports = "".join(
        f"export {name}={shlex.quote(value)}\n" for name, value in attempt.env.items()
    )
    if len(exports.encode()) > _MOST_VARIABLE_BYTES:
        raise SelectionError(
            "env is too big for an ACP agent once it is quoted; use a file instead"
        )
    env = {
        "HARNESS_HOST_EXPORTS": exports,
        "HARNESS_HOST_OWN_SCRIPT": settings.env.get(setup, ""),
        setup: _SCRIPT,
    }
    if setup == "BASH_ENV":  # Bash expands it, so the path itself must not be in it.
        env |= {setup: "$HARNESS_HOST_SCRIPT", "HARNESS_HOST_SCRIPT": _SCRIPT}
    if attempt.credentials:
        env[_KEY] = attempt.route.api_key or ""
    return _with(settings, **env)


def _endpoint(route: Route, provider: str, api: str) -> str:
    """Where a turn's own key may be sent. The agent's own endpoint may be another provider's."""
    url = route.base_url or (_OFFICIAL_URLS[provider] if route.provider == provider else None)
    if url is None or route.api not in (None, api):
        raise SelectionError(
            f"this agent can use the key from credentials only with the api {api}; give "
            f"models.providers.{route.provider} that api and a baseUrl, or use another runtime"
        )
    return url


def _login_shell() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_shell
    except KeyError:  # Codex then takes bash.
        return "bash"


def _with(settings: HarnessSettings, **env: str) -> HarnessSettings:
    return replace(settings, env=settings.env | env)


def _with_json(settings: HarnessSettings, name: str, ours: dict[str, Any]) -> HarnessSettings:
    """Add to the JSON object in a variable. Our values outrank the user's."""
    try:
        merged = _merged(_decoded(settings.env.get(name) or "{}"), ours)
    except ValueError as error:
        raise ConfigError(f"{name} in the harness's env is not valid: {error}") from None
    return _with(settings, **{name: msgspec.json.encode(merged).decode()})


def _decoded(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        import json5  # opencode allows comments. This parser is too slow for every turn.

        return json5.loads(text)


def _merged(theirs: object, ours: dict[str, Any]) -> dict[str, Any]:
    merged = dict(msgspec.convert(theirs, dict[str, Any]))
    for key, value in ours.items():
        if isinstance(value, dict):
            for inner in value:
                merged.pop(f"{key}.{inner}", None)  # Codex also takes a path as one key.
            value = _merged(merged.get(key, {}), value)
        merged[key] = value
    return merged
