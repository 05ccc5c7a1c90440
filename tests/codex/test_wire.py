"""What we send fits the schema that each release generates, and what it sends is known."""

import json
import subprocess

import jsonschema
import pytest

from codex.support import answering
from harness_codex._connection import is_routine
from harness_codex._translator import _HANDLERS
from harness_codex.testing import FakeCodex, Gate, call, elicit, patch, question, say, shell, wait
from harness_host import Host, tool

pytestmark = pytest.mark.anyio

RESPONSES = {
    "item/tool/call": "DynamicToolCallResponse",
    "item/commandExecution/requestApproval": "CommandExecutionRequestApprovalResponse",
    "item/fileChange/requestApproval": "FileChangeRequestApprovalResponse",
    "item/tool/requestUserInput": "ToolRequestUserInputResponse",
    "mcpServer/elicitation/request": "McpServerElicitationRequestResponse",
}


@tool
def lookup() -> str:
    """Look it up."""
    return "found"


@pytest.fixture
def schema(codex_command, home):
    generate = ["generate-json-schema", "--experimental", "--out", str(home / "schema")]
    subprocess.run([*codex_command, *generate], check=True, capture_output=True)
    return lambda name: json.loads((home / "schema" / f"{name}.json").read_text())


async def converse(fake, gate):
    async with Host(fake.config(), approve=answering(True), ask=answering("1")) as host:
        await host.session("s").run("one", thinking="low", output={"type": "integer"})
        session = host.session("s", tools=[lookup])
        await session.run("two")
    async with Host(fake.config(), tools=[lookup]) as host:
        turn = await host.session("s", instructions="Be terse.").start("three")
        await gate.reached()
        await turn.steer("four")
        await turn.interrupt()
        await turn.wait()
        await host.session("s").compact()


async def test_our_messages_fit_the_schema(schema):
    gate = Gate()
    asking = [shell("ls", approval="why"), patch("a", "a"), question("Which?", "A", "B")]
    steps = [*asking, elicit("Age?", age={"type": "integer"}), say("1"), call("lookup"), say("2")]
    with FakeCodex(*steps, wait(gate), say("3")) as fake:
        await converse(fake, gate)
        requests, answers = fake.requests, fake.answers

    client = schema("ClientRequest")
    variants = {one["properties"]["method"]["enum"][0]: one for one in client["oneOf"]}
    for method, params in ((request.method, request.params) for request in requests):
        if method != "initialized":
            name = variants[method]["properties"]["params"]["$ref"].rpartition("/")[2]
            declared = client["definitions"][name]
            assert params.keys() <= declared["properties"].keys(), method  # Codex ignores others.
            # Every release takes tools in the flat shape, which only older schemas list.
            checked = {key: value for key, value in params.items() if key != "dynamicTools"}
            validator = jsonschema.Draft7Validator(
                {**declared, "definitions": client["definitions"]}
            )
            validator.validate(checked)
    assert {"thread/resume", "thread/inject_items", "turn/steer"} <= {r.method for r in requests}
    assert {answer.method for answer in answers} == RESPONSES.keys()
    for answer in answers:
        jsonschema.Draft7Validator(schema(RESPONSES[answer.method])).validate(answer.result)


def test_every_notification_that_we_translate_exists(schema):
    methods = {v["properties"]["method"]["enum"][0] for v in schema("ServerNotification")["oneOf"]}
    assert _HANDLERS.keys() <= methods
    assert not any(map(is_routine, _HANDLERS))
