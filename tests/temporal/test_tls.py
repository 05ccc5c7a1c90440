"""TLS, client certificates and API keys, through a front that ends TLS as Temporal Cloud does."""

import ssl
import subprocess
from contextlib import asynccontextmanager, suppress

import anyio
import pytest
from anyio.streams.tls import TLSStream

import servers
from harness_host import errors
from temporal.support import KEY

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.cluster,
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
]

NAME = "temporal.test"
API_KEY = "ace0is1a2secretcase0"
# The part of HPACK's Huffman code (RFC 7541, appendix B) that the header's value needs.
HUFFMAN = {
    **{char: f"{code:05b}" for code, char in enumerate("012aceiost")},
    "B": "1011101",
    "r": "101100",
    " ": "010100",
}


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    """A folder with an authority, `ca`, and the `server` and `client` that it has signed."""
    folder = tmp_path_factory.mktemp("pems")
    signed = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    names = ["-addext", f"subjectAltName=DNS:{NAME},IP:127.0.0.1"]
    for name, options in {"ca": [], "server": signed + names, "client": signed}.items():
        command = [servers.program("openssl"), "req", "-x509", "-nodes", "-subj", f"/CN={name}"]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", *options]
        command += ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("harness_host._temporal._client.PATIENCE_SECONDS", 2)


class Front:
    """Has what each connection `sent`, and the server `names` that clients asked for."""

    def __init__(self):
        self.sent, self.names = [], set()

    def headers(self):
        """The bits of the first HEADERS frame of each connection."""
        for data in self.sent:
            at = 24  # After HTTP/2's preface, a frame has its length, its type and 5 more bytes.
            while at < len(data) and data[at + 3] != 1:
                at += 9 + int.from_bytes(data[at : at + 3])
            frame = data[at + 9 : at + 9 + int.from_bytes(data[at : at + 3])]
            yield "".join(f"{byte:08b}" for byte in frame)


@asynccontextmanager
async def open_front(fleet, pems, *, mutual=False):
    async def pump(source, sink, seen, scope):
        with suppress(*ended):
            async for data in source:
                seen += data
                await sink.send(data)
        scope.cancel()

    async def serve(plain):
        with suppress(*ended):
            async with plain, await anyio.connect_tcp("127.0.0.1", fleet.server.port) as far:
                near = await TLSStream.wrap(plain, ssl_context=context, standard_compatible=False)
                front.sent.append(sent := bytearray())
                async with anyio.create_task_group() as pumps:
                    pumps.start_soon(pump, near, far, sent, pumps.cancel_scope)
                    pumps.start_soon(pump, far, near, bytearray(), pumps.cancel_scope)

    ended = (OSError, anyio.BrokenResourceError, anyio.EndOfStream, anyio.BusyResourceError)
    front, context = Front(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pems / "server.pem", pems / "server.key")
    context.load_verify_locations(pems / "ca.pem")
    context.set_alpn_protocols(["h2"])
    context.verify_mode = ssl.CERT_REQUIRED if mutual else ssl.CERT_NONE
    context.sni_callback = lambda _, name, __: front.names.add(name)
    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    front.address = f"127.0.0.1:{listener.extra(anyio.abc.SocketAttribute.local_port)}"
    async with listener, anyio.create_task_group() as group:
        group.start_soon(listener.serve, serve)
        yield front
        group.cancel_scope.cancel()


async def run_a_turn(fleet, config):
    async with fleet.host(config=config) as web, fleet.worker(config=config):
        assert (await (await web.session(KEY).submit("hello")).wait()).text == "re: hello"


async def refusal(fleet, config, kind=errors.StorageError):
    async with fleet.host(config=config) as host:
        with pytest.raises(kind) as caught:
            await host.session(KEY).submit("hello")
    return str(caught.value)


async def test_an_api_key_turns_tls_on_and_arrives_as_a_header(fleet, pems, monkeypatch):
    async with open_front(fleet, pems) as front:
        config = fleet.config(address=front.address, apiKey=API_KEY)
        untrusted = await refusal(fleet, config)
        assert "its certificate is refused (UnknownIssuer); check" in untrusted
        assert (front.address in untrusted, API_KEY in untrusted, front.sent) == (True, False, [])
        monkeypatch.setenv("SSL_CERT_FILE", str(pems / "ca.pem"))  # Now the system trusts it.
        await run_a_turn(fleet, config)
    value = "".join(HUFFMAN[char] for char in f"Bearer {API_KEY}")
    assert [value in bits for bits in front.headers()] == [True, True]


async def test_a_client_certificate_is_shown_to_the_named_server(fleet, pems):
    trust = {"caFile": str(pems / "ca.pem"), "serverName": NAME}
    own = {"certFile": str(pems / "client.pem"), "keyFile": str(pems / "client.key")}
    async with open_front(fleet, pems, mutual=True) as front:
        await run_a_turn(fleet, fleet.config(address=front.address, tls=trust | own))
        assert front.names == {NAME}
        assert front.address in await refusal(fleet, fleet.config(address=front.address, tls=trust))
        wrong = fleet.config(address=front.address, tls=trust | own | {"serverName": "other.test"})
        assert "other.test" in await refusal(fleet, wrong)


async def test_a_server_without_tls_and_a_closed_port_are_explained(fleet):
    assert "it does not speak TLS" in await refusal(fleet, fleet.config(apiKey=API_KEY))
    closed = fleet.config(address=f"127.0.0.1:{servers.free_port()}")
    assert "cannot be reached: Connection refused; check" in await refusal(fleet, closed)


async def test_a_file_that_is_missing_or_not_pem_is_named(fleet, home):
    config = fleet.config(tls={"caFile": str(home / "ca.pem")})
    assert f"caFile: {home}/ca.pem: No such" in await refusal(fleet, config, errors.ConfigError)
    (home / "ca.pem").write_text("hello")
    assert "not a PEM file" in await refusal(fleet, config, errors.ConfigError)
