"""docs/runtimes.md against the contracts themselves."""

import programs
from harness_protocol import Contract

COLUMNS = ("codex", "claude-cli", "embedded", "opencode")
LISTS = ("reserved_names", "unsupported")
PAGE = programs.ROOT / "docs" / "runtimes.md"


def cell(value):
    if isinstance(value, bool):
        return "yes" if value else "no"
    return ", ".join(value) if isinstance(value, tuple) else str(value)


def test_the_table_states_every_field_of_every_contract(contracts):
    lines = PAGE.read_text().splitlines()
    rows = [[part.strip(" `") for part in line.split("|")[1:-1]] for line in lines]
    stated = {row[0]: row[2:] for row in rows if row and row[0] in Contract.__struct_fields__}
    assert stated == {
        field: [cell(getattr(contracts[runtime], field)) for runtime in COLUMNS]
        for field in Contract.__struct_fields__
        if field not in LISTS
    }


def test_the_page_lists_what_each_runtime_reserves_and_lacks(contracts):
    lines = PAGE.read_text().splitlines()
    for runtime in COLUMNS:
        name = "ACP agent" if runtime == "opencode" else f"`{runtime}`"
        reserved, lacking = contracts[runtime].reserved_names, contracts[runtime].unsupported
        assert f"| {name} | {'; '.join(lacking)} | {cell(reserved) or 'none'} |" in lines
