"""Tools that the model does not see, and the ways to tell it about them."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from functools import cached_property

from harness_protocol import Tool

MAX_DIRECTORY_CHARS = 18_000
_MAX_SUMMARY_CHARS = 160
_K1, _B = 1.2, 0.75  # BM25's usual constants.
# Chinese and Japanese have no spaces, so each character is a word.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+")
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")


class Catalog:
    """A set of tools that can be searched by keyword, or listed in brief for the model."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self.tools = {tool.name: tool for tool in sorted(tools, key=lambda tool: tool.name)}

    def search(self, query: str, limit: int) -> list[Tool]:
        """The best matches by BM25, after an exact name. A query without words lists them all."""
        if not (words := set(_words(query))):
            return list(self.tools.values())[:limit]
        documents = self._documents
        mean_length = sum(d.total() for d in documents.values()) / len(documents) or 1
        scores: dict[str, float] = {query: math.inf} if query in self.tools else {}
        for word in words:
            holders = {name: d for name, d in documents.items() if word in d}
            rarity = math.log(1 + (len(documents) - len(holders) + 0.5) / (len(holders) + 0.5))
            for name, document in holders.items():
                damping = _K1 * (1 - _B + _B * document.total() / mean_length)
                weight = rarity * document[word] / (document[word] + damping)
                scores[name] = scores.get(name, 0) + weight
        best = sorted(scores, key=lambda name: (-scores[name], name))
        return [self.tools[name] for name in best[:limit]]

    def directory(self) -> str:
        """A line for each tool, as far as there is room."""
        lines: list[str] = []
        room = MAX_DIRECTORY_CHARS
        for tool in self.tools.values():
            line = f"- {summary(tool)}"
            if (room := room - len(line) - 1) < 0:
                lines.append(f"({len(self.tools) - len(lines)} more, which a search will find)")
                break
            lines.append(line)
        return "\n".join(lines)

    @cached_property
    def _documents(self) -> dict[str, Counter[str]]:
        # The name is included twice, so that a match in it ranks higher.
        return {
            name: Counter(_words(" ".join((name, name, tool.description, *_parameters(tool)))))
            for name, tool in self.tools.items()
        }


def summary(tool: Tool) -> str:
    """One line, such as `refund(order_id, reason?): Refund an order.`"""
    required = tool.input_schema.get("required") or ()
    parameters = ", ".join(name if name in required else f"{name}?" for name in _parameters(tool))
    purpose = tool.description.strip().partition("\n\n")[0][:_MAX_SUMMARY_CHARS]
    return " ".join(f"{tool.name}({parameters}): {purpose}".split())


def _parameters(tool: Tool) -> list[str]:
    return list(tool.input_schema.get("properties") or ())


def _words(text: str) -> list[str]:
    return [word.removesuffix("s") for word in _WORD.findall(_HUMP.sub(" ", text).lower())]
