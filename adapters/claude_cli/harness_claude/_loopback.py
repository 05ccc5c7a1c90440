"""Lets a sandboxed command connect to the servers on the host's loopback.

    python _loopback.py FILE

The CLI's sandbox always has a loopback of its own, and its only way out is the CLI's HTTP proxy.
So the host lists its servers in FILE, and this script runs inside the sandbox before each command.
It listens at the same addresses, and passes each connection on through that proxy, whose rules
still apply. It ends with the sandbox. As a script, it imports nothing of the package.
"""

import binascii
import os
import select
import socket
import struct
import sys
import threading
from collections.abc import Iterator

_LISTENING = "0A"
_ON_LOOPBACK = {"0.0.0.0": ["127.0.0.1"], "::": ["127.0.0.1", "::1"], "::1": ["::1"]}


def list_servers() -> str:
    """The address and the port of each TCP server on our loopback, one to a line. This blocks."""
    return "".join(sorted({*_servers("tcp", socket.AF_INET), *_servers("tcp6", socket.AF_INET6)}))


def _servers(table: str, family: socket.AddressFamily) -> Iterator[str]:
    if not os.path.exists(path := f"/proc/net/{table}"):  # IPv6 can be turned off.
        return
    with open(path) as rows:
        listening = [row[1] for row in map(str.split, rows) if row[3] == _LISTENING]
    for digits, _, port in (local.partition(":") for local in listening):
        words = [int(digits[at : at + 8], 16) for at in range(0, len(digits), 8)]
        bound = socket.inet_ntop(family, struct.pack(f"={len(words)}I", *words))
        bound = bound.removeprefix("::ffff:")
        for address in [bound] if bound.startswith("127.") else _ON_LOOPBACK.get(bound, ()):
            yield f"{address} {int(port, 16)}\n"


def _listen(lines: list[str]) -> Iterator[socket.socket]:
    for address, port in map(str.split, lines):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        try:
            yield socket.create_server((address, int(port)), family=family)
        except OSError:  # The port is the proxy's own, or a privileged one.
            continue


def _relay(client: socket.socket) -> None:
    address, port = client.getsockname()[:2]
    target = f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
    login, _, proxy = os.environ["HTTP_PROXY"].removeprefix("http://").rpartition("@")
    token = binascii.b2a_base64(login.encode(), newline=False).decode()
    head = f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\nProxy-Authorization: Basic {token}"
    proxy_host, _, proxy_port = proxy.partition(":")
    with client, socket.create_connection((proxy_host, int(proxy_port))) as server:
        server.sendall(f"{head}\r\n\r\n".encode())
        reply = b""
        # Byte by byte, since what follows the proxy's reply is the server's.
        while not reply.endswith(b"\r\n\r\n") and (byte := server.recv(1)):
            reply += byte
        if reply.split()[1:2] == [b"200"]:
            upload = threading.Thread(target=_copy, args=(client, server))
            upload.start()
            _copy(server, client)
            upload.join()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    try:
        while data := source.recv(1 << 16):
            sink.sendall(data)
    finally:
        sink.shutdown(socket.SHUT_WR)


def _serve(listeners: list[socket.socket]) -> None:
    waiting, by_number = select.poll(), {each.fileno(): each for each in listeners}
    for listener in listeners:
        waiting.register(listener, select.POLLIN)
    while True:
        for number, _ in waiting.poll():
            threading.Thread(target=_relay, args=by_number[number].accept()[:1]).start()


if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        opened = list(_listen(file.readlines()))
    if not os.fork():  # The command starts when the parent exits, so every port is open by then.
        _serve(opened)
