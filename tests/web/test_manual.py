"""The manual's table of routes."""

import re

import programs
from harness_host.http._routes import ROUTES

PAGE = programs.ROOT / "docs" / "http.md"


def test_the_table_has_each_route_with_each_of_its_fields():
    rows = dict(re.findall(r"(?m)^\| `([A-Z]+ /v1\S*)` \|([^|]*)\|", PAGE.read_text()))
    assert set(rows) == {f"{route.verb} {route.path}" for route in ROUTES}
    for route in ROUTES:
        if route.name not in ("submitTurn", "runAgent"):  # Their rows link to their fields.
            fields = (route.body or route.query).__struct_encode_fields__
            assert set(re.findall(r"`(\w+)`", rows[f"{route.verb} {route.path}"])) == set(fields)
