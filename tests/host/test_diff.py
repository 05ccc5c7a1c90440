"""`result.diff`, against real git repositories."""

import os
import shutil
import subprocess
from pathlib import Path

import anyio
import pytest

from durable.support import parked, refund_tool, until, worker
from harness_host import DEFER, errors, events, tool
from harness_host.turns import _changes
from harness_protocol import Approval, ToolCall
from puppet import Puppet, events_of, host_of, of_type

pytestmark = pytest.mark.anyio

GIT = "git -c user.name=t -c user.email=t@example.com -c protocol.file.allow=always"


def sh(folder, script, given=None):
    script = f'git() {{ command {GIT} "$@"; }}; {script}'
    ran = subprocess.run(["sh", "-ec", script], cwd=folder, input=given, capture_output=True)
    assert not ran.returncode, ran.stderr
    return ran.stdout.decode()


@pytest.fixture
def repo(workspace):
    sh(workspace, "git init -q; mkdir sub; echo one > a; echo two > b; echo three > sub/c")
    sh(workspace, "echo '*.log' > .gitignore; git add .; git commit -qm first")
    return workspace


async def shell(attempt, host):
    sh(attempt.workspace, attempt.prompt)
    host.emit(events.Message("m", "done"))


async def diff_of(workspace, script, **options):
    async with host_of(Puppet(shell), workspace=workspace, access="full", **options) as host:
        return (await host.run(script)).diff


def names(diff):
    return [line.rpartition(" b/")[2] for line in diff.splitlines() if line.startswith("diff ")]


def contents(folder, *, of_git=False):
    files = (p for p in folder.rglob("*") if p.is_file() and (".git" in p.parts) == of_git)
    return {path.relative_to(folder): path.read_bytes() for path in files}


async def test_the_diff_holds_only_the_turns_changes_and_undoes_them(repo):
    sh(repo, "echo mine >> a; echo staged > s; git add s; echo loose > u; echo kept > v")
    before, of_git = contents(repo), contents(repo, of_git=True)
    diff = await diff_of(repo, "echo agent >> a; rm b u; echo new > 'sub/gr ü.txt'; chmod +x s")
    assert names(diff) == ["a", "b", "s", "sub/gr ü.txt", "u"]
    assert " one\n mine\n+agent\n" in diff
    assert contents(repo, of_git=True) == of_git
    sh(repo, "git apply -R", diff.encode())
    assert contents(repo) == before


async def test_no_change_is_an_empty_diff_and_no_repository_is_none(repo, home, caplog):
    assert await diff_of(repo, "echo ignored > x.log; touch a") == ""
    (plain := home / "plain").mkdir()
    assert await diff_of(plain, "echo new > x") is None
    (plain / ".git").mkdir()
    assert (await diff_of(plain, "echo new > y"), caplog.text) == (None, "")
    assert not list((home / "state" / "scratch").iterdir())


@pytest.mark.parametrize(
    "setup",
    [
        "git init -q r; cd r; echo one > a",
        "git init -q --object-format=sha256 r; cd r; echo one > a; git add a; git commit -qm a",
        "git clone -q workspace r; cd r; git update-index --split-index",
        "git -C workspace worktree add -q ../r",
        "git clone -q workspace real; ln -s real r",
        "git clone -q workspace r; chown -R 4321 r",
        "git clone -q workspace r; cd r; git sparse-checkout set --sparse-index other",
        "git clone -q workspace r; cd r; echo x > b; git stash -q; echo y > b; git commit -qam y; "
        "! git stash pop",
    ],
    ids=["unborn", "sha256", "split", "worktree", "link", "foreign", "sparse", "conflict"],
)
async def test_every_kind_of_repository_has_a_diff(repo, home, setup):
    if "chown" in setup and os.getuid():
        setup = setup.partition(";")[0]
    sh(home, setup)
    diff = await diff_of(home / "r", "echo more >> a")
    assert (names(diff), diff.endswith(" one\n+more\n")) == (["a"], True)


async def test_a_workspace_inside_a_repository_has_its_own_paths_alone(repo):
    script = "echo x >> c; echo y >> ../a; head -c 2000000 /dev/zero > big"
    assert names(await diff_of(repo / "sub", script)) == ["big", "c"]


async def test_what_the_agent_commits_is_in_the_diff(repo):
    assert names(await diff_of(repo, "echo x >> a; git mv b moved; git commit -qam agent")) == [
        "a",
        "b",
        "moved",
    ]


async def test_a_path_may_change_its_kind(repo, home):
    (home / "outside").mkdir()
    (home / "outside" / "c").write_text("not for the diff")
    script = "rm -r a b sub; mkfifo a; mkdir b; echo x > b/in; ln -s ../outside sub; git init -q in"
    diff = await diff_of(repo, script)
    assert names(diff) == ["a", "b", "b/in", "sub", "sub/c"]
    assert "not for the diff" not in diff


async def test_odd_names_and_bytes_are_no_obstacle(repo):
    script = r"""printf 'caf\351\n' > "$(printf 'x\377\ny')"; echo 1 > ./-rf"""
    diff = await diff_of(repo, script)
    assert "+caf\ufffd" in diff
    assert "b/-rf" in diff


async def test_big_files_are_named_but_not_read(repo):
    sh(repo, "truncate -s 8G huge untouched")
    script = "echo x >> huge; for n in 1 2 3 4 5 6; do seq 140000 > part$n; done; echo x >> sub/c"
    diff = await diff_of(repo, script)
    assert names(diff) == ["huge", *(f"part{n}" for n in range(1, 7)), "sub/c"]
    assert "Binary files a/huge and b/huge differ" in diff
    assert len(diff) < 4 << 20
    assert diff.endswith(" three\n+x\n")


async def test_nothing_that_a_repository_configures_is_run(repo, home):
    sh(home, "git clone -q workspace other; cd workspace; git submodule -q add ../other module")
    mark = f"touch {home}/ran; cat"
    keys = ("core.fsmonitor", "filter.x.clean", "diff.x.textconv", "diff.external")
    script = "; ".join(
        f"(cd {folder}; echo '* filter=x diff=x' > .gitattributes; echo x >> a; "
        + "; ".join(f"git config {key} '{mark}'" for key in keys)
        + ")"
        for folder in (".", "module")
    )
    assert names(await diff_of(repo, script)) == [".gitattributes", "a"]
    assert names(await diff_of(repo, "echo y >> a; echo y >> module/a")) == ["a"]
    assert not (home / "ran").exists()


async def test_a_state_directory_inside_the_workspace_is_left_out(repo):
    async with host_of(Puppet(shell), workspace=repo, state_dir=repo / "state") as host:
        result = await host.session("s").run("echo x >> a; echo x > state/own", access="full")
    assert names(result.diff) == ["a"]


async def test_a_read_only_turn_is_watched_from_its_first_tool_or_approval(repo):
    @tool
    def save() -> str:
        """Save."""
        Path(repo, "saved").write_text("x")
        return "saved"

    async def play(attempt, host):
        (repo / "a").write_text(f"the user's own edit, during {attempt.prompt}")
        if attempt.prompt == "tool":
            await host.call_tool(ToolCall("c", "save"))
        elif attempt.prompt == "approval" and await host.approve(Approval(tool="exec")):
            (repo / "b").unlink()

    async with host_of(Puppet(play), workspace=repo, tools=[save], approve=bool) as host:
        diffs = [(await host.run(prompt)).diff for prompt in ("talk", "tool", "approval")]
    assert list(map(names, diffs)) == [[], ["saved"], ["b"]]


async def test_a_turn_that_fails_or_is_stopped_has_its_diff(repo):
    async def play(attempt, host):
        await shell(attempt, host)
        host.emit(events.Notice("written"))
        await anyio.sleep_forever()

    async with (
        host_of(Puppet(play), workspace=repo, access="full") as host,
        host.stream("echo x >> a") as turn,
    ):
        async for event in turn:
            if isinstance(event, events.Notice):
                await turn.interrupt()
    assert (turn.result.status, names(turn.result.diff)) == ("interrupted", ["a"])
    async with host_of(Puppet(shell), workspace=repo, access="full") as host:
        with pytest.raises(errors.CrashedError) as raised:
            await host.run("rm b; false")
    assert names(raised.value.result.diff) == ["b"]


async def test_a_parked_turn_has_the_changes_of_its_runs_but_not_those_between(repo):
    async def play(attempt, host):
        sh(repo, "echo x >> b" if attempt.continuation else "echo x >> a")
        if attempt.continuation is None:
            await host.call_tool(ToolCall("c", "refund", {"order": 7}))
            await anyio.lowlevel.checkpoint()

    options = {"workspace": repo, "access": "full", "tools": [refund_tool([])]}
    async with worker(play, park=0, approve=DEFER, **options) as host:
        turn = await host.session("s").submit("go")
        asked = await until(turn, events.ApprovalRequested)
        await parked(host, turn)
        sh(repo, "echo between > sub/c")
        await host.answer(asked.id, True)
        assert names((await turn.wait()).diff) == ["a", "b"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [("echo junk > .git/index", "git failed"), ("rm .gitignore; mkfifo .gitignore", "took over")],
)
async def test_a_git_that_fails_or_hangs_costs_only_the_diff(repo, monkeypatch, damage, cause):
    if cause == "took over":
        monkeypatch.setattr(_changes, "GIT_SECONDS", 0.3)
    sh(repo, damage)
    async with host_of(Puppet(shell), workspace=repo, access="full") as host:
        seen = await events_of(host.stream("echo x >> a"))
    assert (seen[-1].result.status, seen[-1].result.diff) == ("completed", None)
    assert cause in of_type(seen, events.Notice)[0].message


async def test_without_git_there_is_no_diff(repo, monkeypatch):
    monkeypatch.setenv("PATH", str(repo))
    assert not shutil.which("git")
    async with host_of(Puppet(), workspace=repo, access="full") as host:
        assert (await host.run("hi")).diff is None


async def test_the_users_own_list_of_ignored_files_counts(repo, home, monkeypatch):
    (home / "ignored").write_text(".env\n")
    (home / "gitconfig").write_text(f"[core]\nexcludesFile = {home}/ignored\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(home / "gitconfig"))
    assert names(await diff_of(repo, "echo KEY=1 > .env; echo x >> a")) == ["a"]


async def test_line_ends_that_git_converts_are_no_change(repo):
    sh(repo, "git config core.autocrlf true; rm a b; git checkout a b; touch -t 200101010000 a b")
    sh(repo, "git add a b")
    diff = await diff_of(repo, r"printf 'x\r\n' >> a; touch b")
    assert (names(diff), diff.endswith(" one\n+x\n")) == (["a"], True)


async def test_a_big_file_may_become_a_folder(repo):
    sh(repo, "truncate -s 2M big")
    assert names(await diff_of(repo, "rm big; mkdir big; truncate -s 2M big/x")) == ["big", "big/x"]


async def test_a_turn_that_changes_nothing_only_has_git_look(repo, monkeypatch):
    async def note(command, **options):
        ran.extend(word for word in command if word in commands)
        return await run_process(command, **options)

    commands = ("rev-parse", "config", "ls-files", "update-index", "write-tree", "diff-index")
    ran, run_process = [], anyio.run_process
    monkeypatch.setattr(anyio, "run_process", note)
    assert await diff_of(repo, "true") == ""
    assert sorted(ran) == ["config", "ls-files", "ls-files", "rev-parse"]
