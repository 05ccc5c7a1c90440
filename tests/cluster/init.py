"""The first process of a machine. A script, which `machine.py` runs in new namespaces.

    python -I -S init.py HOME PORT...

Its stdin is a Unix socket. It listens on each port of the machine's loopback, and hands those
listeners out through that socket, for a relay to serve. It exits when the other end is closed, and
the kernel then kills every other process of the machine.
"""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path


def hide_other_homes(home):
    os.chdir(home)
    subprocess.run(["mount", "-t", "tmpfs", "homes", home.parent], check=True)
    home.mkdir()
    subprocess.run(["mount", "--no-canonicalize", "--bind", ".", home], check=True)


def main(home, ports):
    socket.sethostname(home.name)
    hide_other_homes(home)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the orphans.
    listeners = [socket.create_server(("127.0.0.1", port), backlog=1024) for port in ports]
    lifeline = socket.socket(fileno=0)
    socket.send_fds(lifeline, [b"up"], [listener.fileno() for listener in listeners])
    lifeline.recv(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), map(int, sys.argv[2:]))
