import anyio
import pytest

from cli.support import cli, parsed
from harness_protocol import events
from puppet import Puppet, echo, host_of


async def spend(attempt, host):
    cost = 0.25 if attempt.prompt == "priced" else None
    host.emit(events.Usage(input_tokens=1000, output_tokens=10, cost_usd=cost))
    await echo(attempt, host)


@pytest.fixture
def spent():
    async def run():
        async with host_of(Puppet(spend)) as host:
            await host.session("acme:1").run("priced", model="puppet/dear")
            await host.session("acme:2").run("priced", model="puppet/dear")
            await host.session("other").run("hi", model="puppet/free")

    anyio.run(run)


def test_it_adds_up_by_model_with_the_cost_that_is_known(spent):
    done = cli("usage")
    assert [line.split() for line in done.stdout.splitlines()[1:]] == [
        ["puppet/dear", "2,000", "-", "20", "-", "-", "$0.5000"],
        ["puppet/free", "1,000", "-", "10", "-", "-", "-"],
        ["all", "3,000", "-", "30", "-", "-", "$0.5000"],
    ]
    assert "leaves out" in done.stderr


@pytest.mark.slow
def test_prefix_and_since_narrow_it(spent):
    [(model, used)] = parsed("usage", "--prefix", "acme:", "--since", "1h").items()
    assert (model, used["inputTokens"], used["costUsd"]) == ("puppet/dear", 2000, 0.5)
    assert len(parsed("usage", "--since", "2001-01-01T12:00Z")) == 2
    assert parsed("usage", "--since", "0s") == parsed("usage", "--since", "2999-01-01") == {}
    assert cli("usage", "--since", "yesterday").returncode == 2
