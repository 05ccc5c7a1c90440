"""The real servers that the tests use, for the benchmarks."""

import sys

from tests.programs import ROOT

sys.path.append(str(ROOT / "tests"))  # The tests' helpers import each other as top-level modules.

from tests.servers import PASSWORD, Postgres, Server, Temporal

__all__ = ["PASSWORD", "SESSION_WORKFLOW", "Postgres", "Server", "Temporal"]

SESSION_WORKFLOW = "harness-host.session"
