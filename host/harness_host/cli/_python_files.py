"""`--tools FILE.py` and `--credentials FILE.py`: functions from the user's own files."""

import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from harness_host import Options
from harness_host._handlers import Credentials
from harness_host.cli._input_files import read_limited
from harness_protocol import Tool
from harness_protocol.errors import ConfigError

_MAX_BYTES = 16 << 20


def load_code(tool_files: Iterable[str], credentials_file: str | None) -> Options:
    """The options `tools` and `credentials`. Each file is run once, even if both flags name it.

    Raises `ConfigError` if a file fails, or lacks what its flag asks of it.
    """
    modules: dict[Path, ModuleType] = {}

    def load(given: str, what: str) -> ModuleType:
        if (path := Path(given).resolve()) not in modules:
            modules[path] = _execute(path, f"_harness_host_tools_{len(modules)}", what)
        return modules[path]

    # By identity, since one tool may have two names.
    tools = {id(tool): tool for path in tool_files for tool in _tools_of(load(path, "tools"))}
    options: Options = {"tools": list(tools.values())}
    if credentials_file is not None:
        options["credentials"] = _credentials_of(load(credentials_file, "credentials"))
    return options


def _tools_of(module: ModuleType) -> list[Tool]:
    if found := [value for value in vars(module).values() if isinstance(value, Tool)]:
        return found
    raise ConfigError(f"{module.__file__} has no tools; mark a function with @harness_host.tool")


def _credentials_of(module: ModuleType) -> Credentials:
    found: Credentials | None = vars(module).get("credentials")
    if not callable(found):
        raise ConfigError(
            f"{module.__file__} has no function named credentials; add "
            "`async def credentials(turn)`, which returns that turn's API key"
        )
    return found


def _execute(path: Path, name: str, what: str) -> ModuleType:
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
            f"cannot load the {what} of {place}: {type(error).__name__}: {error}"
        ) from error
    return module
