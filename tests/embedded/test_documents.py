"""A user's PDF reaches the model as content, or as a path if the provider refuses it."""

import re

import pytest

from embedded.support import APIS, PNG, configured, notices, run_once, streamed
from harness_host import Host
from harness_host.errors import ModelError
from harness_host.testing import ScriptedModel, call, fail, say, shell
from harness_protocol import Media

pytestmark = pytest.mark.anyio

PDF = Media(b"%PDF-1.7\n\0the report", "application/pdf", "report.pdf")
NAMED = {"filename": "report.pdf", "file_data": PDF.data_url}
PARTS = {
    "openai-responses": {"type": "input_file", **NAMED},
    "openai-completions": {"type": "file", "file": NAMED},
    "anthropic-messages": {
        "type": "document",
        "source": {"type": "base64", "media_type": "application/pdf", "data": PDF.base64},
    },
}


def has(request, media=PDF):
    return media.base64 in str(request.body)


def path_in(request, name):
    return re.search(rf"(?<= )/\S+{name}", "\n".join(request.texts))[0]


@pytest.mark.parametrize("api", APIS)
async def test_a_pdf_is_content_in_its_turn_and_in_later_ones(api):
    archive = Media(b"PK\3\4\0", "application/zip", "a.zip")
    with ScriptedModel() as model:
        async with Host(configured(model, api)) as host:
            await host.session("s").run("Read it", files=[PDF, archive])
            await host.session("s").run("And page two?")
    assert [str(request.body).count(str(PARTS[api])) for request in model.requests] == [1, 1]
    assert not has(model.requests[0], archive)


@pytest.mark.parametrize(
    ("api", "refusal"),
    [
        *((api, fail(400, message="invalid message format")) for api in APIS),
        (APIS[1], fail(500, "server_error", message="unsupported content[].type")),
        (APIS[1], fail(501, message="Unknown part type: file")),
        (APIS[2], fail(400, message="The PDF specified is password protected.")),
        (APIS[2], fail(413, "request_too_large")),
    ],
)
async def test_a_refused_pdf_leaves_its_path_and_is_not_sent_to_that_model_again(api, refusal):
    with ScriptedModel(refusal) as model:
        async with Host(configured(model, api)) as host:
            session = host.session("s")
            seen, _ = await streamed(session, files=[PDF], images=[Media(PNG, "image/png")])
            await session.run("And now?")
            await session.run("And you?", model="local/other")
    assert [has(request) for request in model.requests] == [True, False, False, True]
    assert (len(model.requests[1].images), bool(path_in(model.requests[1], PDF.name))) == (1, True)
    assert ["report.pdf" in notice for notice in notices(seen)] == [True]


async def test_a_bad_pdf_does_not_cost_an_earlier_good_one():
    bad = Media(b"%PDF-\0broken", "application/pdf", "bad.pdf")
    with ScriptedModel(default=lambda r: fail(400) if has(r, bad) else say("ok")) as model:
        async with Host(configured(model)) as host:
            await host.session("s").run("One", files=[PDF])
            await host.session("s").run("Two", files=[bad])
    assert (has(model.requests[-1]), has(model.requests[-1], bad)) == (True, False)


async def test_another_refusal_is_not_blamed_on_the_pdf(caplog):
    refusal = fail(400, message="no such model")
    with ScriptedModel(default=refusal) as model, pytest.raises(ModelError, match="no such model"):
        await run_once(configured(model), files=[PDF])
    assert "report.pdf" not in caplog.text


async def test_an_attachment_is_read_unasked_by_the_tools(workspace):
    table = Media(b"a,b\n" * 100_000, "text/csv", "big.csv")

    def steps(request):
        path = path_in(request, table.name)
        return [call("read", path=path, limit=1), shell(f"wc -l <{path}"), say("ok")]

    with ScriptedModel(default=steps) as model:
        await run_once(configured(model), workspace=workspace, files=[table], os_sandbox=True)
    assert [told.split()[0] for told in model.requests[-1].tool_results] == ["a,b", "100000"]
