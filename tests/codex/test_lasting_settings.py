"""A loaded thread is not sent the settings that it is known to have."""

import pytest

from codex.support import (
    ON_EACH_RELEASE,
    ON_ONE_RELEASE,
    ON_THE_NEWEST_MODEL_TOO,
    hooking,
    listening,
    output_of,
    requests_in,
)
from harness_host import errors
from harness_host.testing import Gate, fail, say, usage, wait

pytestmark = pytest.mark.anyio

SCHEMA = {"type": "object", "properties": {}, "required": [], "additionalProperties": False}


def carried_settings(record):
    return [bool(p.keys() - {"threadId", "input"}) for p in requests_in(record, "turn/start")]


@ON_EACH_RELEASE
async def test_only_a_change_is_sent_and_it_lasts(open_host, model, home):
    steps = [
        ({}, "gpt-5.5", "medium"),
        ({"thinking": "high"}, "gpt-5.5", "high"),
        ({"thinking": "low", "model": "local/gpt-5.4"}, "gpt-5.4", "low"),
        ({}, "gpt-5.5", "medium"),
    ]
    async with open_host(record=home / "record") as host:
        for options, name, effort in steps:
            for _ in range(2):
                await host.session("s").run("go", **options)
                request = model.requests[-1]
                assert (request.model, request.body["reasoning"]["effort"]) == (name, effort)
    assert carried_settings(home / "record") == [True, False] * len(steps)


@pytest.mark.slow
@pytest.mark.parametrize("hooked", [False, True], ids=["no-policy", "policy"])
@ON_EACH_RELEASE
async def test_access_and_workspace_hold_in_a_turn_that_is_not_sent_them(
    open_host, model, home, workspace, hooked
):
    (other := home / "other").mkdir()
    steps = [
        ("full", workspace, ["workspace", "other"]),
        ("workspace-write", workspace, ["workspace"]),
        ("workspace-write", other, ["other"]),
        ("read-only", other, []),
    ]
    probe = f"for name in workspace other; do touch {home}/$name/made && echo +$name; done"
    plugins = [hooking("before_tool_call", lambda event: None)] * hooked
    async with open_host(record=home / "record", plugins=plugins) as host:
        for access, folder, writable in steps:
            await host.session("s").run("go", access=access, workspace=folder)
            shown = await output_of(
                host.session("s"), model, probe, access=access, workspace=folder
            )
            assert [word[1:] for word in shown.split() if word[0] == "+"] == writable
    assert carried_settings(home / "record") == [True, False] * len(steps)


@pytest.mark.slow
@ON_EACH_RELEASE
async def test_a_repository_that_appears_between_turns_is_protected(
    open_host, model, workspace, home
):
    async with open_host(access="workspace-write", record=home / "record") as host:
        await host.session("s").run("go")
        (workspace / "elsewhere").mkdir()
        (workspace / ".git").write_text("gitdir: elsewhere\n")
        (workspace / ".agents").mkdir()
        await output_of(host.session("s"), model, "touch made elsewhere/made .agents/made")
    assert list(workspace.rglob("made")) == [workspace / "made"]
    assert carried_settings(home / "record") == [True, False]


@ON_ONE_RELEASE
async def test_a_schema_is_for_one_turn_and_is_always_sent(open_host, model):
    model.script(default=say("{}"))
    async with open_host() as host:
        for schema in (None, SCHEMA, SCHEMA, None):
            await host.session("s").run("go", **({"output": schema} if schema else {}))
    has_format = ["format" in request.body.get("text", {}) for request in model.requests]
    assert has_format == [False, True, True, False]


@pytest.mark.slow
@ON_EACH_RELEASE
async def test_settings_are_sent_again_after_any_doubt(open_host, model, home):
    async def refused():
        with pytest.raises(errors.InputError):
            await session.run("x" * (2**20 + 1), access="read-only")

    async def failed():
        model.script(fail(400))
        with pytest.raises(errors.ModelError):
            await session.run("go")

    async def interrupted():
        model.script(wait(gate := Gate()))
        turn = await session.start("go")
        await gate.reached()
        await turn.interrupt()

    async def compacted_by_itself():
        model.script(usage(500_000, 1), say("long"))
        await session.run("go")
        await session.run("go")

    async with open_host(access="full", record=home / "record") as host:
        session = host.session("s")
        await session.run("go")
        for doubt in (refused, failed, interrupted, session.compact, compacted_by_itself):
            await doubt()
            await session.run("go")
            await session.run("go")
            assert carried_settings(home / "record")[-2:] == [True, False], doubt


@pytest.mark.slow
@ON_EACH_RELEASE
async def test_a_sealed_sandbox_holds_in_a_turn_that_is_not_sent_it(open_host, model, home):
    probe = f"touch $TMPDIR/made && echo temp; ls {home}/state/sessions.db; {{}}"
    async with open_host(access="workspace-write", os_sandbox=True, record=home / "record") as host:
        await host.session("s").run("go")
        with listening() as connect:
            shown = await output_of(host.session("s"), model, probe.format(connect))
    assert [word in shown for word in ("temp", "sessions.db", "connected")] == [True, False, False]
    assert carried_settings(home / "record") == [True, False]


@pytest.mark.slow
@ON_THE_NEWEST_MODEL_TOO
async def test_the_skill_search_that_is_turned_off_gives_the_model_nothing(open_host, model, home):
    for config in ({"features.skill_search": True}, {}):
        async with open_host(harness={"config": config}, record=home / "record") as host:
            await host.run("Create a skill that makes images.")
    searched, plain = ((r.instructions, r.messages, r.tools) for r in model.requests)
    (start,) = requests_in(home / "record", "thread/start")
    assert (start["config"]["features.skill_search"], plain) == (False, searched)
