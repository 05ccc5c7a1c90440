"""All that the manual shows and no test runs, with the reasons. test_unrun.py checks it instead."""

import re

from manual.pages import Example

# Each is how a line of a shell block starts. The block's other lines are run.
PIP = r"pip install "  # It needs a registry. .ci/check-install installs the project with pip.
NPM = r"npm install "  # It needs a registry. `make natives` installs the same packages.
MAKE = r"make "  # These targets install, or run the tests themselves. CI makes them.
BENCHMARK = r"(unshare .*)?\.venv/bin/python (-m )?benchmarks"  # Each takes minutes.
PYTEST = r"(\w+=\S+ )*\.venv/bin/pytest "  # CI runs those tests, and recording rewrites files.
COMMANDS = [PIP, NPM, MAKE, BENCHMARK, PYTEST]

# Drawings are not programs.
DIAGRAMS = Example("text", "──▶")


def is_unrun(line):
    return any(re.match(command, line) for command in COMMANDS)


def runnable(code):
    """The lines of a shell block that a test can run."""
    return "".join(line for line in code.splitlines(keepends=True) if not is_unrun(line))
