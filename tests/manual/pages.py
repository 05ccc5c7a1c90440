"""The manual's pages and fenced blocks, and `runs`, by which a test takes its blocks from them."""

from dataclasses import dataclass

import pytest
from markdown_it import MarkdownIt

from programs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TOKENS = {page: MarkdownIt().enable("table").parse(page.read_text()) for page in PAGES}


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    code: str

    def __str__(self):
        return f"{self.page}:{self.line}"


BLOCKS = [
    Block(page.name, token.map[0] + 1, token.info, token.content)
    for page, tokens in TOKENS.items()
    for token in tokens
    if token.type in ("fence", "code_block")
]


class Example:
    """The blocks in a language that hold all the phrases, on any page, `but` for other examples."""

    def __init__(self, language, *phrases, but=()):
        self._name = f"{language} block with {list(phrases)}"
        left_out = [block for example in but for block in example.blocks]
        self.blocks = [
            block
            for block in BLOCKS
            if block.language == language and all(phrase in block.code for phrase in phrases)
            if block not in left_out
        ]

    def __repr__(self):
        return self._name


def runs(**examples):
    """Give a test the code of each example, as the argument of that name.

    The test is repeated for each block that fits, and test_coverage.py counts these as run.
    """

    def decorate(test):
        test.examples = list(examples.values())
        for name, example in examples.items():
            cases = [pytest.param(block.code, id=str(block)) for block in example.blocks]
            # With no case at all, pytest would skip the test where it should fail.
            test = pytest.mark.parametrize(name, cases or [pytest.param(None, id="gone")])(test)
        return test

    return decorate
