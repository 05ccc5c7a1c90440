"""Bad requests, the limits on a body, and `/healthz`."""

import base64
import json

import anyio
import pytest

from durable.support import client
from harness_host import errors
from harness_host.http import app
from harness_host.http._routes import ROUTES
from puppet import Hold
from web.support import ON_ASYNCIO, Client, bearer, by_token, error_of, listening, serving, web

pytestmark = ON_ASYNCIO

JSON = {"Content-Type": "application/json"}


def turn_with(members):
    return b'{"session": "s", "prompt": "hi", %b}' % members


BAD_TURNS = [
    (b"", "`session`"),
    (b'{"session": "s"}', "`prompt`"),
    (b'{"session": "s", "prompt": 7}', "prompt"),
    (b'{"session": "s", "prompt": 1e400}', "`prompt`"),
    (b'{"session": "s", "prompt": " "}', "prompt"),
    (b'{"session": "s", "prompt": "caf\xe9"}', "`prompt`"),
    (b'{"session": "s", "prompt": "\\ud83d"}', "`prompt`"),
    (b'{"session": "", "prompt": "hi"}', "session"),
    (b'{"session": "%b", "prompt": "hi"}' % (b"k" * 1025), "session"),
    (b'{"session": "s", "promt": "hi"}', "`promt` (did you mean `prompt`?)"),
    (turn_with(b'"%b": 1' % (b"x" * 100_000)), "xxx"),
    (turn_with(b'"\\udc00": 1'), "not valid Unicode"),
    (turn_with(b'"thinking": "%b"' % (b"x" * 100_000)), "thinking"),
    (turn_with(b'"agent": "nobody"'), "agent"),
    (turn_with(b'"timeout": -1'), "timeout"),
    (turn_with(b'"maxTokens": 9007199254740992'), "maxTokens"),
    (turn_with(b'"idempotencyKey": ""'), "idempotency"),
    (turn_with(b'"images": [{"data": "!", "mimeType": "image/png"}]'), "images[0].data"),
    (turn_with(b'"files": [{"data": "", "mimeType": "a/b", "path": "/x"}]'), "`files[0].path`"),
    (turn_with(b'"outputSchema": {"type": 7}'), "schema"),
    (turn_with(b'"outputSchema": {"maximum": %b}' % (b"9" * 5000)), "`outputSchema.maximum`"),
    (turn_with(b'"outputSchema": {"enum": [NaN]}'), "`outputSchema.enum[0]`"),
    (turn_with(b'"outputSchema": %b{}%b' % (b'{"not":' * 200, b"}" * 200)), "`outputSchema`"),
    (turn_with(b'"outputSchema": %b%b' % (b"[" * 100_000, b"]" * 100_000)), "nested"),
    (turn_with(b'"files": [%b[]]' % (b"[]," * 250_000)), "500,000"),
    (b'{"prompt": "%b"}' % (b'[{,\\"' * 500_000), "`session`"),
    (b'{"prompt": "%b' % (b'\\"' * 500_000), "not JSON"),
    (b"[]", "object"),
    (b"{", "not JSON"),
    (b"\xff\xfe{\x00}\x00", "not JSON"),
    (b"\0", "not JSON"),
]


def cursor_at(time):
    row = {"key": "s", "channel": None, "model": None, "runtime": None, "turns": 1}
    row |= {"createdAt": time, "updatedAt": time}
    return base64.urlsafe_b64encode(json.dumps(row).encode()).decode()


BAD_URLS = [
    ("/v1/sessions?limt=1", "`limt`"),
    ("/v1/sessions?limit=1&limit=2", "`limit`"),
    ("/v1/sessions?limit=0", "limit"),
    ("/v1/sessions?limit=1001", "limit"),
    ("/v1/sessions?limit=", "limit"),
    (f"/v1/sessions?limit={'9' * 5000}", "limit"),
    ("/v1/sessions?prefix=%ff", "`prefix`"),
    ("/v1/sessions?%ff=1", "unknown"),
    ("/v1/sessions?after=%C3%A9", "`after`"),
    ("/v1/sessions?after=e30", "`after`"),
    (f"/v1/sessions?after={cursor_at('2020-01-01T00:00:00')}", "after"),
    ("/v1/sessions/%ff", "`session`"),
    ("/v1/sessions/%20", "session"),
    ("/v1/sessions/s?session=t", "`session`"),
    ("/v1/sessions/s/transcript?archived=maybe", "archived"),
    ("/v1/search", "`words`"),
    (f"/v1/search?words=a&limit={2**63}", "limit"),
    ("/v1/search?words=a&limit=-1", "limit"),
    ("/v1/usage?since=yesterday", "since"),
    ("/v1/usage?since=nan", "since"),
    ("/v1/usage?since=1e400", "since"),
    ("/v1/turns/x/events?after=-1", "after"),
    (f"/v1/turns/x/events?after={2**64}", "after"),
]
ODD_URLS = [
    f"/v1/sessions?after={cursor_at('0001-01-01T00:00:00+23:00')}",
    f"/v1/sessions?after={cursor_at('9999-12-31T23:59:59-23:00')}",
    "/v1/usage?since=0001-01-01T00:00:00%2B23:00",
    "/v1/usage?since=9999-12-31T23:59:59-23:00",
    f"/v1/search?words=%00%22*&session=%00&limit={2**63 - 1}",
    "/v1/sessions?prefix=%00%F4%8F%BF%BF",
    "/v1/requests?session=%00",
    "/v1/turns/%00",
]


async def test_a_bad_body_gets_a_short_error_that_names_the_field():
    async with client() as host, serving(host) as http:
        for body, named in BAD_TURNS:
            response = await http.post("/v1/turns", content=body, headers=JSON)
            assert response.status_code == 400, body[:100]
            message = error_of(response, 400)
            assert named in message, body[:100]
            assert len(message) < 1100
        for field, value in [("access", "full"), ("env", {}), ("model", "puppet/unnamed")]:
            wider = await http.post(
                "/v1/turns", json={"session": "s", "prompt": "hi", field: value}
            )
            assert f"`{field}`" in error_of(wider, 403)
        assert await host.sessions() == []


async def test_a_model_that_no_runtime_can_run_is_unprocessable():
    async with client(runtime="missing") as host, serving(host) as http:
        assert "missing" in error_of(await http.get("/v1/sessions/s"), 422, "selection")


async def test_a_bad_url_or_header_gets_an_error_that_names_its_part(store_url):
    async with web() as http:
        await http.run()
        for url, named in BAD_URLS:
            assert named in error_of(await http.get(url), 400), url
        for url in ODD_URLS:
            assert (await http.get(url)).status_code in (200, 400, 404), url
        for value in (b"x", b"-1", b"1.5", b"9" * 5000, b"\xff"):
            response = await http.get("/v1/turns/x/events", headers={"Last-Event-ID": value})
            assert "`Last-Event-ID`" in error_of(response, 400)


async def test_every_route_needs_credentials_and_refuses_what_it_does_not_know():
    async with client() as host, serving(host) as http:
        for route in ROUTES:
            path = route.path.format(id="x", session="s")
            refused = await http.request(route.verb, path, headers={"Authorization": "Bearer hush"})
            assert "hush" not in error_of(refused, 401, "auth")
            assert refused.headers["www-authenticate"] == "Bearer"
            assert "`typo`" in error_of(await http.request(route.verb, f"{path}?typo=1"), 400)
            if route.body is not None and route.method is not None:
                response = await http.request(route.verb, path, json={"typo": 1})
                assert "`typo`" in error_of(response, 400)


async def test_an_unknown_path_id_or_verb_has_the_same_shape_of_error():
    async with client() as host, serving(host) as http:
        for path in ("/", "/v1/turns/", "/v1/sessions/a/b", "//v1/sessions", "/%ff"):
            assert "/openapi.json" in error_of(await http.get(f"{http.base_url}{path}"), 404)
        error_of(await http.get("/v1/turns/x"), 404)
        error_of(await http.post("/v1/turns/x/interrupt"), 404)
        error_of(await http.post("/v1/requests/x", json={"approved": True}), 404)
        for verb, path, allowed in [
            ("GET", "/v1/turns", "POST"),
            ("PUT", "/v1/sessions/s", "DELETE, GET, HEAD"),
            ("POST", "/healthz", "GET, HEAD"),
        ]:
            error_of(response := await http.request(verb, path), 405)
            assert response.headers["allow"] == allowed
        assert (await http.head("/v1/sessions")).status_code == 200


async def status_line_after(http, head, body=b""):
    """Begin a request that is never finished."""
    async with await anyio.connect_tcp(http.base_url.host, http.base_url.port) as connection:
        start = b"POST /v1/turns HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
        await connection.send(b"%b%b\r\n\r\n%b" % (start, head, body))
        with anyio.fail_after(25):
            return (await connection.receive()).split(b"\r\n")[0].split()[1]


async def test_a_body_past_the_limit_is_refused_before_the_rest_of_it_has_come():
    root = b"Authorization: Bearer root\r\n"
    async with client() as host, serving(host, max_body_bytes=100) as http:
        for head, body, status in [
            (root + b"Content-Length: 101", b"", b"413"),
            (root + b"Content-Length: 101\r\nExpect: 100-continue", b"", b"413"),
            (root + b"Transfer-Encoding: chunked", (b"40\r\n" + b" " * 64 + b"\r\n") * 2, b"413"),
            (b"Content-Length: 50", b"", b"401"),
        ]:
            assert await status_line_after(http, head, body) == status
        fitting = turn_with(b'"agent": null').ljust(100)
        assert (await http.post("/v1/turns", content=fitting, headers=JSON)).status_code == 202
        for size in (101, 5_000_000):
            response = await http.post("/v1/turns", content=fitting.ljust(size), headers=JSON)
            assert "100 bytes" in error_of(response, 413)


async def test_a_body_that_never_comes_is_given_up_on():
    async with client() as host, serving(host, body_seconds=0.05) as http:
        head = b"Authorization: Bearer root\r\nContent-Length: 50"
        assert await status_line_after(http, head, b"{") == b"408"


async def test_a_caller_that_goes_in_mid_body_submits_nothing_and_logs_nothing(caplog):
    asked = anyio.Event()

    def authorize(request):
        asked.set()
        return ""

    async with client() as host:
        async with serving(host, authorize=authorize) as http, anyio.create_task_group() as tasks:
            body = turn_with(b'"agent": null')
            tasks.start_soon(status_line_after, http, b"Content-Length: 500", body)
            await asked.wait()
            tasks.cancel_scope.cancel()
        assert await host.sessions() == []
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


async def test_health_fails_while_the_host_drains_and_so_does_a_submit():
    async with web(hold := Hold()) as http, Client(http.base_url, token=None) as balancer:
        assert (await balancer.get("/healthz")).json() == {"status": "ok"}
        assert (await balancer.head("/healthz")).status_code == 200
        turn = await http.submit("hold")
        await hold.reached.wait()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(http.host.aclose, 60)
            await anyio.lowlevel.checkpoint()
            error_of(await balancer.get("/healthz"), 503, "aborted")
            assert (await http.get(f"/v1/turns/{turn}")).json()["state"] == "running"
            hold.release.set()
        error_of(await balancer.get("/healthz"), 503, "aborted")
        error_of(await http.post("/v1/turns", json={"session": "s", "prompt": "x"}), 503, "aborted")


async def test_health_fails_if_the_store_is_broken_and_names_its_file_to_no_tenant(home):
    (home / "state").mkdir()
    (home / "state" / "sessions.db").write_bytes(b"not a database" * 100)
    async with client() as host, serving(host) as http:
        for path in ("/healthz", "/v1/sessions"):
            response = await http.get(path, headers=bearer("acme"))
            assert "sessions.db" not in error_of(response, 503, "storage")
        assert "sessions.db" in error_of(await http.get("/v1/sessions"), 503, "storage")


async def test_a_host_that_nobody_opened_is_unavailable():
    async with listening(app(client(), authorize=by_token)) as url, Client(url) as http:
        for path in ("/healthz", "/v1/sessions"):
            error_of(await http.get(path), 503, "aborted")


@pytest.mark.parametrize(
    "options",
    [
        {"authorize": None},
        {"max_streams": 0},
        {"max_streams_per_prefix": 1.5},
        {"max_body_bytes": "1MB"},
        {"keep_alive_seconds": 0},
        {"body_seconds": float("nan")},
        {"send_seconds": None},
        {"cors_origins": "https://example.com"},
        {"cors_origins": ["https://example.com/"]},
        {"cors_origins": ["null"]},
    ],
    ids=str,
)
async def test_a_bad_argument_is_refused_by_name(options):
    with pytest.raises(errors.InputError, match=next(iter(options))):
        app(client(), **{"authorize": by_token, **options})
