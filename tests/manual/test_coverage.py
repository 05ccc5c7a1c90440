"""No example goes unrun: a new block fails here until a test takes it with `runs`."""

import importlib
from functools import cache

from manual import unrun
from manual.pages import BLOCKS
from programs import ROOT

TESTS = ROOT / "tests"


@cache
def examples_of_tests():
    """The examples of every test, whichever tests this run has selected."""
    found = {}
    for path in TESTS.rglob("test_*.py"):
        if "\n@runs(" in path.read_text():
            name = ".".join(path.relative_to(TESTS).with_suffix("").parts)
            for key, test in vars(importlib.import_module(name)).items():
                if key.startswith("test_"):
                    found[f"{name}.{key}"] = getattr(test, "examples", [])
    return found


def test_every_block_is_run_or_has_a_reason_not_to_be():
    examples = [example for each in examples_of_tests().values() for example in each]
    covered = {block for example in (*examples, unrun.DIAGRAMS) for block in example.blocks}
    covered |= {b for b in BLOCKS if b.language == "sh" and not unrun.runnable(b.code).strip()}
    left = [f"{block}: {block.code.splitlines()[0]}" for block in BLOCKS if block not in covered]
    assert not left, "no test runs:\n" + "\n".join(left)


def test_every_test_still_finds_its_example():
    tests = examples_of_tests().items()
    gone = [f"{test}: {each}" for test, examples in tests for each in examples if not each.blocks]
    assert not gone, "the manual no longer has:\n" + "\n".join(gone)


def test_every_file_of_the_examples_folder_is_used_by_a_test():
    tests = "".join(path.read_text() for path in TESTS.rglob("*.py"))
    folder = ROOT / "examples"
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    # uvicorn is given a module, and not a file.
    named = [path for path in files if f'{path.name}"' in tests or f'"{path.stem}:app"' in tests]
    assert named == files
