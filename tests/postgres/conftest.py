from contextlib import closing

import pytest

from postgres.support import Relay


@pytest.fixture
def relay(postgres_url):
    with closing(Relay(postgres_url)) as relay:
        yield relay
