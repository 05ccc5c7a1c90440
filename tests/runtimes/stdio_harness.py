"""The embedded loop behind the Python kit. With `--plain` it knows nothing of continuations."""

import sys

from msgspec.structs import replace

from harness_embedded._harness import EmbeddedHarness
from harness_embedded._settings import read_settings
from harness_protocol import serve


class Plain(EmbeddedHarness):
    async def run(self, attempt, host):
        return await super().run(replace(attempt, continuation=None), host)


if __name__ == "__main__":
    serve((Plain if "--plain" in sys.argv else EmbeddedHarness)(read_settings({})))
