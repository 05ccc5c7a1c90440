import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import msgspec
import psutil
import pytest

from harness_protocol import HarnessContext, HarnessSettings, errors, open_tasks
from harness_protocol.transport import Connection, Pool
from harness_protocol.transport._jsonrpc import MAX_IN_FLIGHT
from processes import is_running

pytestmark = pytest.mark.anyio

SERVER = [sys.executable, "-IS", str(Path(__file__).with_name("server.py"))]
KEY = "sk-piped-to-the-child"


class Client(Connection):
    def __init__(self, context, settings, command=SERVER):
        super().__init__("test", command, context=context, settings=settings, piped={"KEY": KEY})
        self.noise, self.notes, self.noted = [], [], anyio.Event()

    async def handshake(self):
        await self.request("hello", 0, int)

    def on_notification(self, method, params):
        self.notes.append(msgspec.json.decode(params))
        self.noted.set()

    def on_noise(self, line):
        self.noise.append(line)

    async def wait_notes(self, count):
        while len(self.notes) < count:
            self.noted = anyio.Event()
            await self.noted.wait()


@asynccontextmanager
async def open_pool(**settings):
    async with open_tasks() as tasks:
        context, made = HarnessContext(state_dir=Path(), tasks=tasks), []
        pool = Pool(context, settings := HarnessSettings(**settings))

        def lease(key="", command=SERVER, **options):
            def make():
                made.append(Client(context, settings, command))
                return made[-1]

            return pool.lease(key, make, **options)

        try:
            yield lease, made
        finally:
            await pool.aclose()


@asynccontextmanager
async def open_client(**settings):
    async with open_pool(**settings) as (lease, _), lease() as client:
        yield client


def survivors(pids):
    return [pid for pid in pids if psutil.pid_exists(pid)]


async def test_a_child_inherits_only_allowlisted_variables(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up")
    async with open_client(env={"EXTRA": "1"}) as client:
        env = await client.request("environment", 0, dict)
    assert set(env) == {"EXTRA", "HOME", "KEY", "LANG", "PATH"}


async def test_a_piped_key_reaches_the_child_outside_its_environment():
    async with open_client() as client:
        env = await client.request("environment", 0, dict)
        assert await client.request("read", int(env["KEY"]), str) == KEY


async def test_a_log_line_with_an_id_is_not_a_reply():
    async with open_client() as client:
        assert await client.request("write", '{"level":"info","id":2}\n', int) == 0
        assert client.noise == [b'{"level":"info","id":2}']


@pytest.mark.parametrize("error", ['"broken"', '{"message":"broken"}', '{"code":"broken"}'])
async def test_a_malformed_error_still_fails_its_request(error):
    async with open_client() as client:
        with pytest.raises(errors.ProtocolError, match="broken"):
            await client.request("write", f'{{"id":2,"error":{error}}}\n', int, lane="waiting")


async def test_closing_a_stubborn_child_leaves_no_process_and_no_descriptor():
    await anyio.sleep(0)
    descriptors = psutil.Process().num_fds()
    async with open_client() as client:
        pids = await client.request("dig in", 0, list[int])
    assert survivors(pids) == []
    assert psutil.Process().num_fds() == descriptors
    with pytest.raises(errors.AbortedError):
        await client.request("hello", 0, int)


async def test_a_crash_is_reported_at_once_although_grandchildren_hold_the_pipes():
    async with open_client() as client:
        pids = await client.request("dig in", "and exit", list[int])
        with pytest.raises(errors.CrashedError, match=r"status 1; its stderr ends:\na last word"):
            await client.request("hello", 0, int)
        assert survivors(pids) == []


async def test_killing_the_guardian_still_ends_the_childs_group():
    async with open_client() as client:
        child, in_group, escaped = map(psutil.Process, await client.request("dig in", 0, list[int]))
        escaped.kill()  # Only the guardian could reach this one.
        child.parent().kill()
        with pytest.raises(errors.CrashedError, match="signal 9"):
            await client.request("hello", 0, int)
    for process in (child, in_group):
        while is_running(process):
            await anyio.sleep(0.01)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["/no/such/program"], "No such file"),
        (["sh", "-c", "echo bad flag >&2; exit 3"], "status 3; its stderr ends:\nbad flag"),
        (["sleep", "600"], "did not answer hello"),
    ],
)
async def test_a_program_that_does_not_greet_us_is_a_handshake_error(command, cause):
    async with open_pool(request_timeout_seconds=0.3 if "sleep" in command else 30) as (lease, _):
        with pytest.raises(errors.HandshakeError, match=cause):
            async with lease(command=command):
                pass


async def test_requests_in_flight_are_capped_and_urgent_ones_pass():
    async with open_client() as client, anyio.create_task_group() as group:
        for _ in range(MAX_IN_FLIGHT + 10):
            group.start_soon(client.request, "hold", 0, int)
        await client.wait_notes(MAX_IN_FLIGHT)
        assert await client.request("release", 0, int, lane="urgent") == MAX_IN_FLIGHT
        await client.wait_notes(MAX_IN_FLIGHT + 10)
        assert await client.request("release", 0, int) == 10


async def test_an_unanswered_request_spares_a_child_that_still_talks():
    async with open_client() as client:
        client.request_timeout = 0.5
        with pytest.raises(errors.StalledError, match="did not answer hold"):
            await client.request("hold", 0, int)
        assert client.failure is None


@pytest.mark.slow
async def test_a_request_does_not_time_out_while_the_child_works_through_earlier_ones():
    answers = []

    async def work():
        answers.append(await client.request("work", 0.1, int))

    async with open_client() as client:
        client.request_timeout = 1
        async with anyio.create_task_group() as group:
            for _ in range(20):
                group.start_soon(work)
    assert answers == [0] * 20


async def test_noise_is_skipped_half_characters_are_mended_and_unknown_requests_refused():
    lines = ['{"method":"n","params":"a\\ud83d"}', "banner", "\xff", "[]", '{"id":9,"method":"x"}']
    async with open_client() as client:
        await client.request("write", "\n".join([*lines, ""]), int)
        await client.wait_notes(2)
        with pytest.raises(errors.InputError, match="surrogate"):
            await client.request("hello", "\ud83d", str)
    assert client.noise == [b"banner", b"\xff", b"[]"]
    assert client.notes[0] == "a?"
    assert (client.notes[1]["id"], client.notes[1]["error"]["code"]) == (9, -32601)


async def test_nesting_past_the_limit_is_a_protocol_error():
    async with open_client() as client:
        with pytest.raises(errors.ProtocolError, match="nested"):
            await client.request("write", '{"method":"n","params":' + "[" * 200_000 + "\n", int)


async def test_big_messages_pass_both_ways_at_once():
    text = os.urandom(4 << 20).hex()

    async def echo():
        assert await client.request("hello", text, str) == text

    async with open_client() as client, anyio.create_task_group() as group:
        group.start_soon(echo)
        group.start_soon(echo)


async def test_four_first_borrowers_cause_one_start_even_if_one_is_cancelled():
    async def borrow(patience):
        with anyio.move_on_after(patience):
            async with lease(turns=9) as client:
                answers.append(await client.request("hello", 1, int))

    answers = []
    async with open_pool() as (lease, made), anyio.create_task_group() as group:
        for patience in (0, None, None, None):
            group.start_soon(borrow, patience)
    assert (answers, len(made)) == ([1, 1, 1], 1)


async def test_at_the_cap_borrowers_wait_and_the_idle_child_is_evicted():
    order = []

    async def borrow():
        async with lease("second"):
            order.append("second")

    async with (
        open_pool(max_children=1) as (lease, made),
        anyio.create_task_group() as group,
        lease("first") as first,
    ):
        group.start_soon(borrow)
        await first.request("hello", 0, int)
        assert made == [first]
        order.append("first")
    assert order == ["first", "second"]


async def test_an_idle_child_is_released():
    async with open_pool(idle_seconds=0.01) as (lease, _):
        async with lease() as client:
            pass
        await client._child.exited.wait()
        async with lease() as again:
            assert again is not client


async def test_a_crash_loop_backs_off():
    async with open_pool() as (lease, made):
        for _ in range(6):
            began = anyio.current_time()
            with pytest.raises(errors.HandshakeError):
                async with lease(command=["false"]):
                    pass
    assert len(made) == 6
    assert anyio.current_time() - began > 0.3
