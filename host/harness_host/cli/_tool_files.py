"""`--tools FILE.py`: the `@tool` functions of the user's own files."""

import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from harness_host.cli._input_files import read_limited
from harness_protocol import Tool
from harness_protocol.errors import ConfigError

_MAX_BYTES = 16 << 20


def load_tools(paths: Iterable[str]) -> list[Tool]:
    """Run each file once and collect its tools. Raises `ConfigError` if it fails or has none."""
    tools: dict[int, Tool] = {}  # By identity: one tool may have two names in a file.
    for number, path in enumerate(dict.fromkeys(Path(path).resolve() for path in paths)):
        module = _execute(path, f"_harness_host_tools_{number}")
        found = {id(value): value for value in vars(module).values() if isinstance(value, Tool)}
        if not found:
            raise ConfigError(f"{path} has no tools; mark a function with @harness_host.tool")
        tools |= found
    return list(tools.values())


def _execute(path: Path, name: str) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    # The folder goes last on the path, so that the files in it cannot shadow a library.
    sys.path.append(str(path.parent))
    try:
        exec(compile(read_limited(path, _MAX_BYTES), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise ConfigError(
            f"cannot load the tools of {place}: {type(error).__name__}: {error}"
        ) from error
    return module
