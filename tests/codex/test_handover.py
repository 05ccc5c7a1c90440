"""A thread stays loaded between turns, until it has been idle for long or somebody wants it."""

import json
import resource
import signal
import subprocess
import sys
from contextlib import asynccontextmanager

import anyio
import pytest

import programs
from codex.own_home import own_home  # noqa: F401
from codex.support import (
    ON_EACH_RELEASE,
    ON_ONE_RELEASE,
    answering,
    conversation,
    requests_in,
    until,
)
from disk import files_in, files_with
from harness_codex import _keeper, _threads
from harness_codex._handover import Handover
from harness_host import Host
from harness_host.testing import call, say, shell
from launcher.support import Far
from processes import descendants, send_to_all

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

ON_RELEASES_THAT_LOCK = pytest.mark.parametrize(
    "variant",
    [
        ("extra", "asyncio", "gpt-5.5"),
        pytest.param(("newest", "trio", "gpt-5.5"), marks=pytest.mark.natives),
    ],
    ids="-".join,
)

BOOKING_SCRIPT = str(programs.ROOT / "tests/codex/booking_server.py")
BOOKING = {"mcp_servers": {"booking": {"command": sys.executable, "args": [BOOKING_SCRIPT]}}}

# It runs each line as a turn. After "block" it reads on without letting its event loop run.
HOLDER = """
import sys, anyio
from harness_host import Host

async def main():
    async with Host(sys.argv[1], workspace=sys.argv[2]) as host:
        while line := (await anyio.to_thread.run_sync(sys.stdin.readline)).strip():
            if line == "block":
                print("blocked", flush=True)
                line = sys.stdin.readline().strip()
            print((await host.session("s").run(line)).thread, flush=True)

anyio.run(main)
"""


@pytest.fixture
def config_file(model, codex_command, home):
    (path := home / "config.json").write_text(json.dumps(model.config("codex", codex_command)))
    return path


@asynccontextmanager
async def holder(config_file, workspace):
    """Another process, and a function that gives it a line and returns its answer."""
    command = [sys.executable, "-c", HOLDER, str(config_file), str(workspace)]
    async with await anyio.open_process(command, stderr=None) as process:

        async def tell(line):
            await process.stdin.send(f"{line}\n".encode())
            with anyio.fail_after(60):
                return (await process.stdout.receive()).decode().strip()

        try:
            yield process, tell
        except BaseException:
            process.kill()
            raise


def locks(folder):
    """One for each loaded thread."""
    return files_in(folder, "thread-writer-locks/[0-9a-f]*.lock")


def booking_servers():
    return descendants(lambda argv: BOOKING_SCRIPT in argv)


def heard(model, *prompts):
    return conversation(model.requests[-1], *prompts) == list(prompts)


@pytest.fixture
def only_asking(monkeypatch):
    """Leaves out the watch on Codex's locks, as on a system that has no inotify."""
    monkeypatch.setattr(_threads, "_WATCH_AFTER_SECONDS", float("inf"))


@ON_EACH_RELEASE
async def test_a_thread_stays_loaded_while_others_come_and_go(open_host, model, home, monkeypatch):
    monkeypatch.setattr(_threads, "_WATCH_AFTER_SECONDS", 0)
    async with open_host(record=home / "record") as host:
        await host.session("s").run("one")
        for key in ("a", "b"):  # Each new Codex tries every thread's lock.
            async with open_host() as other:
                await other.session(key).run("hello")
                await other.session(key).delete()
        await host.session("s").run("two")
    assert not requests_in(home / "record", "thread/unsubscribe")
    assert heard(model, "one", "two")


@ON_EACH_RELEASE
async def test_two_processes_alternate(open_host, model, config_file, workspace, only_asking):
    async with open_host() as host, holder(config_file, workspace) as (_, tell):
        threads = []
        for number in "123":
            threads.append(await tell(f"theirs {number}"))
            threads.append((await host.session("s").run(f"ours {number}")).thread)
    assert threads == ["new"] + ["resumed"] * 5
    assert heard(model, *(f"{who} {number}" for number in "123" for who in ("theirs", "ours")))


@ON_ONE_RELEASE
async def test_a_worker_and_a_caller_alternate(open_host, model, config_file):
    command = [programs.HARNESS_HOST, "--config", str(config_file), "worker"]
    async with open_host() as host, await anyio.open_process(command) as worker:
        try:
            session, threads = host.session("s"), []
            for number in "12":
                threads.append((await session.run(f"direct {number}")).thread)
                threads.append((await (await session.submit(f"queued {number}")).wait()).thread)
        finally:
            worker.terminate()
    assert threads == ["new"] + ["resumed"] * 3
    assert heard(model, "direct 1", "queued 1", "direct 2", "queued 2")


@ON_EACH_RELEASE
async def test_two_children_of_one_host_alternate(open_host, model, only_asking):
    async with open_host() as host:
        threads = [
            (await host.session("s").run(f"turn {n}", max_tool_calls=n % 2 or None)).thread
            for n in range(4)
        ]
    assert threads == ["new"] + ["resumed"] * 3
    assert heard(model, *(f"turn {n}" for n in range(4)))


@ON_EACH_RELEASE
@pytest.mark.parametrize("how", ["frozen", "blocked", "killed"])
async def test_a_holder_that_cannot_answer_keeps_nobody_waiting(
    open_host, model, config_file, workspace, release, monkeypatch, how
):
    if how != "killed":
        monkeypatch.setattr(_keeper, "LOCK_PATIENCE_SECONDS", 0.2)
    harness = {"requestTimeoutSeconds": 600}
    async with open_host(harness=harness) as host, holder(config_file, workspace) as (them, tell):
        await tell("one")
        if how == "blocked":
            await tell("block")
        else:
            them.send_signal(signal.SIGSTOP if how == "frozen" else signal.SIGKILL)
        with anyio.fail_after(60):
            second = await host.session("s").run("two")
        assert heard(model, "one", "two")
        assert second.thread == ("resumed" if how == "killed" or "125" in release else "rebuilt")
        if how != "killed":
            them.send_signal(signal.SIGCONT)
            assert await tell("three") == "resumed"
            assert heard(model, "one", "two", "three")


@ON_EACH_RELEASE
@pytest.mark.parametrize("how", ["reset", "delete", "prune"])
async def test_another_process_erases_a_loaded_thread(
    open_host, model, home, only_asking, caplog, how
):
    codex_files = home / "state" / "harnesses"
    async with open_host() as host, open_host() as other:
        await host.session("s").run("zebra")
        await (other.prune(0) if how == "prune" else getattr(other.session("s"), how)())
        assert files_with("zebra", codex_files) == []
        assert (await host.session("s").run("again")).thread == "new"
    assert "zebra" not in model.requests[-1].texts
    assert files_with("zebra", codex_files) == []
    assert "not erased" not in caplog.text


@ON_RELEASES_THAT_LOCK
async def test_a_frozen_holder_writes_nothing_back_that_stays(
    open_host, config_file, workspace, home, caplog
):
    async with open_host() as host, holder(config_file, workspace) as (them, tell):
        await tell("zebra")
        them.send_signal(signal.SIGSTOP)
        await host.session("s").delete()
        assert "still has one of them loaded" in caplog.text
        them.send_signal(signal.SIGCONT)
        await until(lambda: not files_in(home / "state", "threads/*"))
        assert await tell("again") == "new"
    assert files_with("zebra", home / "state" / "harnesses") == []


@ON_EACH_RELEASE
async def test_another_process_forks_and_rewinds(open_host, model, only_asking):
    async with open_host() as host, open_host() as other:
        await host.session("s").run("one")
        await host.session("s").run("undone")
        await (await other.session("s").fork("copy")).run("aside")
        assert heard(model, "one", "undone", "aside")
        await other.session("s").rewind((await other.session("s").transcript())[-1].turn_id)
        await other.session("s").run("two")
        await host.session("s").run("three")
    assert model.requests[-1].texts[::2] == ["one", "two", "three"]


@ON_RELEASES_THAT_LOCK
async def test_a_host_of_an_earlier_release_gets_the_thread(open_host, model, home, monkeypatch):
    monkeypatch.setattr(Handover, "ask", lambda *_: None)  # It only keeps trying the lock.
    async with open_host() as host, open_host() as earlier:
        await host.session("s").run("zebra one")
        assert (await earlier.session("s").run("zebra two")).thread == "resumed"
        await host.session("s").delete()
        await until(lambda: not files_in(home / "state", "threads/*"))
    assert heard(model, "zebra one", "zebra two")
    assert files_with("zebra", home / "state" / "harnesses") == []


@ON_RELEASES_THAT_LOCK
async def test_a_users_own_codex_resumes_the_thread(own, model, workspace, monkeypatch):
    monkeypatch.setattr(_threads, "_WATCH_AFTER_SECONDS", 0)
    own.log_in()
    own.configure(
        'model_provider = "theirs"\n[model_providers.theirs]\n'
        f'name = "theirs"\nbase_url = "{own.url}"\nwire_api = "responses"'
    )
    async with own.host() as host:
        await host.session("s").run("one")
        (lock,) = locks(own.path)
        resume = [own.command[0], "exec", "--skip-git-repo-check", "resume", lock.stem, "theirs"]
        options = {"cwd": workspace, "stdin": subprocess.DEVNULL}
        if (await anyio.run_process(resume, check=False, **options)).returncode:
            await until(lambda: not locks(own.path))  # That try has made the host unload it.
            await anyio.run_process(resume, **options)
        assert (await host.session("s").run("two")).thread == "resumed"
    assert heard(model, "one", "theirs", "two")


@ON_ONE_RELEASE
async def test_adapters_behind_a_launcher_alternate(model, codex_command, home):
    with Far(home / "far") as far:
        config = far.behind(model.config("codex", codex_command))
        options = {"workspace": far.workspace}
        async with Host(config, **options) as one, Host(config, **options) as other:
            threads = [
                (await host.session("s").run(f"zebra {n}")).thread
                for n, host in enumerate((one, other, one))
            ]
            await other.session("s").delete()
            assert files_with("zebra", far.state_dir) == []
    assert threads == ["new", "resumed", "resumed"]
    assert heard(model, "zebra 0", "zebra 1", "zebra 2")


@ON_ONE_RELEASE
@pytest.mark.cluster
async def test_each_node_keeps_a_thread_of_its_own(open_host, model, home, postgres_url):
    def on(node, **options):
        return open_host(config={"store": {"url": postgres_url}}, state_dir=home / node, **options)

    async with on("a", record=home / "record") as a, on("a") as also_a, on("b") as b:
        threads = [
            (await host.session("s").run(f"zebra {n}")).thread
            for n, host in enumerate((a, b, a, also_a, b))
        ]
        assert heard(model, *(f"zebra {n}" for n in range(5)))
        await b.session("s").delete()
        await until(lambda: not files_in(home / "a", "threads/*"))
    assert threads == ["new", "rebuilt", "resumed", "resumed", "resumed"]
    assert not requests_in(home / "record", "thread/resume")
    assert [files_with("zebra", home / node) for node in "ab"] == [[], []]


@ON_ONE_RELEASE
async def test_few_idle_threads_keep_their_mcp_servers(open_host, model, home):
    async with open_host(harness={"config": BOOKING, "maxChildren": 2}) as host:
        for key in "abc":
            await host.session(key).run("hello")
        await until(lambda: len(booking_servers()) == 2)
        await until(lambda: len(locks(home)) == 2)


@ON_RELEASES_THAT_LOCK
async def test_an_mcp_server_that_has_died_is_started_again(open_host, model):
    async def book():
        model.script(call("book"), say("done"))
        await host.session("s").run("book", model="local/plain", ask=answering({"seats": "2"}))
        return '"accept' in model.requests[-1].tool_results[-1]

    async with open_host(harness={"config": BOOKING}, approve=answering(True)) as host:
        assert await book()
        server = booking_servers()
        assert (await book(), booking_servers()) == (True, server)
        send_to_all(server, signal.SIGKILL)
        await until(lambda: not booking_servers())
        await book()  # Only a call shows that it has died.
        assert await book()


@ON_ONE_RELEASE
async def test_idle_threads_leave_codex_files_to_open(open_host, home, monkeypatch):
    share = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
    monkeypatch.setattr(_threads, "_OPEN_FILES_PER_IDLE_THREAD", share)
    async with open_host(record=home / "record") as host:
        for key in "abacad":
            await host.session(key).run("hello")
        await until(lambda: len(locks(home)) == 2)
    assert not requests_in(home / "record", "thread/resume")


@ON_RELEASES_THAT_LOCK
async def test_a_new_rule_counts_from_the_next_turn(own, model, workspace):
    own.log_in()
    async with own.host(access="full") as host:
        await host.session("s").run("one")
        (own.path / "rules").mkdir()
        (own.path / "rules/more.rules").write_text(
            'prefix_rule(pattern=["touch"], decision="forbidden")'
        )
        model.script(shell("touch made"), say("done"))
        await host.session("s").run("two")
    assert not (workspace / "made").exists()


@ON_ONE_RELEASE
async def test_a_holder_leaves_no_pipe_behind(model, config_file, workspace, home):
    model.script(default=say("ok"))
    holders = home / "state" / "harnesses" / "codex" / "holders"
    async with holder(config_file, workspace) as (them, tell):
        await tell("one")
        them.kill()
    (left,) = holders.iterdir()
    async with holder(config_file, workspace) as (them, tell):
        await tell("two")
        assert not left.exists()
    assert list(holders.iterdir()) == []
