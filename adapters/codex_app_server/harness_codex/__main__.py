"""`python -m harness_codex [COMMAND...]` serves this adapter as a stdio harness."""

import sys

from harness_codex import CodexHarness
from harness_protocol import HarnessSettings, __version__, serve


class _Served(CodexHarness):
    version = __version__  # A host asks for it before any Codex has started.


if __name__ == "__main__":
    serve(lambda config: _Served(HarnessSettings(command=tuple(sys.argv[1:]), config=config)))
