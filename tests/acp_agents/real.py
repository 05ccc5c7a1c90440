"""Host configs for real ACP agents that talk to a `ScriptedModel`. They need `make natives`."""

import json
from pathlib import Path

import programs

# A busy machine can take this long to start one.
PATIENT = {"kind": "acp", "providers": ["local"], "asksFirst": True, "requestTimeoutSeconds": 90}
QUIET = ("MODELS_FETCH", "AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")


def opencode_config(model):
    """Runtime `opencode`, on `local/m1` or `local/m2`. It asks before commands and edits."""
    own = {
        "model": "local/m1",
        "enabled_providers": ["local"],
        "permission": {"bash": "ask", "edit": "ask"},
        "experimental": {"continue_loop_on_deny": True},
        "provider": {
            "local": {
                "npm": "@ai-sdk/openai-compatible",
                "models": {
                    "m1": {"modalities": {"input": ["text", "image", "pdf"], "output": ["text"]}},
                    "m2": {},
                },
                "options": {"baseURL": f"{model.url}/v1", "apiKey": model.api_key},
            }
        },
    }
    env = {
        **{f"OPENCODE_DISABLE_{name}": "1" for name in QUIET},
        "OPENCODE_CONFIG_CONTENT": json.dumps(own),
        "npm_config_offline": "true",
    }
    harness = {**PATIENT, "env": env}
    return model.config(
        "opencode", programs.opencode(), api="openai-completions", model="m1", harness=harness
    )


def gemini_config(model):
    """Runtime `gemini`, on `local/gemini-2.5-flash`. Its settings go into the scratch home."""
    own = {
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "privacy": {"usageStatisticsEnabled": False},
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
    }
    folder = Path.home() / ".gemini"
    folder.mkdir(exist_ok=True)
    (folder / "settings.json").write_text(json.dumps(own))
    env = {
        "GEMINI_API_KEY": model.api_key,
        "GOOGLE_GEMINI_BASE_URL": model.url,
        "GEMINI_CLI_TRUST_WORKSPACE": "true",
    }
    command = [*programs.gemini(), "-m", "gemini-2.5-flash"]
    return model.config(
        "gemini", command, model="gemini-2.5-flash", harness={**PATIENT, "env": env}
    )


def codex_acp_config(model, name="m1"):
    """Runtime `codex-acp`, on `local/NAME`. Codex's settings go into the scratch home.

    A model that Codex does not know is shown the host's tools without having to search for them.
    """
    folder = Path.home() / ".codex"
    folder.mkdir(exist_ok=True)
    (folder / "config.toml").write_text(f"""
        model = "{name}"
        model_provider = "local"

        [model_providers.local]
        name = "local"
        base_url = "{model.url}/v1"
        env_key = "LOCAL_API_KEY"
        request_max_retries = 0
        stream_max_retries = 0
    """)
    harness = {**PATIENT, "env": {"LOCAL_API_KEY": model.api_key}}
    return model.config("codex-acp", programs.acp_adapter("codex-acp"), model=name, harness=harness)


def claude_acp_config(model):
    """Runtime `claude-acp`, on `local/sonnet`."""
    env = {
        "ANTHROPIC_API_KEY": model.api_key,
        "ANTHROPIC_BASE_URL": model.url,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_MAX_RETRIES": "0",
        "ENABLE_TOOL_SEARCH": "false",
    }
    command = programs.acp_adapter("claude-agent-acp")
    harness = {**PATIENT, "env": env}
    return model.config(
        "claude-acp", command, api="anthropic-messages", model="sonnet", harness=harness
    )
