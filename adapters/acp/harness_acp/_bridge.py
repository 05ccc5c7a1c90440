"""Joins its stdio to the host's tool socket. A script that the agent starts as an MCP server.

HARNESS_HOST_TOOLS_TOKEN=... python -I -S _bridge.py SOCKET
"""

import json
import os
import socket
import sys
import threading


def upload(host: socket.socket) -> None:
    while data := os.read(0, 1 << 16):
        host.sendall(data)
    host.shutdown(socket.SHUT_WR)


def main() -> None:
    host = socket.socket(socket.AF_UNIX)
    host.connect(sys.argv[1])
    greeting = {"method": "admit", "params": os.environ["HARNESS_HOST_TOOLS_TOKEN"]}
    host.sendall(json.dumps(greeting).encode() + b"\n")
    threading.Thread(target=upload, args=(host,), daemon=True).start()
    while data := host.recv(1 << 16):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
