"""Every runtime with its real program, against a scripted model."""

import pytest

import programs
from acp_agents.real import claude_acp_config, codex_acp_config, opencode_config

CONFIGS = {
    "embedded": lambda model: model.config("embedded"),
    "codex": lambda model: model.config("codex", programs.codex()),
    "claude-cli": lambda model: model.config("claude-cli", programs.claude()),
    "opencode": opencode_config,
    "codex-acp": codex_acp_config,
    "claude-acp": claude_acp_config,
}
ACP_AGENTS = ("opencode", "codex-acp", "claude-acp")


def case(*values, repeat=False):
    """Parameters of a test, marked if a runtime among them needs `make natives`."""
    marks = [pytest.mark.repeat] if repeat else []
    if {"claude-cli", *ACP_AGENTS} & set(values):
        marks.append(pytest.mark.natives)
    return pytest.param(*values, marks=marks)


def joint_config(models):
    """One config for several runtimes. Each is pinned by the provider `for-RUNTIME`."""
    providers, harnesses = {}, {}
    for runtime, model in models.items():
        config = CONFIGS[runtime](model)
        providers[f"for-{runtime}"] = config["models"]["providers"]["local"]
        harnesses |= config["harnesses"]
    return {"models": {"providers": providers}, "harnesses": harnesses}


def times_said(request, text):
    return "\n".join(request.texts).count(text)
