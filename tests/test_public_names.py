"""What programs may rely on. A name that leaves `public_names.txt` breaks them."""

import inspect
from importlib import import_module

import programs

MODULES = [
    "harness_host",
    "harness_host.errors",
    "harness_host.events",
    "harness_host.hooks",
    "harness_host.testing",
    "harness_protocol",
    "harness_protocol.conformance",
    "harness_protocol.plan",
    "harness_protocol.transport",
    "harness_codex",
    "harness_codex.testing",
]
PINNED = programs.ROOT / "tests" / "public_names.txt"


def members(cls):
    """The fields and methods that the class itself adds."""
    names = {*vars(cls), *inspect.get_annotations(cls)}
    return sorted(name for name in names if not name.startswith("_"))


def surface():
    for module in map(import_module, MODULES):
        for name in sorted(module.__all__):
            value = getattr(module, name)
            if inspect.isclass(value):
                detail = ": " + " ".join(members(value))
            elif inspect.isfunction(value):
                detail = f"({', '.join(inspect.signature(value).parameters)})"
            else:
                detail = ""
            yield f"{module.__name__}.{name}{detail}".rstrip(": ")


def test_the_public_names_are_the_pinned_ones():
    assert list(surface()) == PINNED.read_text().splitlines()
