"""Adding up usage that is kept by model."""

from collections.abc import Mapping
from functools import reduce

from harness_protocol import TokenUsage


def add_usage(*parts: Mapping[str, TokenUsage]) -> dict[str, TokenUsage]:
    total: dict[str, TokenUsage] = {}
    for model, used in (item for part in parts for item in part.items()):
        total[model] = total.get(model, TokenUsage()).plus(used)
    return total


def total_usage(by_model: Mapping[str, TokenUsage]) -> TokenUsage:
    return reduce(TokenUsage.plus, by_model.values(), TokenUsage())
