"""Where `make` puts the real programs. One that is missing fails its test."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
NATIVES = ROOT / ".natives"
HARNESS_HOST = str(Path(sys.executable).with_name("harness-host"))
NODE = shutil.which("node")
PATH = os.pathsep.join([*([os.path.dirname(NODE)] if NODE else []), "/usr/bin", "/bin"])

LOOPS = ["asyncio", pytest.param("trio", marks=pytest.mark.repeat)]
CODEX_RELEASES = [
    "extra",
    pytest.param("0.125.0", marks=pytest.mark.natives),
    pytest.param("newest", marks=pytest.mark.natives),
]


def installed(path):
    assert path.exists(), f"{path} is missing: run `make natives`"
    return str(path)


def from_npm(folder, name):
    return installed(NATIVES / folder / "node_modules" / ".bin" / name)


def from_package(package, path):
    spec = importlib.util.find_spec(package)
    assert spec, f"{package} is missing: run `make natives`"
    return installed(Path(spec.origin).parent / path)


def codex(release="extra"):
    if release == "extra":
        return [from_package("codex_cli_bin", "bin/codex"), "app-server"]
    return [from_npm(f"codex-{release}", "codex"), "app-server"]


def claude():
    return [from_package("claude_agent_sdk", "_bundled/claude")]


def opencode():
    return [from_npm("opencode", "opencode"), "acp"]


def gemini():
    return [from_npm("gemini", "gemini"), "--acp"]


def acp_adapter(name):
    """The command of `codex-acp` or `claude-agent-acp`, on a Node that is new enough for them."""
    return [installed(NATIVES / "node" / "bin" / "node"), from_npm("acp-adapters", name)]


def mcp_server(name):
    """The command of the reference server `everything` or `filesystem`."""
    return [from_npm("mcp", f"mcp-server-{name}")]


def llama_server():
    return [installed(NATIVES / "llama" / "bin" / "llama-server")]


def local_model():
    """The GGUF file of SmolLM2-135M-Instruct, for `llama_server`."""
    return installed(NATIVES / "smollm" / "model.gguf")
