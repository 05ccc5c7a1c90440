"""A blocking host on an in-process harness, and threads to use it from."""

import threading
from concurrent.futures import Future

import anyio

from harness_host import blocking
from puppet import Puppet, echo, plugin


def blocking_host(play=echo, **options):
    puppets = plugin(lambda api: api.register_harness(Puppet(play)))
    config = {"agents": {"defaults": {"model": "puppet/m1"}}}
    return blocking.Host(config, plugins=[puppets], **options)


class Held:
    """A play that stays busy on the prompt "hold" until a thread releases it, and else echoes."""

    def __init__(self):
        self.reached, self.release = threading.Event(), threading.Event()

    async def __call__(self, attempt, link):
        if attempt.prompt == "hold":
            self.reached.set()
            while not self.release.is_set():
                await anyio.sleep(0.005)
        await echo(attempt, link)


def in_thread(function, *args, **keywords):
    """A `Future` of the call. Its thread is a daemon, so a test that hangs still ends."""

    def run():
        try:
            outcome.set_result(function(*args, **keywords))
        except BaseException as error:
            outcome.set_exception(error)

    outcome = Future()
    threading.Thread(target=run, daemon=True).start()
    return outcome
