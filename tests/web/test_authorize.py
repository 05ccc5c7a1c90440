"""The user's `authorize`, and what other sites' pages can do with a browser's cookies."""

import pytest
from fastapi import FastAPI, HTTPException

from durable.support import client
from harness_host import errors
from harness_host.http import app
from harness_host.http._routes import ROUTES
from web.support import ON_ASYNCIO, Client, bearer, error_of, listening, serving

pytestmark = ON_ASYNCIO

SHOP, OTHER = "https://shop.example", "https://other.example"


def by_cookie(request):
    return request.cookies.get("user")


async def test_an_async_authorize_sees_the_outer_app_and_may_read_a_bounded_body():
    async def authorize(request):
        return request.app.state.prefixes.get((await request.json())["prompt"])

    outer = FastAPI()
    outer.state.prefixes = {"sesame": "a:"}
    async with client() as host:
        outer.mount("/agent", app(host, authorize=authorize, max_body_bytes=100))
        async with listening(outer) as url, Client(f"{url}/agent") as http:
            await http.submit("sesame", "a:1")
            for prompt, status, kind in [
                ("sesame", 403, "input"),
                ("barley", 401, "auth"),
                ("x" * 100, 413, "input"),
            ]:
                response = await http.post("/v1/turns", json={"session": "b:1", "prompt": prompt})
                error_of(response, status, kind)


@pytest.mark.parametrize(
    ("outcome", "status", "kind"),
    [
        (HTTPException(403, "your plan has ended", {"X-Plan": "none"}), 403, "auth"),
        (errors.RateLimitError("slow down", retry_after_seconds=1.5), 429, "rate_limit"),
        (KeyError("hush"), 500, "crashed"),
        (RuntimeError("hush"), 500, "crashed"),
        (True, 500, "crashed"),
        (False, 500, "crashed"),
    ],
    ids=repr,
)
async def test_an_authorize_that_raises_or_returns_no_prefix_lets_nobody_in(
    outcome, status, kind, caplog
):
    def authorize(request):
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async with client() as host, serving(host, authorize=authorize) as http:
        response = await http.post("/v1/turns", json={"session": "s", "prompt": "hi"})
        assert "hush" not in error_of(response, status, kind)
        assert await host.sessions() == []
    assert response.headers.get("x-plan") == ("none" if status == 403 else None)
    assert response.headers.get("retry-after") == ("2" if status == 429 else None)
    assert any(record.exc_info for record in caplog.records) == (status == 500)


async def test_no_post_that_another_site_can_send_unasked_gets_through():
    """These are all that a browser sends across sites without a preflight."""
    body = b'{"session": "u:1", "prompt": "hi", "olderThan": 0}'
    forms = ("text/plain", "text/plain; a=application/json", "application/x-www-form-urlencoded")
    forgeries = [({"Content-Type": kind}, each) for kind in forms for each in (body, b"")]
    forgeries += [({}, body), ({}, b"")]
    sites = [
        {"Origin": OTHER},
        {"Origin": "null"},
        {"Origin": OTHER, "Sec-Fetch-Site": "same-site"},
    ]
    async with client() as host, serving(host, authorize=by_cookie) as http:
        http.headers = {"Cookie": "user=u:", "Authorization": "Basic dTpw"}
        turn = await http.submit(session="u:1")
        for route in (route for route in ROUTES if route.verb == "POST"):
            path = route.path.format(id=turn, session="u:1")
            for n, (headers, content) in enumerate(forgeries):
                for site in sites if not headers else [sites[n % 3]]:
                    response = await http.post(path, content=content, headers=headers | site)
                    error_of(response, 415 if headers else 403)
        assert (await http.get(f"/v1/turns/{turn}")).json()["state"] == "queued"
        own = str(http.base_url).rstrip("/")
        for site in ({}, {"Origin": own}, {"Origin": SHOP, "Sec-Fetch-Site": "same-origin"}):
            assert (await http.post("/v1/sessions/u:2/reset", headers=site)).status_code == 200


async def test_a_token_lets_any_content_type_through_but_no_other_sites_form():
    body = b'{"session": "s", "prompt": "hi"}'
    form = {"Content-Type": "application/x-www-form-urlencoded"}  # What `curl -d` sends.
    async with client() as host, serving(host) as http:
        for headers in (form, {}):
            assert (await http.post("/v1/turns", content=body, headers=headers)).status_code == 202
            # A proxy may have turned the browser's cookie into that token.
            forged = await http.post("/v1/turns", content=body, headers=headers | {"Origin": OTHER})
            error_of(forged, 403)


def preflight(http, origin):
    asked = {"Access-Control-Request-Method": "DELETE", "Origin": origin}
    asked["Access-Control-Request-Headers"] = "authorization,idempotency-key,last-event-id"
    return http.options("/v1/sessions/s", headers=asked)


def cors_of(response):
    names = ("access-control-allow-origin", "access-control-allow-credentials")
    return [response.headers.get(name) for name in names]


async def test_there_is_no_cors_unless_it_is_configured():
    async with client() as host, serving(host) as http:
        assert cors_of(await preflight(http, SHOP)) == [None, None]
        assert cors_of(await http.get("/v1/sessions", headers={"Origin": SHOP})) == [None, None]


async def test_a_configured_origin_may_call_and_read_errors_and_streams():
    async with (
        client() as host,
        serving(host, authorize=by_cookie, cors_origins=[SHOP]) as http,
    ):
        http.headers = {"Origin": SHOP}
        assert (allowed := await preflight(http, SHOP)).status_code == 200
        assert cors_of(allowed) == cors_of(await http.get("/v1/sessions")) == [SHOP, "true"]
        assert cors_of(await preflight(http, OTHER))[0] is None
        http.headers["Cookie"] = "user=u:"
        turn = await http.submit(session="u:1")
        async with http.stream("GET", f"/v1/turns/{turn}/events") as stream:
            assert cors_of(stream) == [SHOP, "true"]
        assert (await http.post(f"/v1/turns/{turn}/interrupt")).json() == {"found": True}


async def test_any_origin_never_comes_with_cookies():
    async with client() as host, serving(host, authorize=by_cookie, cors_origins=["*"]) as http:
        assert cors_of(await preflight(http, OTHER)) == ["*", None]
        http.headers = {"Origin": OTHER, "Cookie": "user=u:"}
        error_of(await http.post("/v1/sessions/u:1/reset"), 403)
        assert (await http.post("/v1/sessions/u:1/reset", headers=bearer("u"))).status_code == 200
