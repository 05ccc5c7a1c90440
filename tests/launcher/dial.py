"""A launcher for `support.Far`: dial.py SOCKET WORD... runs the words at that socket's far end."""

import json
import os
import socket
import sys
import threading

link = socket.socket(socket.AF_UNIX)
link.connect(sys.argv[1])
link.sendall(json.dumps({"words": sys.argv[2:], "env": dict(os.environ)}).encode() + b"\n")


def send():
    while data := os.read(0, 1 << 16):
        link.sendall(data)
    link.shutdown(socket.SHUT_WR)


threading.Thread(target=send, daemon=True).start()
while data := link.recv(1 << 16):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
os._exit(0)
