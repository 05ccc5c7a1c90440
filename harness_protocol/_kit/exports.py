"""Names of a package that are imported only when they are first used, to keep start-up short."""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module


def lazy_exports(package: str, names: Mapping[str, Sequence[str]]) -> Callable[[str], object]:
    """The `__getattr__` of a package. `names` lists what each of its modules has to offer.

    The package must import the same names under `TYPE_CHECKING`, and hide this function from type
    checkers, which would otherwise accept any name.
    """
    homes = {name: module for module, offered in names.items() for name in offered}

    def get(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(import_module(f"{package}.{homes[name]}"), name)
        setattr(sys.modules[package], name, value)
        return value

    return get
