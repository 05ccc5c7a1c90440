"""A turn's options on an agent that we do not know, and the guards around them."""

import shlex

import pytest

from acp_agents.support import RESUMES, Scripted, asks, begins, says
from harness_host import Media, errors

pytestmark = pytest.mark.anyio

PDF = Media(b"%PDF-1", "application/pdf", "a b/c.pdf")


@pytest.fixture
def skill(home):
    (folder := home / "skills/tea").mkdir(parents=True)
    head = "name: tea\ndescription: >\n  Brew tea.\nallowed-tools: Bash"
    (folder / "SKILL.md").write_text(f"---\n{head}\n---\nBoil water.\n")
    return folder


@pytest.mark.parametrize(
    "option",
    [
        {"project_instructions": False},
        {"os_sandbox": True},
        {"network": False},
        {"writable": ["~"]},
        {"env": {"WORD": "marmalade"}},
        {"max_tokens": 5},
        {"credentials": lambda turn: "sk-tenant-a"},
    ],
    ids=lambda option: next(iter(option)),
)
async def test_an_unknown_agent_is_refused_what_acp_has_no_word_for(home, option):
    agent = Scripted(home)
    async with agent.host(harness={"asksFirst": True}, access="workspace-write") as host:
        with pytest.raises(errors.SelectionError, match=next(iter(option))):
            await host.run("hi", **option)
    assert agent.params("session/new") == []


async def test_writable_folders_are_additional_directories_while_they_last(home, workspace):
    can = {"sessionCapabilities": {"resume": {}, "additionalDirectories": {}}}
    agent = Scripted(home, can=can)
    async with agent.host() as host:
        await host.session("s").run("hi", writable=[workspace])
        assert (await host.session("s").run("hi")).thread == "rebuilt"
    folders = [params.get("additionalDirectories") for params in agent.params("session/new")]
    assert folders == [[str(workspace)], None]


@pytest.mark.parametrize("embeds", [True, False])
async def test_a_pdf_is_a_path_and_also_a_resource_if_the_agent_takes_those(home, embeds):
    agent = Scripted(home, can={"promptCapabilities": {"embeddedContext": embeds}})
    async with agent.host() as host:
        await host.run("hi", files=[PDF, Media(b"\xff\0", "application/zip", "d.zip")])
    words, *rest = agent.params("session/prompt")[0]["prompt"]
    assert "/2-d.zip" in words["text"]
    resource = {"uri": "attachment:///a%20b%2Fc.pdf", "mimeType": PDF.mime_type, "blob": "JVBERi0x"}
    assert rest == [{"type": "resource", "resource": resource}] * embeds


async def test_a_skill_is_added_to_a_session_and_leaves_it_by_a_rebuild(home, skill):
    agent = Scripted(home, can=RESUMES)
    async with agent.host() as host:
        runs = [await host.session("s").run("hi", skills=given) for given in ([], [skill], [])]
    assert [result.thread for result in runs] == ["new", "resumed", "rebuilt"]
    assert ["Brew tea." in prompt for prompt in agent.prompts] == [False, True, False]
    assert f"{skill}/SKILL.md" in agent.prompts[1]
    assert "allowed-tools" not in agent.prompts[1]


async def test_only_a_read_inside_a_readable_folder_needs_no_approval(home, skill):
    (skill / "link").symlink_to(home)

    def request(id, *paths, kind="read", **given):
        places = [{"path": str(path)} for path in paths]
        return asks(id, title=id, kind=kind, locations=places, rawInput={"a": 1, **given})

    inside = skill / "SKILL.md"
    refused = [
        request("link", skill / "link/secret"),
        request("dots", f"{skill}/../../secret"),
        request("twin", f"{skill}pot/secret"),
        request("both", inside, home / "secret"),
        request("nowhere"),
        request("nul", f"{inside}\0"),
        request("edit", inside, kind="edit"),
        request("other", inside, kind="other"),
        request("command", inside, command=f"cat {inside}; touch made"),
    ]
    agent = Scripted(home, [request("plain", inside), *refused, says("done")])
    async with agent.host(harness={"asksFirst": True}, access="read-only") as host:
        await host.run("hi", skills=[skill])
    assert agent.outcomes == ["allow_once", *["reject_once"] * len(refused)]


async def test_calls_that_an_agent_makes_unasked_count_too(home):
    calls = [begins(id, "ls", kind="execute", rawInput={"command": "ls"}) for id in "ab"]
    agent = Scripted(home, [*calls, ["wait_cancel"]])
    async with agent.host() as host:
        with pytest.raises(errors.BudgetError):
            await host.run("hi", max_tool_calls=1)


async def test_a_script_that_starts_the_agent_does_not_get_the_turns_variables(home):
    agent = Scripted(home, name="gemini-cli")
    command = ["bash", "-c", f'echo "[$WORD]" >> {home}/seen; exec {shlex.join(agent.command)}']
    async with agent.host(harness={"command": command}) as host:
        await host.run("hi", env={"WORD": "marmalade"})
    assert set((home / "seen").read_text().split()) == {"[]"}


@pytest.mark.parametrize(
    ("name", "option", "error"),
    [
        ("OpenCode", {"credentials": lambda turn: "{file:~/secret}"}, "a brace"),
        ("@agentclientprotocol/codex-acp", {"credentials": lambda turn: "sk-a"}, "a baseUrl"),
        ("gemini-cli", {"env": {"QUOTES": "'" * 50_000}}, "too big"),
    ],
)
async def test_a_value_that_an_agent_would_misread_is_refused(home, name, option, error):
    agent = Scripted(home, name=name)
    async with agent.host() as host:
        with pytest.raises(errors.HostError, match=error):
            await host.run("hi", **option)
    assert agent.params("session/new") == []


async def test_a_fork_and_a_rewind_are_rebuilt_from_the_kept_turns(home):
    agent = Scripted(home, can=RESUMES)
    async with agent.host() as host:
        session = host.session("s")
        await session.run("apple")
        await session.run("banana")
        first, second = (e.turn_id for e in await session.transcript() if e.role == "user")
        fork = await session.fork("f", at=first)
        await session.rewind(second)
        assert [(await each.run("cherry")).thread for each in (fork, session)] == ["rebuilt"] * 2
    assert [("apple" in p, "banana" in p) for p in agent.prompts[2:]] == [(True, False)] * 2
    assert len(agent.params("session/new")) == 3
