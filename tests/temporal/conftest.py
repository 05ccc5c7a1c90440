import pytest

from temporal.support import Fleet


@pytest.fixture
def fleet(home, postgres_url, temporal, monkeypatch):
    """With sweeps and retries too rare to come, so that they cannot hide a missing signal."""
    monkeypatch.setattr("harness_host._temporal._client.SWEEP_SECONDS", 365 * 86400)
    monkeypatch.setattr("harness_host._temporal._engine.LEFT_SECONDS", 3600)
    monkeypatch.setattr("harness_host._temporal._engine.IDLE_SECONDS", 3600)
    return Fleet(home, postgres_url, temporal)


@pytest.fixture
def sweeps(fleet, monkeypatch, temporal):
    """A sweep each second."""
    monkeypatch.setattr("harness_host._temporal._client.SWEEP_SECONDS", 1)
    yield
    for line in temporal.cli("schedule", "list").stdout.splitlines():
        if fleet.queue in line:
            temporal.cli("schedule", "delete", "--schedule-id", line.split()[0])
