import pytest

from embedded.support import configured, only, run_once
from harness_host import events
from harness_host.testing import ScriptedModel, say


@pytest.fixture
def use(workspace):
    """Runs the steps, and gives how each call ended and the model's last request."""

    async def use(*steps, access="workspace-write", rules=(), **options):
        with ScriptedModel(*steps, say("ok")) as model:
            config = configured(model, tools=dict(rules))
            seen, _ = await run_once(config, **{"workspace": workspace, **options}, access=access)
        return only(events.ToolFinished, seen), model.requests[-1]

    return use
