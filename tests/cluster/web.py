"""A web server's part: runs a turn of its own for each line `SESSION PROMPT` on stdin."""

import json
import sys

import anyio

from harness_host import Host, HostError


def tell(kind, **facts):
    print(json.dumps({"type": kind, **facts}), flush=True)


async def serve(host, session, prompt):
    turn = await host.session(session).start(prompt)
    tell("started", prompt=prompt, id=turn.id)
    try:
        result = await turn.wait()
    except HostError as error:
        result = error.result
    tell("ended", prompt=prompt, status=result.status, text=result.text, thread=result.thread)


async def main(workspace):
    async with Host(workspace=workspace) as host, anyio.create_task_group() as requests:
        async for line in anyio.wrap_file(sys.stdin):
            requests.start_soon(serve, host, *line.strip().split(" ", 1))


if __name__ == "__main__":
    anyio.run(main, sys.argv[1])
