"""The examples that several files use, and the reader's own files that the pages only name."""

import subprocess

from manual.pages import Example
from programs import ROOT

EXAMPLES = ROOT / "examples"

SCENARIOS = Example("json5", "nativeTool:")

SHOP = '''
from harness_host import tool

@tool(needs_approval=True)
def refund(order: int) -> str:
    """Refund an order."""
    return f"Order {order} is refunded."
'''


def vendors_at(model):
    """The part of a config that moves both vendors to the scripted model, and keeps Codex."""
    [openai] = model.config("codex")["models"]["providers"].values()
    anthropic = {"baseUrl": model.url, "apiKey": model.api_key}
    return {"models": {"providers": {"openai": openai, "anthropic": anthropic}}}


def git_repository(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    git = ["git", "-C", folder, "-c", "user.name=Ada", "-c", "user.email=ada@example.com"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *words], check=True)
