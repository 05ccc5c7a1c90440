"""The host's side of the wire, against a harness that does what its prompt says."""

import json
import subprocess
import sys

import anyio
import psutil
import pytest

from harness_host import Host, Media, errors, events, tool
from programs import HARNESS_HOST
from wire.puppet import EVERYTHING
from wire.support import config, until, wait_gone, wait_until, write_json

pytestmark = pytest.mark.anyio

PID = "answer(os.getpid())"
HANG = "hang(); end(status='interrupted')"
CALL = "call={'id': 'c1', 'name': 'charge'}"
QUICK = {"probeSeconds": 0.05}


async def collect(place, prompt, **options):
    async with place.stream(prompt, **options) as turn:
        return [event async for event in turn], turn.result


def notices(seen):
    return [event.message for event in seen if isinstance(event, events.Notice)]


@pytest.fixture
def charge():
    @tool
    async def charge() -> str:
        """Charge the card."""
        calls.append("charged")
        return "charged"

    calls = []
    return charge, calls


def test_a_config_that_pins_an_example_answers_on_the_command_line(echo, home):
    path = write_json(home / "config.json", config(echo))
    argv = [HARNESS_HOST, "run", "--config", path, "--json", "hi\u2028🦀"]
    result = json.loads(subprocess.run(argv, capture_output=True, check=True).stdout)
    assert (result["text"], result["model"]) == ("echo: hi\u2028🦀", "acme/m1")
    assert (result["runtime"], result["runtimeVersion"]) == ("mine", "1.0.0")


def test_a_host_with_no_stdio_harness_does_not_load_the_wire():
    code = "import harness_host, sys; harness_host.Host({}); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert [n for n in loaded.decode().split() if "protocol.stdio" in n] == [
        "harness_protocol.stdio"
    ]


async def test_a_missing_program_is_a_selection_error():
    async with Host(config(["no-such-harness"])) as host:
        with pytest.raises(errors.SelectionError, match="no-such-harness"):
            await host.run("hi")


async def test_a_harness_with_no_providers_runs_only_when_pinned(puppet):
    host = Host(puppet.config(providers=[]))
    assert (host.select("acme/m1").runtime, host.select("b/m1").runtime) == ("mine", "embedded")


@pytest.mark.parametrize(
    ("hello", "floor", "said"),
    [
        ({"version": "1.1.9"}, "1.2", r"python.* is version 1\.1\.9; upgrade it to 1\.2 "),
        ({"version": "1.2.0-rc.1"}, "1.2", r"1\.2\.0-rc\.1"),
        ({"version": None}, "1.2", r"no version; version 1\.2 "),
        ({"version": None}, None, "no `version`"),
        ({"version": 3}, None, r"\$\.version"),
        ({"protocolVersion": 2, "name": {}}, None, "gave 2 .* speaks protocol version 1"),
        ({"protocolVersion": None}, None, "gave no `protocolVersion`"),
        ({"contract": {"steering": "yes"}}, None, r"\$\.contract\.steering"),
        ({"contract": {"turnsPerChild": 0}}, None, "turnsPerChild"),
    ],
)
async def test_an_unfit_harness_is_refused_before_it_sees_the_prompt(puppet, hello, floor, said):
    settings = {"minVersion": floor} if floor else {}
    async with Host(config(puppet.command(**hello), **settings)) as host:
        with pytest.raises(errors.HandshakeError, match=said) as refusal:
            await host.run(PID)
    assert refusal.value.result.replay_safe
    assert puppet.params("turn/run") == []


@pytest.mark.parametrize("version", ["1.2", "1.10.0", "2.0.0-alpha.1"])
async def test_a_new_enough_harness_runs(puppet, version):
    async with Host(config(puppet.command(version=version), minVersion="1.2")) as host:
        assert (await host.run(PID)).runtime_version == version


async def test_what_the_contract_lacks_is_refused(puppet):
    async with Host(puppet.config({"access": ["full"]})) as host:
        with pytest.raises(errors.SelectionError, match="read-only"):
            await host.run(PID)
    assert puppet.params("turn/run") == []


async def test_a_replaced_program_cannot_run_under_its_old_contract(puppet, home):
    script = home / "harness.sh"
    script.write_text('exec "$1" -S "$2" "$(cat "$3")" "$4"')
    hello = home / "hello.json"
    write_json(hello, {"contract": {"access": ["read-only"]}})
    python, _, program, _, log = puppet.command()
    command = ["sh", str(script), python, program, str(hello), log]
    async with Host(config(command)) as host, host.stream(HANG) as turn:
        await until(turn, events.TextDelta)
        write_json(hello, {"contract": {"access": ["full"]}})
        with pytest.raises(errors.HandshakeError, match="changed its contract"):
            await host.run(PID)
    assert len(puppet.params("turn/run")) == 1


async def test_the_attempt_carries_the_options(puppet, workspace):
    options = {"access": "full", "thinking": "low", "instructions": "Be kind."}
    image = Media(b"\x89PNG", "image/png")
    async with Host(puppet.config(EVERYTHING), workspace=workspace, **options) as host:
        await host.session("s").run(PID, images=[image])
    [sent] = puppet.params("turn/run")
    assert sent.items() >= {**options, "session": "s", "workspace": str(workspace)}.items()
    assert (sent["route"]["model"], sent["images"][0]["data"]) == ("m1", image.base64)


async def test_tools_approvals_and_questions_reach_the_caller(puppet, charge):
    async def approve(request):
        return request.command == "ls"

    async def ask(request):
        return "2"

    prompt = f"""answer(json.dumps([reply["result"] for reply in (
        ask("tool/call", {CALL}),
        ask("tool/check", call={{"id": "n1", "name": "exec"}}),
        ask("approval/request", approval={{"tool": "exec", "command": "ls"}}),
        ask("input/request", questions=[
            {{"id": "q", "question": "Which?", "options": [{{"label": "a"}}, {{"label": "b"}}]}}
        ]),
    )]))"""
    denying = puppet.config(EVERYTHING) | {"tools": {"deny": ["exec"]}}
    async with Host(denying, tools=[charge[0]], approve=approve, ask=ask) as host:
        called, checked, approved, asked = json.loads((await host.run(prompt)).text)
    assert (called["text"], checked["allowed"]) == ("charged", False)
    assert (approved, asked) == ({"approved": True}, {"answers": {"q": ["b"]}})


async def test_a_binding_outlives_the_host_and_a_lost_thread_is_rebuilt(puppet):
    async with Host(puppet.config(EVERYTHING)) as host:
        await host.session("s").run("ask('session/bind', binding={'thread': 't1'}); answer('one')")
    async with Host(puppet.config(EVERYTHING)) as host:
        resumed = await host.session("s").run("answer(params['binding']['thread'])")
        rebuilt = await host.session("s").run(
            "past = ask('session/history')['result']['entries']\n"
            "ask('session/bind', binding={'thread': 't2'}); answer(past[1]['text'])"
        )
    assert (resumed.text, resumed.thread) == ("t1", "resumed")
    assert (rebuilt.text, rebuilt.thread) == ("one", "rebuilt")


async def test_a_reset_reaches_the_harness_even_when_none_is_running(puppet):
    async with Host(puppet.config(EVERYTHING)) as host:
        await host.session("s").run("ask('session/bind', binding={'thread': 't1'}); answer('one')")
    async with Host(puppet.config(EVERYTHING)) as host:
        await host.session("s").reset()
        assert (await host.session("s").run("answer(params['binding'])")).text == "None"
    [reset] = puppet.params("session/reset")
    assert (reset["session"], reset["binding"]["thread"]) == ("s", "t1")


async def test_steering_and_compaction_cross_the_wire(puppet):
    async with Host(puppet.config(EVERYTHING)) as host:
        session, seen = host.session("s"), []
        prompt = (
            "ask('session/bind', binding={'thread': 't'}); emit('notice', message='ready')\n"
            "answer(steers.get())"
        )
        async with session.stream(prompt) as turn:
            await until(turn, events.Notice)
            assert await turn.steer("left")
            assert (await turn.wait()).text == "left"
        assert not await turn.steer("too late")
        await session.compact(seen.append)
    assert events.Compaction("finished", "in short") in seen


async def test_inspecting_needs_no_help_from_the_harness(puppet):
    settings = puppet.config({"steering": True}) | {"plugins": {"allow": ["stdio"]}}
    async with Host(settings) as host:
        [info] = [info for info in await host.harnesses() if info.id == "mine"]
    assert (info.label, info.version, info.error) == ("puppet", "1.2.0", None)
    assert (info.program, info.contract.steering) == (sys.executable, True)


@pytest.mark.parametrize(("turns_per_child", "children"), [(1, 4), (4, 1)])
async def test_a_child_takes_as_many_turns_as_it_claims(puppet, turns_per_child, children):
    async with Host(puppet.config({"turnsPerChild": turns_per_child})) as host:
        for n in range(4):
            await host.session(f"s{n}").start(HANG)
        await wait_until(lambda: len(puppet.params("turn/run")) == 4)
    assert len(puppet.pids()) == children


async def test_a_session_returns_to_the_child_that_ran_it(puppet):
    async with Host(puppet.config()) as host:
        async with host.session("a").stream(HANG) as turn:
            await until(turn, events.TextDelta)
            second_child = (await host.session("b").run(PID)).text
        assert (await host.session("b").run(PID)).text == second_child
        assert (await host.session("a").run(PID)).text != second_child


async def test_an_interrupt_cancels_open_requests_and_keeps_the_child(puppet):
    async def approve(request):
        await anyio.sleep_forever()

    prompt = "ask('approval/request', approval={'tool': 'exec'}); " + HANG
    async with Host(puppet.config(EVERYTHING), approve=approve) as host:
        async with host.stream(prompt) as turn:
            await until(turn, events.ApprovalRequested)
        assert turn.result.status == "interrupted"
        assert [int((await host.run(PID)).text)] == puppet.pids()


async def test_a_harness_can_withdraw_a_request(puppet):
    async def approve(request):
        asked.set()
        await anyio.sleep_forever()

    asked = anyio.Event()
    prompt = """
ask('session/bind', binding={'thread': 't'})
write({'id': 7, 'method': 'approval/request',
       'params': {'attemptId': attempt, 'approval': {'tool': 'exec'}}})
steers.get(); write({'method': 'request/cancel', 'params': {'id': 7}}); hang()
end(status='interrupted')"""
    async with (
        Host(puppet.config(EVERYTHING), approve=approve) as host,
        host.stream(prompt) as turn,
    ):
        await asked.wait()
        await turn.steer("now")
        assert not (await until(turn, events.ApprovalDecided)).approved
    assert [m["error"]["code"] for m in puppet.heard if m.get("id") == 7] == [-32800]


@pytest.mark.slow
async def test_a_child_that_ignores_an_interrupt_is_replaced_and_spares_its_other_turn(puppet):
    waits = "ask('session/bind', binding={'thread': 't'}); answer(steers.get())"
    async with Host(puppet.config(EVERYTHING)) as host:
        other = await host.session("other").start(waits)
        async with host.stream("hang()") as turn:
            await until(turn, events.TextDelta)
        assert turn.result.status == "interrupted"
        new_child = int((await host.run(PID)).text)
        assert await other.steer("still here")
        assert (await other.wait()).text == "still here"
        old_child, _ = puppet.pids()
        await wait_gone(old_child)
        assert psutil.pid_exists(new_child)


async def test_a_silent_turn_that_answers_pings_succeeds(puppet):
    prompt = "ask('session/bind', binding={'thread': 't'}); answer(steers.get())"
    async with Host(puppet.config(EVERYTHING, **QUICK)) as host:
        turn = await host.session("s").start(prompt)
        await wait_until(lambda: len(puppet.params("ping")) >= 4)
        await turn.steer("at last")
        assert (await turn.wait()).text == "at last"


async def test_a_lost_end_is_recovered_only_after_an_answer(puppet):
    async with Host(puppet.config(**QUICK)) as host:
        seen, result = await collect(host, "say('done'); forget()")
        with pytest.raises(errors.ProtocolError, match="dropped the turn"):
            await host.run("say('so'); emit('text_delta', itemId='b', text='far'); forget()")
    assert (result.text, result.replay_safe) == ("done", False)
    assert "dropped the turn" in notices(seen)[0]
    assert len(puppet.params("turn/run")) == 2


@pytest.mark.slow
async def test_a_child_that_stops_answering_is_stalled_and_replaced(puppet):
    async with Host(puppet.config(requestTimeoutSeconds=4, **QUICK)) as host:
        with pytest.raises(errors.StalledError) as stall:
            await host.run("puppet.deaf = True; hang()")
        assert stall.value.result.text == "so far"
        await wait_gone(*puppet.pids())
        assert int((await host.run(PID)).text) == puppet.pids()[1]


async def test_nothing_after_the_response_counts(puppet, charge):
    prompt = f"""write(
        event('message', itemId='a', text='first'), result(), result(status='failed'),
        event('message', itemId='b', text='late'),
        {{'id': 'late', 'method': 'tool/call', 'params': dict(attemptId=attempt, {CALL})}})"""
    async with Host(puppet.config(EVERYTHING), tools=[charge[0]]) as host:
        assert (await host.run(prompt)).text == "first"
        assert (await host.run("answer('second')")).text == "second"
    assert charge[1] == []
    assert [m["error"]["code"] for m in puppet.heard if m.get("id") == "late"] == [-32001]


@pytest.mark.parametrize(
    ("prompt", "field"),
    [
        ("emit('message', itemId='a', text=7)", r"\$\.event\.text"),
        ("emit('text_delta', text='x')", "`itemId`"),
        ("emit('turn_ended', result={})", r"turn_ended.*\$\.event\.type"),
        ("emit(None)", r"\$\.event\.type"),
        ("write({'method': 'turn/event', 'params': {'event': {}}})", "`attemptId`"),
        ("ask('tool/call', call={'id': 'c'})", "`name`"),
        ("write({'method': 'session/history', 'params': {'attemptId': attempt}})", "no `id`"),
        ("ask('turn/event', event={'type': 'notice', 'message': ''})", "with an `id`"),
        ("end(status='done')", r"\$\.status"),
        ("end(status='failed')", "`error`"),
        ("end(status='failed', error={'kind': 'oops', 'message': ''})", r"\$\.error\.kind"),
        ("forget(); write({'id': id, 'error': {'code': 1, 'message': 'no luck'}})", "no luck"),
        ("write({'id': id, 'error': 'no luck'})", r"malformed `error`.*no luck"),
    ],
)
async def test_a_broken_message_ends_the_turn_and_names_the_field(puppet, prompt, field):
    async with Host(puppet.config()) as host:
        with pytest.raises(errors.ProtocolError, match=field):
            await host.run(f"{prompt}; {HANG}")
        assert (await host.run("answer('next')")).text == "next"


async def test_a_broken_message_spares_the_other_turns_of_the_child(puppet):
    async with Host(puppet.config({"turnsPerChild": 2})) as host, host.stream(HANG) as other:
        await until(other, events.TextDelta)
        with pytest.raises(errors.ProtocolError):
            await host.run(f"emit('message'); {HANG}")
    assert other.result.status == "interrupted"


async def test_what_is_unknown_does_not_end_the_turn(puppet):
    prompt = """
emit('mood', value='good'); write({'method': 'x/y', 'params': {'n': 1}})
emit('message', itemId='a', text=str(ask('x/z')['error']['code']), extra=1); end(extra=1)"""
    async with Host(puppet.config()) as host:
        seen, result = await collect(host, prompt)
    assert [event for event in seen if isinstance(event, events.Native)] == [
        events.Native("mood", {"type": "mood", "value": "good"}),
        events.Native("x/y", {"n": 1}),
    ]
    assert result.text == "-32601"
    assert "x/z" in notices(seen)[0]


async def test_noise_is_one_notice_and_a_stderr_flood_is_harmless(puppet):
    prompt = r"""
write(b'\xff\xfe\n', b'[1]\n', b'{"level": "info"}\n' * 5000)
sys.stderr.write('x' * 50_000_000); answer('ok')"""
    banner = ["sh", "-c", 'echo Welcome; exec "$@"', "sh", *puppet.command()]
    async with Host(config(banner)) as host:
        seen, result = await collect(host, prompt)
    [notice] = notices(seen)
    assert (result.text, "Welcome" in notice) == ("ok", True)


@pytest.mark.slow
async def test_a_big_line_passes_and_one_over_the_limit_does_not(puppet):
    async with Host(puppet.config()) as host:
        assert len((await host.run("answer('x' * (20 << 20))")).text) == 20 << 20
        with pytest.raises(errors.ProtocolError, match="64 MiB"):
            await host.run("answer('x' * (65 << 20))")
        assert (await host.run("answer('next')")).text == "next"


async def test_a_message_may_come_a_byte_at_a_time(puppet):
    prompt = r"""
for byte in puppet.encode(event('message', itemId='a', text='a\u2028🦀')): write(bytes([byte]))
end()"""
    async with Host(puppet.config()) as host:
        assert (await host.run(prompt)).text == "a\u2028🦀"


async def test_a_crash_after_a_tool_is_reported_at_once_and_never_replayed(puppet, charge):
    prompt = f"""
ask('tool/call', {CALL}); emit('tool_started', itemId='n', name='exec')
subprocess.Popen(['sleep', '600']); print('out of cheese', file=sys.stderr); os._exit(3)"""
    async with Host(puppet.config(EVERYTHING), tools=[charge[0]]) as host:
        with pytest.raises(errors.CrashedError, match=r"(?s)status 3.*out of cheese") as crash:
            await host.session("s").run(prompt)
        calls = [entry.status for entry in await host.session("s").transcript() if entry.call]
    assert (charge[1], crash.value.result.replay_safe) == (["charged"], False)
    assert calls == ["completed", "unknown"]


async def test_failure_emptiness_and_an_unasked_interrupt_differ(puppet):
    limit = "{'kind': 'rate_limit', 'message': 'slow down', 'retryAfterSeconds': 2}"
    async with Host(puppet.config()) as host:
        assert (await host.run("end()")).outcome == "empty"
        with pytest.raises(errors.AbortedError):
            await host.run("end(status='interrupted')")
        with pytest.raises(errors.RateLimitError, match="slow down") as refusal:
            await host.run(f"end(status='failed', error={limit})")
    assert refusal.value.retry_after_seconds == 2


async def test_a_child_killed_while_idle_is_replaced(puppet):
    async with Host(puppet.config()) as host:
        child = psutil.Process(int((await host.run(PID)).text))
        guardian = child.ppid()
        child.kill()
        await wait_gone(guardian)
        assert int((await host.run(PID)).text) != child.pid


async def test_closing_leaves_no_process_of_a_stubborn_harness(puppet):
    prompt = """
import threading
threading.Thread(target=threading.Event().wait, daemon=False).start()
answer(subprocess.Popen(['sleep', '600'], start_new_session=True).pid)"""
    deaf = ["sh", "-c", "trap '' TERM; exec \"$@\"", "sh", *puppet.command()]
    async with Host(config(deaf)) as host:
        grandchild = int((await host.run(prompt)).text)
    assert not any(map(psutil.pid_exists, [grandchild, *puppet.pids()]))


async def test_the_routes_key_reaches_the_harness_and_no_report(puppet, home):
    key, recording = "sk-made-up-for-the-test", home / "recording.jsonl"
    settings = puppet.config()
    settings["models"]["providers"]["acme"]["apiKey"] = key
    prompt = """
print(params['route']['apiKey'], flush=True); print(params, file=sys.stderr); os._exit(1)"""
    seen = []
    async with Host(settings, record=recording) as host, host.stream(prompt) as turn:
        seen.append(await until(turn, events.Notice))
        seen.append(await until(turn, events.TurnEnded))
    assert puppet.params("turn/run")[0]["route"]["apiKey"] == key
    assert all("[redacted]" in text for text in (*map(repr, seen), recording.read_text()))
    assert key not in repr(seen) + recording.read_text()
