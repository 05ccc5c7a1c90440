from contextlib import asynccontextmanager

from embedded.support import configured, only, streamed
from harness_host import Host, events
from harness_host.testing import ScriptedModel, say


class Bench:
    """A host on the embedded runtime, whose model makes the calls that a test names."""

    def __init__(self, host, model):
        self.host, self.model = host, model

    async def calls(self, *steps, **options):
        """Run a turn, and give what the model was told of each call."""
        self.model.script(*steps, say("ok"))
        seen, self.result = await streamed(self.host, **options)
        self.finished = only(events.ToolFinished, seen)
        self.request = self.model.requests[-1]
        return self.request.tool_results


@asynccontextmanager
async def open_bench(*tools, plugins=(), config=(), **settings):
    with ScriptedModel() as model:
        whole = {**configured(model, **settings), **dict(config)}
        async with Host(whole, tools=tools, plugins=plugins) as host:
            yield Bench(host, model)
