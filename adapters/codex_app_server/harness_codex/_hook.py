"""The command of our Codex hooks. A script, never imported by the host.

    python -I -S _hook.py SOCKET

It passes the hook's input to the host. Unless that answers `allow`, it prints why and fails.
"""

import socket
import sys

if __name__ == "__main__":
    call = sys.stdin.buffer.read()
    with socket.socket(socket.AF_UNIX) as host:
        host.connect(sys.argv[1])
        host.sendall(call)
        host.shutdown(socket.SHUT_WR)
        verdict = host.makefile("rb").read()
    if verdict != b"allow":
        sys.stderr.buffer.write(verdict.removeprefix(b"deny:"))
        sys.exit(2)
