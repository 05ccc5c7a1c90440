"""The manual's curl lines and its mounted app, on real Codex, and its table of routes."""

import json
import re
import subprocess

import pytest

import programs
from harness_host.http._routes import ROUTES
from harness_host.testing import call, say
from test_docs import python_of
from test_examples import service
from web.command import TOKEN, server
from web.support import Client, bearer, error_of

PAGE = programs.ROOT / "docs" / "http.md"


def test_the_table_has_each_route_with_each_of_its_fields():
    rows = dict(re.findall(r"(?m)^\| `([A-Z]+ /v1\S*)` \|([^|]*)\|", PAGE.read_text()))
    assert set(rows) == {f"{route.verb} {route.path}" for route in ROUTES}
    for route in ROUTES:
        if route.name not in ("submitTurn", "runAgent"):  # Their rows link to their fields.
            fields = (route.body or route.query).__struct_encode_fields__
            assert set(re.findall(r"`(\w+)`", rows[f"{route.verb} {route.path}"])) == set(fields)


@pytest.mark.slow
def test_the_curl_lines_run_a_turn_and_resume_its_stream(model):
    model.script(say("Hello to you."))
    (lines,) = re.findall(r"(?ms)^```sh\n(api\(\).*?)^```", PAGE.read_text())
    with server() as running:
        lines = lines.replace("http://127.0.0.1:8000", running.url)
        script = f"HARNESS_HOST_TOKEN={TOKEN}\n{lines}"
        printed = subprocess.check_output(["bash", "-e"], input=script, text=True)
    assert [printed.count(f'"type":"turn_{each}"') for each in ("started", "ended")] == [1, 2]
    assert json.loads(printed.splitlines()[-1])["result"]["text"] == "Hello to you."


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_mounted_app_refunds_once_its_own_tenant_approves(model, workspace):
    model.script(call("refund", order=7), say("Done."))
    (workspace / "shop.py").write_text(*python_of(PAGE))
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
