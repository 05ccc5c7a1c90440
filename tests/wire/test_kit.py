"""`harness_protocol.serve`, with a harness whose prompt is the body of its `run`."""

import json
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from harness_host import Host, errors, events
from wire.support import ECHO_PY, config, until

pytestmark = pytest.mark.anyio

HARNESS = """
import os, subprocess, sys, textwrap
import anyio
from harness_protocol import *

class Puppet(Harness):
    id = "puppet"
    contract = Contract(access=ACCESS_LEVELS, approvals=True)

    def supports(self, route, *, pinned):
        return Support(route.model == "m1", reason="it knows only m1")

    async def open(self, context):
        self.state_dir = context.state_dir

    async def aclose(self):
        open(os.path.expanduser("~/closed"), "w").close()

    async def inspect(self, route):
        return Report(auth=AuthState("ready", route.ref), models=("m1",))

    async def run(self, attempt, host):
        def answer(text):
            host.emit(events.Message("answer", str(text)))
            return AttemptResult()

        names = globals() | locals()
        exec("async def body():\\n" + textwrap.indent(attempt.prompt, " "), names)
        return await names["body"]()

print("half a line, already sent", end="", flush=True)
print("a line that is still in the buffer")
serve(Puppet())
"""
KIT = config([sys.executable, "-c", HARNESS])


async def test_prints_and_subprocesses_cannot_touch_the_wire():
    prompt = """
print('{"id": 2, "result": {}}'); os.write(1, b'junk'); sys.__stdout__.write('junk')
sys.__stdout__.flush(); subprocess.run('echo junk; cat', shell=True, close_fds=False)
return answer(repr(sys.stdin.read()))"""
    async with Host(KIT) as host:
        await host.run("return answer('the first turn is told of the half line')")
        async with host.stream(prompt) as turn:
            seen = [event async for event in turn]
    assert turn.result.text == "''"
    assert not [event for event in seen if isinstance(event, events.Notice)]


async def test_the_harness_is_opened_with_a_private_directory_and_closed(home):
    async with Host(KIT) as host:
        result = await host.run("return answer(self.state_dir)")
        [info] = [info for info in await host.harnesses() if info.id == "mine"]
    assert Path(result.text).is_relative_to(host.state_dir)
    assert (Path(result.text).name, result.runtime_version) == ("mine", "0.0.0")
    assert (info.auth.detail, info.models) == ("acme/m1", ("m1",))
    assert (home / "closed").exists()


@pytest.mark.parametrize(
    ("prompt", "error", "said"),
    [
        ("raise errors.AuthError('log in')", errors.AuthError, "log in"),
        ("1 / 0", errors.CrashedError, "ZeroDivisionError"),
        ("return 'hello'", errors.CrashedError, "must return an AttemptResult"),
        ("host.emit('hello'); await anyio.sleep(60)", errors.ProtocolError, r"\$\.event"),
    ],
)
async def test_a_mistake_fails_the_turn_and_not_the_process(prompt, error, said):
    async with Host(KIT) as host:
        before = await host.run("return answer(os.getpid())")
        with pytest.raises(error, match=said):
            await host.run(prompt)
        assert (await host.run("return answer(os.getpid())")).text == before.text


async def test_a_route_that_the_harness_does_not_support_is_refused():
    async with Host(KIT) as host:
        with pytest.raises(errors.SelectionError, match="it knows only m1"):
            await host.run("return answer('ran')", model="acme/m2")


async def test_an_interrupt_arrives_as_cancellation():
    prompt = """
try:
    host.emit(events.TextDelta('a', 'so far')); await anyio.sleep_forever()
except anyio.get_cancelled_exc_class():
    self.cancelled = True
    raise"""
    async with Host(KIT) as host:
        async with host.stream(prompt) as turn:
            await until(turn, events.TextDelta)
        assert (await host.run("return answer(self.cancelled)")).text == "True"


async def test_a_call_that_the_harness_gives_up_is_cancelled_in_the_host():
    async def approve(request):
        await anyio.sleep_forever()

    prompt = """
with anyio.move_on_after(0.05):
    await host.approve(Approval(tool='exec'))
await anyio.sleep_forever()"""
    async with Host(KIT, approve=approve) as host, host.stream(prompt) as turn:
        assert not (await until(turn, events.ApprovalDecided)).approved


def test_it_answers_a_file_of_requests_and_stops(home):
    hello = {"host": {"name": "test", "version": "1"}, "stateDir": str(home)}
    requests = [
        ("ping", {}),
        ("initialize", {"protocolVersions": [2], **hello}),
        ("initialize", {"protocolVersions": [1], **hello}),
        ("turn/run", {"attemptId": "a"}),
        ("ping", {}),
    ]
    lines = [
        json.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params})
        for id, (method, params) in enumerate(requests)
    ]
    (home / "in").write_text("\n".join(lines))
    with (home / "in").open() as source:
        done = subprocess.run(ECHO_PY, stdin=source, capture_output=True, check=True, timeout=60)
    replies = [json.loads(line) for line in done.stdout.splitlines() if line]
    codes = [reply.get("error", {}).get("code") for reply in replies]
    assert codes == [-32600, -32002, None, -32602, None]
    assert "`prompt`" in replies[3]["error"]["message"]
