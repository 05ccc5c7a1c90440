"""Hosts that share a database and a task queue, and what Temporal has recorded of them."""

import asyncio
import base64
import json
import os
import re
import socket
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path
from unittest.mock import patch

import anyio

import programs
from cluster.link import Link
from durable.support import process
from puppet import Puppet, echo, host_of

HISTORIES = Path(__file__).parent / "histories"
KEY = "private-session-key"


class Fleet:
    """Each host is on the `node` that it is given, which is a state directory of its own."""

    def __init__(self, home, postgres_url, server):
        self.home, self.url, self.server = home, postgres_url, server
        self.queue = f"queue-{os.urandom(4).hex()}"
        self.lease_seconds = 10

    def config(self, *, engine=True, url=None, **temporal):
        settings = {"address": self.server.address, "taskQueue": self.queue, **temporal}
        store = {"url": url or self.url, "leaseSeconds": self.lease_seconds}
        return {"store": store, **({"engine": {"temporal": settings}} if engine else {})}

    def host(self, play=echo, *, node="web", config=None, park=60, **options):
        puppet = play if isinstance(play, Puppet) else Puppet(play)
        defaults = {"parkSeconds": park, **options.pop("defaults", {})}
        config = config or self.config()
        return host_of(
            puppet, config=config, defaults=defaults, state_dir=self.home / node, **options
        )

    @asynccontextmanager
    async def worker(self, play=echo, *, node="a", concurrency=16, **options):
        """A host whose worker has begun to poll. Its first sweep is over, and adds no signal."""
        from harness_host._temporal._dispatch import Dispatcher

        async def announce_and_tell(dispatcher):
            await announce(dispatcher)
            has_announced.set()

        announce, has_announced = Dispatcher.announce, anyio.Event()
        async with (
            self.host(play, node=node, **options) as host,
            anyio.create_task_group() as group,
        ):
            with patch.object(Dispatcher, "announce", announce_and_tell):
                group.start_soon(host.work, concurrency)
                if host._engine is not None:
                    await has_announced.wait()
            while host._store.node not in await host._store.hosts.worker_nodes():
                await anyio.sleep(0.02)
            try:
                yield host
            finally:
                await host.aclose()

    def process(self, code, *arguments):
        """Another process, whose `main` can use `host(play)` for a host on a node of its own."""
        head = (
            "def host(play=echo, **options):\n"
            f"    where = dict(config={self.config()!r}, state_dir={str(self.home / 'other')!r})\n"
            "    return host_of(Puppet(play), **where, **options)\n"
        )
        return process(head + code, *arguments)

    @contextmanager
    def link(self, postgres=None):
        """A way to Temporal, or else to `postgres`, that can be cut. Its `config` uses it."""
        listener = socket.create_server(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        with closing(Link(listener, (postgres or self.server).port)) as link:
            link.address, link.config = address, self.config(address=address)
            if postgres:
                link.config = self.config(url=self.url.replace(postgres.address, address))
            yield link

    async def ask(self, question):
        """Await `question(client)` with a client of the test's own, on either event loop."""
        from temporalio.client import Client

        async def ask():
            return await question(await Client.connect(self.server.address, identity="test"))

        return await anyio.to_thread.run_sync(asyncio.run, ask())  # noqa: TID251

    async def histories(self, workflow):
        """The history of each run of a workflow, oldest first, as JSON data."""

        async def fetch(client):
            runs = [await client.get_workflow_handle(workflow).fetch_history()]
            while earlier := started(runs[0]).continued_execution_run_id:
                handle = client.get_workflow_handle(workflow, run_id=earlier)
                runs.insert(0, await handle.fetch_history())
            return [run.to_json_dict() for run in runs]

        def started(history):
            return history.events[0].workflow_execution_started_event_attributes

        return await self.ask(fetch)

    async def history(self, workflow, until=None, count=1):
        """The latest run's history, once it has `count` events of the type `until`."""
        while True:
            history = (await self.histories(workflow))[-1]
            if until is None or len(of_kind(history, until)) >= count:
                return history
            await anyio.sleep(0.1)

    def keep(self, name, history):
        """Check that a history has only ids. With `PYTEST_RECORD` set, save it for replays."""
        text = readable(history)
        for private in ("private", str(self.home), str(programs.ROOT), ".py", "Traceback"):
            assert private not in text
        assert not re.search(rf"\b{re.escape(socket.gethostname())}\b", text)
        if label := os.environ.get("PYTEST_RECORD"):
            events = ",\n".join(json.dumps(event) for event in history["events"])
            (HISTORIES / f"{label}-{name}.json").write_text(f'{{"events": [\n{events}\n]}}\n')


async def workflow_of(host, session=KEY):
    _, connection = await host._engine._connect()
    return connection.names.workflow(session)


def readable(history):
    """A history as text, with its payloads decoded."""

    def decoded(match):
        return base64.b64decode(match[1]).decode(errors="replace")

    return re.sub(r'"data": "([^"]*)"', decoded, json.dumps(history))


def of_kind(history, kind):
    """The attributes of the events of one type, such as `activityTaskScheduled`."""
    name = f"{kind}EventAttributes"
    return [event[name] for event in history["events"] if name in event]


def activities(history):
    """Each activity's name, with the end of its queue's."""
    return [
        (each["activityType"]["name"], each["taskQueue"]["name"].split("/", 2)[2])
        for each in of_kind(history, "activityTaskScheduled")
    ]


def outcomes(history):
    results = (each["result"]["payloads"][0] for each in of_kind(history, "activityTaskCompleted"))
    return [json.loads(base64.b64decode(result["data"]))["state"] for result in results]


def prompts(puppet):
    return [attempt.prompt for attempt in puppet.attempts]
