import base64

import pytest
from msgspec.structs import replace

from harness_host import Host, Media, ToolResult, tool
from harness_host.testing import ScriptedModel, call, say
from harness_protocol import ToolCall
from puppet import ABLE, Puppet, host_of
from runtimes.support import CONFIGS, case, joint_config
from tools.support import open_bench

pytestmark = pytest.mark.anyio

CSV = Media(b"item,price\ntea,3\n", "text/csv", "prices.csv")
PDF = Media(b"%PDF-1.7 words", "application/pdf", "bill.pdf")
PNG = Media(
    base64.b64decode(
        "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
    ),
    "image/png",
    "dot.png",
)
SVG = Media(b"<svg>logo</svg>", "image/svg+xml", "logo.svg")
CSV_IN_WORDS = "(attached: prices.csv) text/csv, 17 bytes:\nitem,price\ntea,3"
PDF_IN_WORDS = "(attached: bill.pdf) application/pdf, 14 bytes, not shown"
PNG_IN_WORDS = "(attached: dot.png) image/png, 70 bytes, not shown"


def exporting(*media, text=""):
    @tool
    async def export() -> ToolResult:
        """Export the files."""
        return ToolResult(text, media)

    return export


@pytest.mark.parametrize("runtime", [case(name, repeat=name == "codex") for name in CONFIGS])
async def test_every_runtimes_model_gets_attachments_in_words(runtime, workspace):
    with ScriptedModel(call("export"), say("ok")) as model:
        tools = [exporting(CSV, PDF, SVG)]
        async with Host(CONFIGS[runtime](model), workspace=workspace, tools=tools) as host:
            result = await host.session("s").run("Export", access="full")
            stored = (await host.session("s").transcript())[1]
    [told] = model.requests[-1].tool_results
    assert [told.count(text) for text in (CSV_IN_WORDS, PDF_IN_WORDS, "<svg>logo")] == [1, 1, 1]
    assert (result.media, stored.media, stored.text) == ((CSV, PDF, SVG), (CSV, PDF, SVG), "")


@pytest.mark.parametrize(
    ("data", "kind", "ending"),
    [
        ("Grüße".encode(), "application/octet-stream", ":\nGrüße"),
        (b'{"a": 1}', "application/json", ':\n{"a": 1}'),
        ("Grüße".encode("utf-8-sig"), "text/csv", ":\nGrüße"),
        ("Grüße".encode("cp1252"), "text/csv", " 5 bytes, not shown"),
        ("жизнь".encode("koi8-r"), 'text/plain; charset="KOI8-R"', ":\nжизнь"),
        (b"plain", "text/plain; charset=unheard-of", " 5 bytes, not shown"),
        (b"PK\3\4\0\0", "application/zip", " 6 bytes, not shown"),
        (b"\x1f\x8b\x08", "application/gzip", " 3 bytes, not shown"),
        (b"RIFF", "audio/wav", " 4 bytes, not shown"),
        (b"II*", "image/tiff", " 3 bytes, not shown"),
        (b"", "text/csv", " 0 bytes, not shown"),
        (b"", "image/png", " 0 bytes, not shown"),
    ],
)
async def test_text_is_told_from_other_content(data, kind, ending):
    async with open_bench(exporting(Media(data, kind, "file"), text="Done.")) as bench:
        [told] = await bench.calls(call("export"))
    assert told.startswith(f"Done.\n(attached: file) {kind}, {len(data)} bytes")
    assert ending in told


async def test_big_files_do_not_fill_the_context_window():
    big = Media(("x" + "é" * 500_000).encode(), "application/octet-stream", "big.log")
    async with open_bench(exporting(big, CSV)) as bench:
        [told] = await bench.calls(call("export"))
    assert "éé\n[452001 more characters are not shown.]" in told
    assert "(attached: prices.csv) text/csv, 17 bytes, not shown" in told


async def test_a_hidden_tools_attachments_reach_the_model():
    async with open_bench(exporting(CSV, PDF), tools={"toolSearch": True}) as bench:
        [told] = await bench.calls(call("tool_call", id="export"))
    assert (told.count(CSV_IN_WORDS), told.count(PDF_IN_WORDS)) == (1, 1)


@pytest.mark.slow
async def test_code_can_read_an_attachment_and_the_model_is_told_of_it():
    async with open_bench(exporting(CSV), tools={"codeMode": True}) as bench:
        [told] = await bench.calls(call("run_code", code="export().split()[1].upper()"))
    assert told.startswith(f"TEA,3\n{CSV_IN_WORDS}")


async def test_a_runtime_without_images_is_told_of_an_image():
    told = []

    async def play(attempt, host):
        told.append(await host.call_tool(ToolCall("c", "export")))

    puppet = Puppet(play, contract=replace(ABLE, images=False))
    async with host_of(puppet, tools=[exporting(PNG)]) as host:
        await host.run("Export")
    assert told == [ToolResult(PNG_IN_WORDS, (PNG,))]


@pytest.mark.parametrize(
    "runtime", [case("embedded"), case("codex", repeat=True), case("claude-cli")]
)
async def test_a_runtime_that_takes_over_a_session_is_told_of_its_attachments(runtime, workspace):
    with ScriptedModel(call("export"), say("Done"), say("ok")) as model:
        config = joint_config(dict.fromkeys(["embedded", runtime], model))
        async with Host(config, workspace=workspace, tools=[exporting(CSV, PDF, PNG)]) as host:
            session = host.session("s", access="full")
            await session.run("Export", model="for-embedded/gpt-5.5")
            name = CONFIGS[runtime](model)["agents"]["defaults"]["model"].partition("/")[2]
            await session.run("And?", model=f"for-{runtime}/{name}")
    request = model.requests[-1]
    told = "\n".join(message.text for message in request.messages)
    words = (CSV_IN_WORDS, PDF_IN_WORDS, "prices.csv", "bill.pdf")
    assert [told.count(text) for text in words] == [1] * 4
    assert len(request.images) + told.count(PNG_IN_WORDS) == 1


async def test_earlier_attachments_stay_within_the_history_budget():
    big, history = Media(b"1,2\n" * 100_000, "text/csv", "big.csv"), []

    async def play(attempt, host):
        history[:] = await host.history()
        await host.call_tool(ToolCall("c", "export"))

    puppet = Puppet(play, contract=replace(ABLE, history="host"))
    async with host_of(puppet, tools=[exporting(big)], defaults={"contextTokens": 20_000}) as host:
        for _ in range(7):
            await host.session("s").run("Export")
    results = [entry.text for entry in history if entry.call]
    assert ["big.csv" in text for text in results] == [True] * 6
    assert ["1,2\n" * 3000 in text for text in (results[0], results[-1])] == [False, True]
    assert sum(map(len, results)) < 3 * 20_000
