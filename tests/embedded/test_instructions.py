"""What the model is told from files: the workspace's AGENTS.md, and skills."""

import os

import pytest

from embedded.support import configured, notices, run_once, statuses
from harness_embedded._folders import Folders
from harness_host import Host
from harness_host.errors import SelectionError
from harness_host.testing import ScriptedModel, call, patch, shell

pytestmark = pytest.mark.anyio


@pytest.fixture
def told(workspace):
    """Runs a turn, and gives the model's instructions and the notices."""

    async def told(agent=(), **options):
        with ScriptedModel() as model:
            config = configured(model, agent=agent)
            seen, _ = await run_once(config, **{"workspace": workspace, **options})
        return model.requests[0].instructions, notices(seen)

    return told


def skill(folder, text="---\nname: tides\ndescription: Tide tables.\n---\nThe body."):
    folder.mkdir(parents=True)
    (folder / "SKILL.md").write_text(text)
    return folder


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
async def test_the_file_is_read_as_editors_save_it(told, use, workspace, encoding):
    (workspace / "AGENTS.md").write_bytes("Café “rules”\r\nTwo\r\n".encode(encoding))
    instructions, warnings = await told()
    assert (instructions.endswith("\n\nCafé “rules”\nTwo"), warnings) == (True, [])
    [read], _ = await use(call("read", path="AGENTS.md"))
    assert read.output == "Café “rules”\r\nTwo\r\n"


async def test_each_turn_reads_the_file_anew_unless_told_not_to(workspace):
    with ScriptedModel() as model:
        async with Host(configured(model), workspace=workspace) as host:
            for text, wanted in [("rule-a", True), ("rule-b", True), ("rule-c", False)]:
                (workspace / "AGENTS.md").write_text(text)
                await host.session("s").run("Go", project_instructions=wanted)
    found = [[x for x in "abc" if f"rule-{x}" in str(each.body)] for each in model.requests]
    assert found == [["a"], ["b"], []]


@pytest.mark.parametrize(("agent", "limit"), [({}, 64_000), ({"contextTokens": 4000}, 4000)])
async def test_a_long_file_is_cut_with_a_notice(told, workspace, agent, limit):
    (workspace / "AGENTS.md").write_text("語" * 1_000_000)
    instructions, [warning] = await told(agent)
    assert (instructions.count("語"), f"{limit:,}" in warning) == (limit, True)


@pytest.mark.parametrize(
    "make",
    [os.mkfifo, os.mkdir, lambda path: path.write_bytes(b"\0\1"), lambda p: p.symlink_to(p.name)],
)
async def test_a_file_that_cannot_be_used_is_only_a_notice(told, workspace, make):
    make(workspace / "AGENTS.md")
    instructions, [warning] = await told()
    assert ("AGENTS.md" in instructions, "AGENTS.md" in warning) == (False, True)


async def test_a_link_is_followed_only_to_a_document_of_the_workspace(told, home):
    (home / "state").mkdir(0o700)
    (outside := home / "outside").mkdir()
    for path in ("CLAUDE.md", ".env", "state/notes.md"):
        (home / path).write_text("the content")
    for target in ("CLAUDE.md", ".env", "state/notes.md", "/proc/self/environ"):
        (home / "AGENTS.md").symlink_to(target)
        instructions, warnings = await told(workspace=home)
        is_followed = target == "CLAUDE.md"
        assert ("AGENTS.md" in instructions, not warnings) == (is_followed, is_followed), target
        (home / "AGENTS.md").unlink()
    (outside / "AGENTS.md").symlink_to("../CLAUDE.md")
    assert "the content" not in (await told(workspace=outside))[0]


async def test_a_hard_link_to_a_login_is_not_read(told, home, workspace):
    (home / ".claude.json").write_text("made-up-key")
    (workspace / "AGENTS.md").hardlink_to(home / ".claude.json")
    instructions, [warning] = await told()
    assert ("made-up-key" in instructions, "may hold a key" in warning) == (False, True)


@pytest.mark.parametrize("step", [call("read", path="a/f"), patch("a/f", "changed")])
async def test_a_link_made_after_the_check_is_not_followed(use, home, workspace, monkeypatch, step):
    (home / "f").write_text("private")
    (workspace / "a").mkdir()
    resolve = Folders.resolve

    def resolve_then_swap(*arguments, **options):
        path = resolve(*arguments, **options)
        (workspace / "a").rmdir()
        (workspace / "a").symlink_to(home)
        return path

    monkeypatch.setattr(Folders, "resolve", resolve_then_swap)
    finished, _ = await use(step)
    assert (statuses(finished), (home / "f").read_text()) == (["failed"], "private")


@pytest.mark.parametrize(
    ("text", "entry"),
    [
        ("---\nname: a\ndescription: Use when: tides\nlicense: MIT\n---\n", "a: Use when: tides ("),
        ('\ufeff---\r\nname: \'a\'\r\ndescription: "x \\"y\\""\r\n---\r\n', 'a: x "y" ('),
        ("---\ndescription: >-\n  one\n\n  two\nname: a\n---\n", "a: one two ("),
        ("---\nmetadata:\n  name: b\n---\nThe first line\nmore", "folder: The first line ("),
        ("# Only a title\nmore", "folder: # Only a title ("),
    ],
)
async def test_a_skill_is_listed_by_its_front_matter(told, home, text, entry):
    folder = skill(home / "folder", text)
    instructions, _ = await told(skills=[folder])
    assert f"\n- {entry}file: {folder}/SKILL.md)" in instructions


async def test_a_skills_files_are_read_but_not_changed_and_only_in_that_turn(use, tmp_path):
    real = skill(tmp_path / "elsewhere/tides")
    (real / "table.txt").write_text("high at six")
    (skills := tmp_path / "skills").mkdir()
    (skills / "tides").symlink_to(real)
    (tmp_path / "private").write_text("not a part of it")
    (real / "link").symlink_to(tmp_path / "private")
    reads = [call("read", path=f"{real}/SKILL.md"), shell(f"cat {skills}/tides/table.txt")]
    others = [patch(f"{real}/a", "x"), shell(f"touch {real}/b"), call("read", path=f"{real}/link")]
    finished, request = await use(*reads, *others, skills=[skills], os_sandbox=True)
    assert statuses(finished) == ["completed", "completed", "denied", "failed", "denied"]
    assert ("The body." in request.instructions, finished[1].output) == (False, "high at six")
    finished, request = await use(*reads, os_sandbox=True)
    assert (statuses(finished), "tides" in request.instructions) == (["denied", "failed"], False)


async def test_skills_are_refused_if_no_tool_could_load_one(use, home):
    with pytest.raises(SelectionError, match="skills"):
        await use(skills=[skill(home / "tides")], rules={"deny": ["read", "exec"]})
