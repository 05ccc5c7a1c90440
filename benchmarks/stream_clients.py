"""The clients of `streams.py`, in a process of their own: `python stream_clients.py PORT TOKEN`.

Each line of stdin lists turns, and replaces the open streams with one for each. It prints `first`
and `open` once one and all have their responses, and `ended` once all have had `turn_ended`.
"""

import asyncio
import sys
from collections import Counter


class Stream(asyncio.Protocol):
    def __init__(self, request, count):
        self._request, self._count, self._received = request, count, b""

    def connection_made(self, transport):
        transport.write(self._request)

    def data_received(self, data):
        if not self._received:
            if not data.startswith(b"HTTP/1.1 200"):
                sys.exit(f"a stream was refused: {data!r}")
            self._count("open")
        self._received += data
        if self._received.endswith(b"\r\n0\r\n\r\n"):
            if b'"type":"turn_ended"' not in self._received:
                sys.exit(f"a stream ended early: {self._received!r}")
            self._count("ended")


async def connect(port, token, turns):
    def count(word):
        counts[word] += 1
        if counts.total() == 1:
            print("first", flush=True)
        if counts[word] == len(turns):
            print(word, flush=True)

    def open_stream(turn):
        request = f"GET /v1/turns/{turn}/events HTTP/1.1\r\nHost: bench\r\n"
        request += f"Authorization: Bearer {token}\r\n\r\n"
        return loop.create_connection(lambda: Stream(request.encode(), count), "127.0.0.1", port)

    counts, loop = Counter(), asyncio.get_running_loop()
    return [transport for transport, _ in await asyncio.gather(*map(open_stream, turns))]


async def main(port, token):
    transports = []
    while line := await asyncio.to_thread(sys.stdin.readline):
        for transport in transports:
            transport.close()
        transports = await connect(int(port), token, line.split())


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
