import os
import stat
import tempfile

import anyio
import pytest
from anyio.abc import UNIXSocketStream

from harness_protocol import open_tasks
from harness_protocol.errors import StorageError
from harness_protocol.transport import PrivateSocket

pytestmark = pytest.mark.anyio


async def shout(connection):
    async with await UNIXSocketStream.from_socket(connection) as stream:
        async for data in stream:
            await stream.send(data.decode("ascii").upper().encode())


async def test_it_is_private_survives_a_bad_client_and_leaves_nothing(caplog):
    async with open_tasks() as tasks:
        private = PrivateSocket(prefix="test-", purpose="shouting")
        private.listen(tasks, shout)
        folder = os.path.dirname(private.path)
        modes = [stat.S_IMODE(os.stat(path).st_mode) for path in (folder, private.path)]
        assert modes == [0o700, 0o600]
        async with (
            await anyio.connect_unix(private.path) as good,
            await anyio.connect_unix(private.path) as bad,
        ):
            await bad.send(b"\xff")
            assert [data async for data in bad] == []
            await good.send(b"hi")
            assert await good.receive() == b"HI"
            private.close()
            assert [data async for data in good] == []
        assert not os.path.exists(folder)
    assert "serving the socket for shouting failed" in caplog.text


async def test_a_path_that_is_too_long_names_the_remedy_and_leaves_nothing(home, monkeypatch):
    (deep := home / ("d" * 120)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    async with open_tasks() as tasks:
        with pytest.raises(StorageError, match=r"for shouting .* set TMPDIR"):
            PrivateSocket(prefix="test-", purpose="shouting").listen(tasks, shout)
    assert list(deep.iterdir()) == []
