"""The strongest checks that there are for what unrun.py lists."""

import re
import shlex
import subprocess
import sys
import tomllib

import pytest

from manual import unrun
from manual.pages import BLOCKS, PAGES, TOKENS
from programs import ROOT

MAKEFILE = (ROOT / "Makefile").read_text()
# It runs a script, or a module after `-m`, as far as the parsing of its arguments.
PARSE_ONLY = """
import argparse, os, runpy, sys
parse = argparse.ArgumentParser.parse_args
argparse.ArgumentParser.parse_args = lambda self: (parse(self), print("parsed"), sys.exit())
is_module = sys.argv[1] == "-m"
del sys.argv[: 1 + is_module]
if is_module:
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    sys.path[0] = os.path.dirname(sys.argv[0])
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def each_line(command):
    """Give a test the words of each such command, from the shell blocks and from the prose."""
    lines = [line for b in BLOCKS if b.language == "sh" for line in b.code.splitlines()]
    for page in PAGES:
        inline = (child for token in TOKENS[page] for child in token.children or ())
        lines += [token.content for token in inline if token.type == "code_inline"]
    found = {tuple(shlex.split(line, comments=True)) for line in lines if re.match(command, line)}
    assert found, f"the manual no longer has {command!r}: take it out of unrun.py"
    return pytest.mark.parametrize("words", sorted(found), ids=" ".join)


@each_line(unrun.PIP)
def test_pip_is_given_this_project_and_extras_that_it_has(words):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    name, extras = re.fullmatch(r"([\w.-]+)(?:\[(.+)\])?", words[-1]).groups("")
    assert name in (".", project["name"])
    assert set(re.findall(r"[\w-]+", extras)) <= set(project["optional-dependencies"])


@each_line(unrun.NPM)
def test_npm_is_given_packages_that_the_tests_install(words):
    packages = [word for word in words[2:] if word != "-g"]
    assert [package for package in packages if f"{package}@" not in MAKEFILE] == []


@each_line(unrun.MAKE)
def test_make_is_given_targets_that_it_has(words):
    assert set(words[1:]) <= set(re.findall(r"(?m)^([\w-]+):", MAKEFILE))


@pytest.mark.slow
@each_line(unrun.BENCHMARK)
def test_a_benchmark_starts_and_takes_its_arguments(words):
    if words[0] == "unshare":
        words = shlex.split(words[-1].rpartition("&&")[2])
    command = [sys.executable, "-c", PARSE_ONLY, *words[1:]]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ran.stdout == "parsed\n", ran.stderr


@pytest.mark.slow
@each_line(unrun.PYTEST)
def test_pytest_finds_tests_that_read_the_variables(words):
    start = words.index(".venv/bin/pytest")
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *words[start + 1 :]]
    listed = subprocess.check_output(command, cwd=ROOT, text=True)
    folders = {(ROOT / file).parent for file in re.findall(r"(?m)^(\S+)::", listed)}
    source = "".join(path.read_text() for folder in folders for path in folder.glob("*.py"))
    assert [word for word in words[:start] if f'"{word.partition("=")[0]}"' not in source] == []


@pytest.mark.parametrize("block", unrun.DIAGRAMS.blocks, ids=str)
def test_a_diagram_names_classes_and_modules_that_exist(block):
    roots = (ROOT / name for name in ("host", "harness_protocol", "adapters"))
    files = [path for root in roots for path in root.rglob("*.py")]
    source = "".join(path.read_text() for path in files)
    classes = set(re.findall(r"\b[A-Z][a-z]\w+", block.code))
    assert classes - set(re.findall(r"(?m)^class (\w+)", source)) == set()
    modules = set(re.findall(r"\w+/_\w+", block.code))
    assert modules - {f"{path.parent.name}/{path.stem}" for path in files} == set()
