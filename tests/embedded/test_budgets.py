"""The loop reports enough, and early enough, for the host to hold a turn to its budget."""

import os

import pytest

from embedded.support import ANSWERS, APIS, canned, chunk, configured, double, doubling, run_once
from harness_host.errors import BudgetError
from harness_host.testing import ScriptedModel, call, patch, together, usage

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("api", APIS)
async def test_nothing_follows_the_model_call_that_passes_max_tokens(api, workspace):
    steps = [step for name in "abc" for step in (usage(500, 100), patch(name, "x"))]
    with ScriptedModel(*steps) as model, pytest.raises(BudgetError):
        await run_once(configured(model, api), workspace=workspace, access="full", max_tokens=1000)
    assert (len(model.requests), os.listdir(workspace)) == (2, ["a"])


async def test_max_tokens_holds_on_a_server_that_reports_no_usage():
    again = [chunk("tool_calls", tool_calls=[doubling('{"n": 1}')]), "[DONE]"]
    with canned(*[again] * 20, ANSWERS[APIS[1]]) as (config, bodies), pytest.raises(BudgetError):
        await run_once(config, tools=[double], max_tokens=3000)
    assert 1 < len(bodies) < 10


async def test_max_tool_calls_is_exact_within_one_reply(use, workspace):
    with pytest.raises(BudgetError):
        await use(together(*(patch(name, "x") for name in "abc")), max_tool_calls=2)
    assert sorted(os.listdir(workspace)) == ["a", "b"]


@pytest.mark.parametrize("step", [call("read"), patch("read-only", "x"), call("no_such_tool")])
async def test_calls_that_cannot_run_count_too(step):
    with ScriptedModel(*[step] * 10) as model, pytest.raises(BudgetError):
        await run_once(configured(model), max_tool_calls=2)
    assert len(model.requests) == 3
