"""Which scripts a thread's file shows as unfinished. The wordings are those of Codex 0.167.0."""

import json

import pytest

from harness_codex._rollout import read_commands

pytestmark = pytest.mark.anyio

RUNNING = "Script running with cell ID 7\nWall time 30.0 seconds\nOutput:\n"
TERMINATED = "Script terminated\nWall time 0.1 seconds\nOutput:\n"
COMPLETED = "Script completed\nWall time 0.1 seconds\nOutput:\n"


def parts(*texts):
    return [{"type": "input_text", "text": text} for text in texts]


def ends(output):
    return [{"type": "custom_tool_call_output", "call_id": "script", "output": output}]


def waited(cell, output):
    arguments = json.dumps({"cell_id": cell})
    return [
        {"type": "function_call", "call_id": "wait", "name": "wait", "arguments": arguments},
        {"type": "function_call_output", "call_id": "wait", "output": output},
    ]


@pytest.mark.parametrize(
    ("later", "is_unfinished"),
    [
        ([], True),
        (ends("aborted by user after 0.1s"), True),
        (ends(TERMINATED), True),
        (ends(parts(TERMINATED, "Script completed" * 50)), True),
        (ends("A wording of a later release"), True),
        (ends(RUNNING), True),
        (ends(RUNNING) + waited("7", TERMINATED), True),
        (ends(RUNNING) + waited("8", COMPLETED), True),
        (ends(RUNNING) + waited("7", RUNNING) + waited("7", parts(COMPLETED, "done")), False),
        (ends(parts(COMPLETED, "aborted")), False),
        (ends("Script failed\nWall time 0.0 seconds\nOutput:\n"), False),
    ],
)
async def test_a_script_is_unfinished_until_codex_says_that_it_ended(home, later, is_unfinished):
    payloads = [
        {"type": "task_started", "turn_id": "turn"},
        {"type": "custom_tool_call", "call_id": "script", "name": "exec", "input": "await run()"},
        *later,
    ]
    path = home / "rollout.jsonl"
    path.write_text("".join(json.dumps({"payload": each}) + "\n" for each in payloads))
    found = [command.call.arguments for command in await read_commands(str(path), ["turn"])]
    assert found == [{"script": "await run()"}] * is_unfinished
