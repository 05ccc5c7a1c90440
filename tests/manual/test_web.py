"""The servers of the manual, started as it says, and its clients of them."""

import json
import re
from pathlib import Path

import httpx2
import pytest

from cli.support import parsed
from harness_host.testing import Gate, partial, say, wait
from manual.pages import Example, runs
from manual.service import service
from manual.shell import until
from manual.support import EXAMPLES, SHOP
from web.browser import chromium
from web.command import server
from web.support import Client, bearer, error_of

SERVICE = Example("python", '@app.get("/approvals")')
WITH_TOOLS = Example("sh", "serve --http", "--tools shop.py")
MOUNTED = Example("python", "http.app(host")


def records(stream):
    """A stream's records, without the ids that vary."""
    return re.sub(r'(id: |"itemId":")[^"\n]+', r"\1", stream).strip().split("\n\n")


@pytest.mark.slow
@runs(serve=WITH_TOOLS)
def test_the_http_server_offers_the_tools_of_a_file(serve, bash, model):
    Path("shop.py").write_text(SHOP)
    bash.start(serve)
    token = bash.run("printf $HARNESS_HOST_TOKEN").out
    turn = {"session": "acme:42", "prompt": "Refund order 7"}
    url = f"http://127.0.0.1:{bash.port}/v1/turns"
    assert httpx2.post(url, json=turn, headers=bearer(token), timeout=60).status_code == 202
    [request] = until(lambda: parsed("requests", "list"))
    assert (request["tool"], request["arguments"]) == ("refund", {"order": 7})


@pytest.mark.slow
@runs(
    serve=Example("sh", "serve --http", but=[WITH_TOOLS]),
    lines=Example("sh", "api() {"),
)
def test_the_curl_lines_run_a_turn_and_resume_its_stream(serve, lines, bash, model):
    model.script(say("Hello to you."))
    bash.start(serve)
    printed = bash.run(lines).out
    assert [printed.count(f'"type":"turn_{each}"') for each in ("started", "ended")] == [1, 2]
    assert json.loads(printed.splitlines()[-1])["result"]["text"] == "Hello to you."


@pytest.mark.slow
@runs(stream=Example("text", ": keep-alive"), error=Example("json", '{"error":'))
def test_a_stream_and_an_error_look_as_shown(stream, error, model):
    seen = ""
    model.script(partial("Done."), wait(Gate()), say(""))
    with server("--keep-alive", "0.1") as running:
        with running.api.stream("GET", running.events_url(running.submit())) as response:
            for text in response.iter_text():
                if re.search(r"(?s)text_delta.*keep-alive\n", seen := seen + text):
                    break
        refused = running.api.post("/v1/turns", json={"session": "s", "prompt": "hi", "agnt": "a"})
    assert set(records(stream)) <= set(records(seen))
    assert refused.json() == json.loads(error)


@pytest.mark.natives
@runs(app=MOUNTED, code=Example("js", "new EventSource("))
def test_a_browser_follows_a_turn_and_stops_at_its_end(app, code, model, home, workspace):
    # An `EventSource` cannot send a token, so here the tenant is whoever sends none.
    (workspace / "shop.py").write_text(f'{app}TENANTS[""] = "acme"\n')
    with service("shop:app", workspace, workspace) as running, chromium(home / "web") as page:
        turn = running.http.post("/agent/v1/turns", json={"session": "acme:1", "prompt": "Hi"})
        page.open(str(running.http.base_url))
        page.run(
            f"const id = {turn.json()['id']!r}, seen = [], show = (e) => seen.push(e);\n{code}"
        )
        page.wait_until("source.readyState === source.CLOSED")
        seen = page.run("seen")
    assert (seen[0]["type"], seen[-1]["result"]["text"]) == ("turn_started", "ok")


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@runs(app=MOUNTED)
async def test_the_mounted_app_refunds_once_its_own_tenant_approves(app, model, workspace):
    (workspace / "shop.py").write_text(app)
    with service("shop:app", workspace, workspace) as running:
        async with Client(running.http.base_url.join("/agent"), "acme-key") as http:
            turn = await http.submit("Refund order 7", "acme:42")
            asked = (await http.read(turn, until="approval_requested"))[-1]
            path, yes = f"/v1/requests/{asked.data['id']}", {"approved": True}
            error_of(await http.post(path, json=yes, headers=bearer("zeta-key")), 404)
            error_of(await http.post(path, json=yes, headers=bearer("no-key")), 401, "auth")
            assert (await http.post(path, json=yes)).json() == {"accepted": True}
            rest = await http.read(turn, params={"after": asked.id})
    assert rest[-1].data["result"]["text"] == "Done."
    assert model.requests[-1].tool_results == ["Order 7 is refunded."]


@pytest.mark.slow
@runs(
    app=SERVICE,
    serve=Example("sh", "uvicorn support_service:app"),
    post=Example("sh", "/customers/acme/messages"),
    approve=Example("sh", "/approvals"),
)
def test_the_web_service_refunds_once_approved(app, serve, post, approve, bash):
    assert (EXAMPLES / "support_service.py").read_text().endswith(app)
    Path("support_service.py").write_text(app)
    bash.start(serve)
    bash.run(post)
    until(lambda: parsed("requests", "list"))
    printed = bash.run(approve).out
    assert '{"accepted":true}' in printed
    assert json.loads(printed.splitlines()[-1])["result"]["text"] == "Done."
    assert Path("refunds.txt").read_text() == "7\n"
