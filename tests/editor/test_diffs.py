"""The diffs that an editor is shown are the changes that real runtimes make."""

import pytest
from msgspec import UNSET

from acp_agents.real import codex_acp_config
from disk import contents
from editor.screen import calls, diffs, open_screen, words
from harness_host import Host
from harness_host.testing import call, patch, say
from harness_protocol import FileChange
from puppet import events_of
from runtimes.service import CAREFUL
from runtimes.support import CONFIGS

pytestmark = [pytest.mark.anyio, pytest.mark.natives]


@pytest.fixture
def anyio_backend():
    return "asyncio"  # Nothing here depends on the loop.


ODD = "a b/é `x` --- #1%.txt"
LONG = "".join(f"line {n}\n" for n in range(1, 41))
FILES = {
    "long.txt": LONG,
    "crlf.txt": "one\r\ntwo\r\nthree\r\n",
    "bare.txt": "one\ntwo",
    ODD: "-- a\n++ b\n@@ c\n",
    "whole.txt": "was\n",
}
# The file, a line in it, and what takes its place.
EDITS = [
    ("long.txt", "line 20", "twenty"),
    ("crlf.txt", "two", "2\nand a half"),
    ("bare.txt", "two", "2"),
    (ODD, "++ b", "--- d"),
]
EDIT_CALLS = {
    "embedded": lambda path, old, new: call("edit", path=path, old_text=old, new_text=new),
    "claude-cli": lambda path, old, new: call(
        "Edit", file_path=path, old_string=old, new_string=new
    ),
    "opencode": lambda path, old, new: call("edit", filePath=path, oldString=old, newString=new),
}
READ_CALLS = {
    "embedded": lambda path: call("read", path=path),
    "claude-cli": lambda path: call("Read", file_path=path),
    "opencode": lambda path: call("read", filePath=path),
}
SEVERAL = f"""+fresh
*** Update File: long.txt
@@
 line 4
-line 5
+five
@@
-line 30
+thirty
*** Update File: crlf.txt
@@
-two
+2
*** Update File: bare.txt
@@
-two
+2
*** Update File: {ODD}
*** Move to: moved.txt
@@
-++ b
+--- d
*** Delete File: whole.txt"""


def fill(workspace):
    for name, text in FILES.items():
        (workspace / name).parent.mkdir(exist_ok=True)
        (workspace / name).write_bytes(text.encode())
    return on_disk(workspace)


def on_disk(workspace):
    paths = (workspace / name for name in (*FILES, "new.txt", "moved.txt"))
    return {str(path): path.read_bytes().decode() for path in paths if path.exists()}


def applied(files, shown):
    """The files after a person has made the shown changes by hand."""
    files = dict(files)
    for path, old, new in (diff for each in shown for diff in diffs(each)):
        if old is None:
            assert path not in files
            files[path] = new
        else:
            assert files[path].count(old) == 1, (path, old)
            files[path] = files[path].replace(old, new)
    return files


def several_files():
    return patch(
        f"new.txt\n{SEVERAL}", ""
    )  # The step ends the patch after what it takes as a path.


@pytest.mark.parametrize(
    ("runtime", "access", "plugins"),
    [
        ("embedded", "workspace-write", [CAREFUL]),
        ("claude-cli", "read-only", []),
        ("claude-cli", "workspace-write", [CAREFUL]),
    ],
)
async def test_edits_and_writes_are_shown_as_they_are_made(
    model, workspace, runtime, access, plugins
):
    before = fill(workspace)
    reads = [READ_CALLS[runtime](str(workspace / name)) for name in FILES]
    edits = [EDIT_CALLS[runtime](str(workspace / name), old, new) for name, old, new in EDITS]
    writes = [patch(str(workspace / name), "is\r\nnow") for name in ("whole.txt", "new.txt")]
    model.script(*reads, *edits, *writes, say("Done."))
    config = CONFIGS[runtime](model)
    async with open_screen(config, workspace, access=access, plugins=plugins) as screen:
        await screen.run()
        loaded = await screen.load()
    shown, after = calls(screen.updates), on_disk(workspace)
    assert all(after[path] != text for path, text in before.items())
    assert applied(before, shown) == applied(before, screen.asked) == after
    assert [(each["kind"], each["title"], each["status"]) for each in shown] == [
        *(("read", f"Read {name}", "completed") for name in FILES),
        *(("edit", f"Edit {name}", "completed") for name in FILES),
        ("edit", "Create new.txt", "completed"),
    ]
    long = shown[len(FILES)]
    assert long["locations"] == [{"path": str(workspace / "long.txt"), "line": 17}]
    assert diffs(long)[0][1] == "".join(f"line {n}\n" for n in range(17, 24))
    asked = [each["toolCallId"] for each in screen.asked if each["kind"] == "edit"]
    assert asked == [each["toolCallId"] for each in shown[len(FILES) :]]
    assert calls(loaded) == shown


@pytest.mark.parametrize("runtime", ["codex", "codex-acp"])
async def test_a_patch_of_several_files_is_shown_as_it_is_made(model, workspace, runtime):
    before = fill(workspace)
    model.script(several_files(), say("Done."))
    # Codex offers its patch tool only to a model that it knows.
    config = CONFIGS[runtime](model) if runtime == "codex" else codex_acp_config(model, "gpt-5.5")
    async with open_screen(config, workspace) as screen:
        await screen.run()
        loaded = await screen.load()
    (shown,), (asked,) = calls(screen.updates), screen.asked
    before[str(workspace / "moved.txt")] = before.pop(str(workspace / ODD))
    after = on_disk(workspace)
    assert applied(before, [shown]) == after | {str(workspace / "whole.txt"): ""}
    assert (diffs(asked), asked["toolCallId"]) == (diffs(shown), shown["toolCallId"])
    assert (shown["kind"], shown["status"]) == ("edit", "completed")
    assert "Delete `whole.txt`" in words(shown)
    assert "Delete `whole.txt`" in words(asked)
    if runtime == "codex":  # codex-acp does not tell where a file came from.
        assert f"Move `` {ODD} `` to `moved.txt`" in words(asked)
        assert {"path": str(workspace / "long.txt"), "line": 4} in shown["locations"]
    assert calls(loaded) == [shown]


async def test_a_hooks_approval_on_codex_shows_the_patch_and_a_denial_keeps_it(model, workspace):
    before = fill(workspace)
    model.script(several_files(), say("Done."))
    options = {"access": "workspace-write", "plugins": [CAREFUL]}
    async with open_screen(CONFIGS["codex"](model), workspace, **options) as screen:
        screen.approves = False
        await screen.run()
    (shown,), (asked,) = calls(screen.updates), screen.asked
    assert diffs(asked) == [
        (str(workspace / "new.txt"), None, "fresh\n"),
        (str(workspace / "long.txt"), "line 4\nline 5\n", "line 4\nfive\n"),
        (str(workspace / "long.txt"), "line 30\n", "thirty\n"),
        (str(workspace / "crlf.txt"), "two\n", "2\n"),
        (str(workspace / "bare.txt"), "two\n", "2\n"),
        (str(workspace / "moved.txt"), "++ b\n", "--- d\n"),
        (str(workspace / "whole.txt"), "", ""),
    ]
    assert (shown["toolCallId"], diffs(shown)) == (asked["toolCallId"], diffs(asked))
    assert (shown["status"], shown["rawOutput"]) == ("failed", {"status": "denied"})
    assert on_disk(workspace) == before


async def test_a_patch_that_a_hook_asks_about_on_codex_is_one_call(model, workspace):
    fill(workspace)
    model.script(several_files(), say("Done."))
    options = {"access": "workspace-write", "plugins": [CAREFUL]}
    async with open_screen(CONFIGS["codex"](model), workspace, **options) as screen:
        await screen.run()
    (shown,), (asked,) = calls(screen.updates), screen.asked
    assert (shown["toolCallId"], shown["status"]) == (asked["toolCallId"], "completed")
    assert diffs(shown)[-1] == (str(workspace / "whole.txt"), "was\n", "")


@pytest.mark.parametrize("runtime", ["embedded", "codex"])
async def test_a_huge_patch_is_not_sent_a_second_time_as_changes(model, workspace, runtime):
    model.script(patch("big.txt", ("x" * 1023 + "\n") * 4097), say("Done."))
    options = {"access": "workspace-write", "plugins": [CAREFUL], "approve": lambda _: True}
    async with Host(CONFIGS[runtime](model), workspace=workspace, **options) as host:
        seen = await events_of(host.stream("Go"))
    assert (workspace / "big.txt").stat().st_size > 4 << 20
    assert {event.type: event.changes for event in seen if hasattr(event, "changes")} == {
        "tool_started": UNSET,
        "approval_requested": UNSET,
        "tool_finished": UNSET,
    }


async def test_an_acp_agents_edits_are_passed_on(model, workspace):
    before = fill(workspace)
    edits = [EDIT_CALLS["opencode"](str(workspace / name), old, new) for name, old, new in EDITS]
    reads = [READ_CALLS["opencode"](str(workspace / name)) for name, _, _ in EDITS]
    model.script(*reads, *edits, say("Done."))
    async with open_screen(CONFIGS["opencode"](model), workspace) as screen:
        await screen.run()
    after = on_disk(workspace)
    assert "twenty" in after[str(workspace / "long.txt")]
    for shown in (calls(screen.updates), screen.asked):
        made = applied(before, shown)
        # opencode shows the new lines as the model wrote them, and then ends them as the file does.
        crlf = str(workspace / "crlf.txt")
        assert made.pop(crlf).splitlines() == after[crlf].splitlines()
        assert made == {path: text for path, text in after.items() if path != crlf}


async def test_the_claude_clis_own_rules_for_an_edit_are_followed(model, workspace):
    edits = {
        "long.txt": {"old_string": "line 20", "new_string": ""},
        "crlf.txt": {"old_string": "one\ntwo", "new_string": "$& \\1"},
        "bare.txt": {"old_string": "o", "new_string": "0", "replace_all": True},
        "whole.txt": {"old_string": "b", "new_string": "B"},
        "new.txt": {"old_string": "", "new_string": "fresh"},
    }
    fill(workspace)
    (workspace / "whole.txt").write_bytes(b"\xef\xbb\xbfa\r\nb\r\nc\n")
    before = on_disk(workspace)
    model.script(
        *(call("Read", file_path=str(workspace / name)) for name in FILES),
        *(call("Edit", edit, file_path=str(workspace / name)) for name, edit in edits.items()),
    )
    async with open_screen(CONFIGS["claude-cli"](model), workspace, access="full") as screen:
        await screen.run()
    assert {each["status"] for each in calls(screen.updates)} == {"completed"}
    assert applied(before, calls(screen.updates)) == on_disk(workspace)


async def test_a_diff_is_no_way_around_a_rule_against_reading(model, workspace):
    fill(workspace)
    model.script(patch("whole.txt", "is"), patch("new.txt", "is"), say("Done."))
    config = CONFIGS["embedded"](model) | {"tools": {"deny": ["read"]}}
    async with open_screen(config, workspace, access="workspace-write") as screen:
        await screen.run()
    assert list(map(diffs, calls(screen.updates))) == [
        [],
        [(str(workspace / "new.txt"), None, "is")],
    ]


async def test_a_secret_in_a_change_is_not_stored(model, workspace, home):
    (workspace / "whole.txt").write_text(f"key={model.api_key}\n")
    model.script(patch("whole.txt", "none\n"), say("Done."))
    options = {"access": "workspace-write", "plugins": [CAREFUL]}
    async with open_screen(CONFIGS["embedded"](model), workspace, **options) as screen:
        await screen.run()
        (loaded,) = calls(await screen.load())
    assert diffs(loaded)[0][1:] == ("key=[redacted]\n", "none\n")
    assert not any(model.api_key.encode() in data for data in contents(home / "state").values())


@pytest.mark.parametrize(
    ("before", "after", "change"),
    [
        ("a\n" * 9, "a\n" * 10, ("a\n" * 3, "a\n" * 4, 7)),
        ("", "a", ("", "a", 1)),
        ("a\rb\x0cc\r\n", "a\rb\x0cc\n", ("a\rb\x0cc\r\n", "a\rb\x0cc\n", 1)),
    ],
)
def test_a_change_keeps_three_lines_around_it(before, after, change):
    found = FileChange.between("/f", before, after)
    assert (found.old_text, found.new_text, found.line) == change
