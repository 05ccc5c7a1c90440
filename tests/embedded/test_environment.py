"""Proxies, certificates and the vendors' variables, also when they change under a running host."""

import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from embedded.support import configured, run_once
from harness_host import Host
from harness_host.errors import AuthError, ConfigError, OverloadedError
from harness_host.testing import Gate, ScriptedModel, fail, say, wait
from harness_protocol import run_in_thread
from harness_protocol.http import Network

pytestmark = pytest.mark.anyio
each_sdk = pytest.mark.parametrize("api", ["openai-completions", "anthropic-messages"])

ANSWER = (
    b'data: {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}\n\n'
    b'data: {"type": "content_block_delta", "delta": {"text": "ok"}}\n\n'
)


def accept_socks(read, write):
    """A SOCKS 5 handshake with a login. Returns the user, the password and the IPv4 target."""
    read(read(2)[1])
    write(b"\x05\x02")
    user, password = read(read(2)[1]), read(read(1)[0])
    write(b"\x01\x00")
    target = read(10)
    write(b"\x05\x00\x00\x01" + bytes(6))
    return user, password, f"{socket.inet_ntoa(target[4:8])}:{int.from_bytes(target[8:])}"


@contextmanager
def serving(status=200, certificate=None, socks=False):
    """A model, or a proxy that answers in its place. It notes each request, and each hang-up."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def handle(self):
            if socks:
                server.tunnels.append(accept_socks(self.rfile.read, self.wfile.write))
            super().handle()

        def do_POST(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            server.seen.append((self.path, self.headers))
            self.send_response(status)
            self.send_header("content-type", "text/event-stream")
            self.send_header("content-length", str(len(ANSWER)))
            self.end_headers()
            self.wfile.write(ANSWER)

        do_CONNECT = do_POST

        def finish(self):
            server.hung_up.set()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.tunnels, server.hung_up = [], [], threading.Event()
        server.handle_error = lambda *_: None
        server.url = f"http{'s' * bool(certificate)}://127.0.0.1:{server.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def nobody():
    """The address of a port of ours on which nothing listens."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{closed.getsockname()[1]}"


def at(url, api="anthropic-messages"):
    return {
        "models": {"providers": {"local": {"baseUrl": url, "api": api}}},
        "agents": {"defaults": {"model": "local/m1"}},
        "plugins": {"entries": {"embedded": {"config": {"maxRetries": 0}}}},
    }


def new_certificate(path):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "-"]
    made = subprocess.run([*command.split(), *names], check=True, capture_output=True)
    path.write_bytes(made.stdout)
    return path


@pytest.mark.parametrize(
    ("entries", "url", "is_exempt"),
    [
        ("*", "https://a.test", True),
        ("b.test, *", "https://a.test", True),
        ("b.test a.test", "https://a.test", True),
        ("A.test", "https://api.a.TEST./v1", True),
        ("a.test", "https://nota.test", False),
        (".a.test", "https://api.a.test", True),
        ("*.a.test", "https://api.a.test", True),
        (".a.test", "https://a.test", False),
        ("a.test:443", "https://a.test", True),
        ("a.test:8080", "https://a.test", False),
        ("https://a.test", "https://a.test", True),
        ("http://a.test", "https://a.test", False),
        ("10.0.0.0/8", "http://10.1.2.3:8080", True),
        ("10.0.0.0/8", "http://11.1.2.3", False),
        ("10.1.2.3:8080", "http://10.1.2.3:8080", True),
        ("::1", "http://[::1]:8080", True),
        ("[::1]", "http://[::1]:8080", True),
        ("[::1]:8080", "http://[::1]:8080", True),
        ("[::1]:80", "http://[::1]:8080", False),
        ("fd00::/8", "http://[fd00::5]", True),
        ("::1,[,<local>,a:b,,.,10.0.0.0/99", "https://a.test", False),
    ],
)
def test_each_form_of_no_proxy_is_read(entries, url, is_exempt, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "proxy.test:3128")
    monkeypatch.setenv("no_proxy", entries)
    assert Network.of(url).proxy == ("" if is_exempt else "http://proxy.test:3128")


@each_sdk
async def test_settings_that_the_url_does_not_use_cannot_fail_it(api, nobody, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks://{nobody}")
    monkeypatch.setenv("HTTPS_PROXY", "http://[")
    monkeypatch.setenv("NO_PROXY", "127.0.0.0/8")
    monkeypatch.setenv("SSL_CERT_FILE", "/no/such/file")
    with ScriptedModel(say("ok")) as model:
        assert (await run_once(configured(model, api)))[1].text == "ok"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ALL_PROXY", "socks4://user:hunter2@NOBODY"),
        ("https_proxy", "http://user:hunter2@127.0.0.1:port"),
        ("HTTPS_PROXY", "http://127.0.0.1:99999"),
        ("HTTPS_PROXY", "http://"),
        ("SSL_CERT_FILE", "/no/such/file"),
        ("SSL_CERT_FILE", __file__),
        ("SSL_CERT_DIR", "/no/such/folder"),
    ],
)
async def test_a_setting_that_cannot_work_is_named(name, value, nobody, monkeypatch):
    monkeypatch.setenv(name, value.replace("NOBODY", nobody))
    with pytest.raises(ConfigError, match=name) as caught:
        await run_once(at(f"https://{nobody}"))
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("scheme", ["socks", "socks5", "socks5h"])
async def test_a_socks_proxy_carries_the_request(scheme, nobody, monkeypatch):
    with serving(socks=True) as proxy:
        monkeypatch.setenv("ALL_PROXY", proxy.url.replace("http://", f"{scheme}://me:p%40ss@"))
        assert (await run_once(at(f"http://{nobody}")))[1].text == "ok"
    assert proxy.tunnels == [(b"me", b"p@ss", nobody)]


async def test_a_socks_proxy_that_wants_a_login_is_named(nobody, monkeypatch):
    with serving(socks=True) as proxy:
        monkeypatch.setenv("ALL_PROXY", proxy.url.replace("http", "socks5"))
        with pytest.raises(ConfigError, match=r"ALL_PROXY.*check its login"):
            await run_once(at(f"http://{nobody}"))


async def test_a_proxy_is_used_from_when_it_is_set_until_it_is_unset(monkeypatch):
    with serving() as server, serving() as proxy:
        async with Host(at(server.url)) as host:
            await host.run("Direct")
            monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("//", "//user:hunter2@"))
            await host.run("By proxy")
            assert await run_in_thread(server.hung_up.wait, 30)
            monkeypatch.delenv("HTTP_PROXY")
            await host.run("Direct")
    [(path, headers)] = proxy.seen
    assert (path, "proxy-authorization" in headers) == (f"{server.url}/v1/messages", True)
    assert ["proxy-authorization" in headers for _, headers in server.seen] == [False, False]


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_proxy_that_wants_a_login_is_named(scheme, nobody, monkeypatch):
    with serving(407) as proxy:
        monkeypatch.setenv("ALL_PROXY", proxy.url)
        with pytest.raises(ConfigError, match=r"ALL_PROXY.*407"):
            await run_once(at(f"{scheme}://{nobody}"))


async def test_a_proxy_that_is_down_is_named(nobody, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", nobody)
    with pytest.raises(OverloadedError, match="HTTP_PROXY"):
        await run_once(at(f"http://{nobody}"))


async def test_trust_follows_the_file_of_certificates(tmp_path, monkeypatch):
    own, trusted = new_certificate(tmp_path / "own.pem"), tmp_path / "trusted.pem"
    with serving(certificate=own) as server:
        async with Host(at(server.url)) as host:
            with pytest.raises(OverloadedError, match="name it in SSL_CERT_FILE"):
                await host.run("Hello")
            monkeypatch.setenv("SSL_CERT_FILE", str(trusted))
            trusted.write_bytes(own.read_bytes())
            assert (await host.run("Hello")).text == "ok"
            new_certificate(tmp_path / "other.pem").replace(trusted)
            with pytest.raises(ConfigError, match="certificates in SSL_CERT_FILE"):
                await host.run("Hello")


@pytest.mark.parametrize(
    ("variables", "sent"),
    [
        ({"ANTHROPIC_AUTH_TOKEN": "t"}, {"authorization": "Bearer t", "x-api-key": None}),
        ({"ANTHROPIC_AUTH_TOKEN": "t", "ANTHROPIC_API_KEY": "k"}, {"authorization": "Bearer k"}),
        (
            {"ANTHROPIC_CUSTOM_HEADERS": "x-a: b:c\nauthorization: Basic g"},
            {"x-a": "b:c", "authorization": "Basic g"},
        ),
        ({"OPENAI_ORGANIZATION": "o", "OPENAI_ORG_ID": ""}, {"openai-organization": "o"}),
        ({"OPENAI_ORGANIZATION": "o", "OPENAI_ORG_ID": "p"}, {"openai-organization": "p"}),
        ({"OPENAI_PROJECT_ID": "p"}, {"openai-project": "p", "authorization": None}),
    ],
)
async def test_a_vendors_variables_apply_from_the_next_turn_on(variables, sent, monkeypatch):
    vendor = next(iter(variables)).partition("_")[0]
    with ScriptedModel() as model:
        monkeypatch.setenv(f"{vendor}_BASE_URL", f"{model.url}/v1")
        async with Host({}, model=f"{vendor.lower()}/m1") as host:
            await host.run("Before")
            with monkeypatch.context() as desk:
                for name, value in variables.items():
                    desk.setenv(name, value)
                await host.run("During")
            await host.run("After")
    before, during, after = ({n: r.headers.get(n) for n in sent} for r in model.requests)
    assert (before, during, after) == (dict.fromkeys(sent), sent, dict.fromkeys(sent))


async def test_the_configs_key_wins_over_the_environments_credentials(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "other")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "Authorization: Bearer other")
    with ScriptedModel() as model:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", model.url)
        config = {"models": {"providers": {"anthropic": {"apiKey": "mine"}}}}
        await run_once(config, model="anthropic/m1")
    assert model.requests[0].headers["authorization"] == "Bearer mine"


async def test_a_token_is_masked(monkeypatch):
    with ScriptedModel(fail(401, message="bad made-up-token")) as model:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", model.url)
        monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "made-up-token")
        with pytest.raises(AuthError, match=r"bad \[redacted\]"):
            await run_once({}, model="anthropic/m1")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ANTHROPIC_PROFILE", "work"),
        ("ANTHROPIC_CUSTOM_HEADERS", "x-team: équipe"),
        ("ANTHROPIC_BASE_URL", "http://127.0.0.1:port"),
        ("OPENAI_CUSTOM_HEADERS", "x team: a"),
        ("OPENAI_ORG_ID", "a\nb"),
    ],
)
async def test_a_vendors_variable_that_cannot_work_is_named(name, value, nobody, monkeypatch):
    vendor = name.partition("_")[0]
    monkeypatch.setenv(f"{vendor}_BASE_URL", f"http://{nobody}")
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=name):
        await run_once({}, model=f"{vendor.lower()}/m1")


async def test_a_running_turn_keeps_its_connection_when_the_key_changes(monkeypatch):
    gate = Gate()
    with ScriptedModel(
        default=lambda r: [*[wait(gate)] * (r.prompt == "Slow"), say("ok")]
    ) as model:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{model.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "old")
        async with Host({}, model="openai/m1") as host:
            slow = await host.session("a").start("Slow")
            await gate.reached()
            monkeypatch.setenv("OPENAI_API_KEY", "new")
            await host.run("Quick")
            gate.open()
            assert (await slow.wait()).text == "ok"
    assert [r.headers["authorization"] for r in model.requests] == ["Bearer old", "Bearer new"]
