"""`harness-host harnesses`: lists each runtime with its state and its contract."""

from collections.abc import Iterator

import click

from harness_host import HarnessInfo, Host
from harness_host.cli._options import examples, json_option
from harness_host.cli._print import paint, print_fields, print_json, print_line
from harness_host.cli._query import query
from harness_protocol import Contract

_MODELS_SHOWN = 8
_ABILITIES = {
    "host_tools": "host tools",
    "native_tools": "native tools",
    "native_tool_hooks": "native tool hooks",
    "approvals": "approvals",
    "questions": "questions",
    "context_engine": "context engine",
    "steering": "steering",
    "images": "images",
    "output_schema": "output schema",
    "files": "files",
    "project_instructions": "project instructions",
    "os_sandbox": "OS sandbox",
    "network": "network setting",
    "writable": "writable folders",
    "env": "env",
    "skills": "skills",
    "max_tokens": "token budget",
    "max_tool_calls": "tool call budget",
    "credentials": "credentials",
    "config": "native config",
}


@click.command(
    "harnesses", epilog=examples("harness-host harnesses", "harness-host harnesses --json")
)
@json_option
def command(as_json: bool) -> None:
    """List each runtime with its version, auth state, models and contract.

    Starts each runtime's program to ask it, but runs no turn.
    """
    harnesses = query(Host.harnesses)
    if as_json:
        print_json(harnesses)
        return
    for number, harness in enumerate(harnesses):
        if number:
            print_line()
        name, label = paint(harness.id, bold=True), paint(harness.label, dim=True)
        print_line(f"{_mark(harness)} {name}  {label}")
        fields = (*_state(harness), *_contract(harness.contract))
        print_fields(((label, value) for label, value in fields if value), indent="  ")


def _mark(harness: HarnessInfo) -> str:
    if harness.error:
        return paint("✗", fg="red")
    return paint("!", fg="yellow") if harness.auth.state == "missing" else paint("✓", fg="green")


def _state(harness: HarnessInfo) -> Iterator[tuple[str, str | None]]:
    yield "Problem", harness.error.message if harness.error else None
    yield "Version", harness.version
    yield "Program", harness.program
    auth = harness.auth
    yield "Auth", f"{auth.state} ({auth.detail})" if auth.detail else auth.state
    yield "Sandbox problem", harness.sandbox_problem
    more = len(harness.models) - _MODELS_SHOWN
    rest = f", and {more} more (see --json)" if more > 0 else ""
    yield "Models", ", ".join(harness.models[:_MODELS_SHOWN]) + rest


def _contract(contract: Contract) -> Iterator[tuple[str, str]]:
    able = {words: getattr(contract, field) for field, words in _ABILITIES.items()}
    able["compaction"] = contract.compaction != "none"
    yield "Contract", f"the {contract.loop} runs the loop; the {contract.history} keeps the history"
    yield "Access", ", ".join(contract.access)
    yield "Supports", ", ".join(words for words in able if able[words])
    yield "Lacks", ", ".join((*(words for words in able if not able[words]), *contract.unsupported))
