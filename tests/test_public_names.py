"""What programs may rely on. A name that leaves `public_names.txt` breaks them."""

import ast
import inspect
import pkgutil
from importlib import import_module

import programs

PACKAGES = [
    "harness_host",
    "harness_protocol",
    "harness_acp",
    "harness_claude",
    "harness_codex",
    "harness_embedded",
]
PINNED = programs.ROOT / "tests" / "public_names.txt"


def public_modules(name):
    """The module, and every module inside it that has no underscore in its import path."""
    yield (module := import_module(name))
    for inner in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if not inner.name.startswith("_"):
            yield from public_modules(f"{name}.{inner.name}")


def exported(module):
    """The module's `__all__`, or else the public names that it defines itself."""
    if hasattr(module, "__all__"):
        return module.__all__
    names = []
    for node in ast.parse(inspect.getsource(module)).body:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                names.append(name)
            case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
                names.append(node.name)
    return [name for name in names if not name.startswith("_")]


def members(cls):
    """The fields and methods that the class itself adds."""
    names = {*vars(cls), *inspect.get_annotations(cls)}
    return sorted(name for name in names if not name.startswith("_"))


def surface():
    for module in (module for package in PACKAGES for module in public_modules(package)):
        yield module.__name__
        for name in sorted(exported(module)):
            value = getattr(module, name)
            if inspect.isclass(value):
                detail = ": " + " ".join(members(value))
            elif inspect.isfunction(value):
                detail = f"({', '.join(inspect.signature(value).parameters)})"
            elif inspect.ismodule(value) and value.__name__ == f"{module.__name__}.{name}":
                continue
            else:
                detail = ""
            yield f"{module.__name__}.{name}{detail}".rstrip(": ")


def test_the_public_names_are_the_pinned_ones():
    assert list(surface()) == PINNED.read_text().splitlines()
