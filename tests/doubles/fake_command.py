"""What the tests of the `fake-codex` command share."""

import json
import re
import sys
from pathlib import Path

FAKE_CODEX = str(Path(sys.executable).with_name("fake-codex"))


def write_script(folder, *steps):
    path = folder / "script.json"
    path.write_text(json.dumps(steps))
    return str(path)


def read_log(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def served_methods(client):
    """The methods that the fake names when it refuses an unknown one."""
    refusal = client.request("no/such/method")["error"]["message"]
    return set(re.findall(r"`([^`]+)`", refusal)[1:])
