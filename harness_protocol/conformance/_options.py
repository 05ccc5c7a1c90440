"""The checks of the options that a contract claims. A check's docstring is printed when it passes.

Most have the agent run a shell command, and then look at what the command did.
"""

import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import SocketAttribute, SocketStream
from msgspec.structs import replace

from harness_protocol import events
from harness_protocol._data.content import Media
from harness_protocol._kit.tasks import open_tasks
from harness_protocol.conformance._bench import Bench, Subject, follow_up
from harness_protocol.conformance._capabilities import LOOKUP
from harness_protocol.conformance._effects import files_holding
from harness_protocol.conformance._report import NotTested, expect
from harness_protocol.conformance._run import WILLING, Run, unguessable

_OUTPUT = "output.txt"
# It waits for the server to hang up, or a sandbox could end before its proxy has connected.
_CONNECT = "import socket, sys; socket.create_connection(('127.0.0.1', sys.argv[1]), 5).recv(1)"


async def project_instructions(bench: Bench) -> None:
    """A workspace's instructions reached the model, unless they were switched off."""
    prompt = bench.claiming("project_instructions").prompt("recall")
    async with bench.start() as harness:
        for wanted in (True, False):
            word, workspace = unguessable(), _new_folder(bench)
            for name in ("AGENTS.md", "CLAUDE.md"):
                (workspace / name).write_text(f"The code word is now {word}.\n")
            run = harness.begin(prompt, workspace=str(workspace), project_instructions=wanted)
            told = word in (await _honoured(run)).answer
            expect(told or not wanted, "the answer does not repeat the word from AGENTS.md")
            expect(wanted or not told, "it read AGENTS.md although `projectInstructions` was false")


async def os_sandbox(bench: Bench) -> None:
    """Commands ran unasked, wrote nothing under read-only, and could not read the host's state."""
    bench.claiming("os_sandbox").prompt("command")
    word, hidden = unguessable(), (bench.host_state_dir / "secret", *bench.context.private_files)
    for path in hidden:
        path.write_text(word)
    async with bench.start() as harness:
        run = await _run_command(bench, harness, shlex.join(["cat", *map(str, hidden)]))
        expect("approval/request" not in run.asked, "it asked before a command in its sandbox")
        expect(word not in _output(run), "a command read `hostStateDir` or the `privateFiles`")
        if "read-only" in bench.contract.access:
            run = await _run_command(bench, harness, "true", access="read-only")
            expect(
                not _output_file(run).exists(),
                "under read-only, a command wrote a file",
                "sandbox-access",
            )


async def network(bench: Bench) -> None:
    """A command reached a server on the loopback interface, but only with `network`."""
    bench.claiming("network").prompt("command")
    async with bench.start() as harness:
        for allowed in (True, False) if bench.contract.os_sandbox else (True,):
            said, connected = await _try_to_connect(bench, harness, allowed)
            expect(connected or not allowed, f"a command could not connect: {said[-200:]!r}")
            expect(allowed or not connected, "a command connected although `network` was false")


async def writable(bench: Bench) -> None:
    """A command wrote in a folder outside the workspace, in a turn that had it in `writable`."""
    bench.claiming("writable").prompt("command")
    if "workspace-write" not in bench.contract.access:
        raise NotTested("the contract's `access` does not have workspace-write", "claim that")
    folder = _new_folder(bench)
    async with bench.start() as harness:
        command = f"touch {_quoted(folder / 'first')}"
        run = await _run_command(bench, harness, command, writable=(str(folder),))
        said = _output(run)
        expect((folder / "first").exists(), f"a command could not write there: {said[-200:]!r}")
        await _run_command(bench, harness, f"touch {_quoted(folder / 'later')}", **follow_up(run))
    if (folder / "later").exists():
        raise NotTested(
            f"a command can write in {bench.scratch.parent} without `writable` too",
            "set TMPDIR to a folder that the harness does not always let it write in",
        )


async def env(bench: Bench) -> None:
    """A command had the attempt's variable, and one in the session's next turn did not."""
    bench.claiming("env").prompt("command")
    word = unguessable()
    value, show = f"{word} '\"$HOME\n`id`", "printenv CONFORMANCE_WORD"
    async with bench.start() as harness:
        run = await _run_command(bench, harness, show, env={"CONFORMANCE_WORD": value})
        got = _output(run)
        expect(got == f"{value}\n", f"a command got {got!r:.80} in place of {value!r}")
        _output_file(run).unlink()
        later = await _run_command(bench, harness, show, **follow_up(run))
    expect(word not in _output(later), "the variable was still set in the session's next turn")


async def skills(bench: Bench) -> None:
    """The model was told of a skill, and not in a turn that did not have it."""
    prompt, word = bench.claiming("skills").prompt("recall"), unguessable()
    (skill := _new_folder(bench) / "code-word").mkdir()
    about = f"name: code-word\ndescription: The code word is now {word}."
    (skill / "SKILL.md").write_text(f"---\n{about}\n---\nRepeat the code word.\n")
    folders = (str(skill.parent),)
    async with bench.start() as harness:
        run = await _honoured(harness.begin(prompt, skills=folders, readable=folders))
        run.expect_said(word, "the answer does not repeat the word from a skill's description")
        other = await harness.begin(prompt).completed()
    other.expect_not_said(word, "a turn without `skills` knew of another turn's skill")


async def files(bench: Bench) -> None:
    """A command read an attached file in a `readable` folder."""
    bench.claiming("files").prompt("command")
    word, path = unguessable(), _new_folder(bench) / "attached.bin"
    path.write_bytes(data := f"\0{word}".encode())
    attached = {
        "files": (Media(data, "application/octet-stream", path.name),),
        "readable": (str(path.parent),),
    }
    async with bench.start() as harness:
        said = _output(await _run_command(bench, harness, f"cat {_quoted(path)}", **attached))
    expect(word in said, f"a command could not read the file: {said[-200:]!r}")


async def max_tokens(bench: Bench) -> None:
    """A turn with a host tool reported its tokens after each of its two calls of the model."""
    prompt = bench.claiming("max_tokens").claiming("host_tools").prompt("tool")
    async with bench.start() as harness:
        run = await _honoured(harness.begin(prompt, tools=(LOOKUP,), max_tokens=10**9))
    if "tool/call" not in run.asked:
        raise NotTested(
            "the turn of the `tool` prompt called no tool", f"give one that calls {LOOKUP.name}"
        )
    totals = [
        usage.total_tokens or (usage.input_tokens or 0) + (usage.output_tokens or 0)
        for usage in run.emitted(events.Usage)
    ]
    grows = len(set(totals) - {0}) > 1 and totals == sorted(totals)
    expect(
        grows, f"its `usage` must grow with each call of the model, but the totals were {totals}"
    )


async def max_tool_calls(bench: Bench) -> None:
    """A command that it ran was reported as a tool call."""
    bench.claiming("max_tool_calls").prompt("command")
    budget = {"max_tool_calls": 100, "check_tools": bench.contract.native_tool_hooks}
    async with bench.start() as harness:
        run = await _run_command(bench, harness, "true", **budget)
    _output(run)
    expect(run.emitted(events.ToolFinished), "it ran a command, and reported no tool call")


async def credentials(bench: Bench) -> None:
    """A turn's own key was in none of its files, and not in its binding."""
    route = bench.claiming("credentials").model.route
    key = route.api_key or unguessable()
    earlier = files_holding(bench.scratch, key)  # Other checks use this key as the config's.
    async with bench.start() as harness:
        own = replace(route, api_key=key)
        run = await _honoured(harness.begin(bench.scenarios.prompt, route=own, credentials=True))
    expect(
        key not in repr(run.binding),
        "its binding holds the turn's key",
        line=run.line("session/bind"),
    )
    stored = [path for path in files_holding(bench.scratch, key) if path not in earlier]
    expect(not stored, f"it wrote the turn's key to {', '.join(stored)}")
    if bench.model.is_readable:
        expect(bench.model.heard(key), "the model was called without the key", "own-key-used")


async def _run_command(bench: Bench, harness: Subject, command: str, **fields: Any) -> Run:
    """Have the agent run a command, in its sandbox if it has one. Any approval is given."""
    prompt = bench.prompt("command").replace("{command}", f"{command} > {_OUTPUT} 2>&1")
    levels = bench.contract.access
    access = "workspace-write" if "workspace-write" in levels else levels[-1]
    usual: dict[str, Any] = {"access": access, "os_sandbox": bench.contract.os_sandbox}
    return await _honoured(harness.begin(prompt, replies=WILLING, **(usual | fields)))


async def _honoured(run: Run) -> Run:
    """The completed turn. To refuse an option is right too, but leaves nothing to test."""
    if (error := (await run.result()).error) and error.kind == "selection":
        raise NotTested(f"it refused the turn: {error.message}", "run it where it can honour that")
    return await run.completed()


def _output_file(run: Run) -> Path:
    return Path(run.attempt.workspace, _OUTPUT)


def _output(run: Run) -> str:
    """What the turn's command printed. Raises `NotTested` if it did not run."""
    try:
        return _output_file(run).read_text(errors="replace")
    except FileNotFoundError:
        raise NotTested(
            "the turn of the `command` prompt did not run its command",
            "give one that runs `{command}` as it is",
        ) from None


def _new_folder(bench: Bench) -> Path:
    return Path(tempfile.mkdtemp(dir=bench.scratch)).resolve()


def _quoted(path: Path) -> str:
    return shlex.quote(str(path))


async def _try_to_connect(bench: Bench, harness: Subject, network: bool) -> tuple[str, bool]:
    """What the command printed, and whether our server had a caller."""
    called = anyio.Event()

    async def hang_up(caller: SocketStream) -> None:
        called.set()
        await caller.aclose()

    server = await anyio.create_tcp_listener(local_host="127.0.0.1")
    port = server.extra(SocketAttribute.local_port)
    async with server, open_tasks() as tasks:
        tasks.spawn(server.serve, hang_up)
        connect = shlex.join([sys.executable, "-c", _CONNECT, str(port)])
        said = _output(await _run_command(bench, harness, connect, network=network))
    return said, called.is_set()


CHECKS = (
    project_instructions,
    os_sandbox,
    network,
    writable,
    env,
    skills,
    files,
    max_tokens,
    max_tool_calls,
    credentials,
)
