"""The script that the CLI runs before each command, inside the sandbox if there is one."""

import os
import shlex
import sys
from collections.abc import Iterator, Mapping

from harness_claude._folder import CACHE_VARIABLE, ThreadFolder
from harness_claude._launch import Launch

_RELAY = (sys.executable, "-IS", os.path.join(os.path.dirname(__file__), "_loopback.py"))
# The sandbox puts devices in the workspace in place of files that it protects, such as .bashrc.
# Unless git ignores them, `git status` lists them and `git add -A` fails.
_IGNORE_DEVICES = """(
  cd {workspace} && list=$(mktemp) || exit
  own=${{XDG_CONFIG_HOME:-$HOME/.config}}/git/ignore
  {{
    cat "$(git config --path --default "$own" core.excludesFile)"
    prefix=$(git rev-parse --show-prefix)
    command find . .claude -maxdepth 1 | while read -r file; do
      [ -c "$file" ] && printf '\\n/%s' "$prefix${{file#./}}"
    done
  }} > "$list"
  mv "$list" "$TMPDIR/git-ignore"
) 2> /dev/null
export "GIT_CONFIG_KEY_${{GIT_CONFIG_COUNT:=0}}=core.excludesFile"
export "GIT_CONFIG_VALUE_$GIT_CONFIG_COUNT=$TMPDIR/git-ignore"
export GIT_CONFIG_COUNT=$((GIT_CONFIG_COUNT + 1))"""
# The CLI's own list also keeps private networks from the proxy, which is the only way to them.
_DIRECT = "localhost,127.0.0.1,::1,169.254.0.0/16"


def carriers(variables: Mapping[str, str]) -> dict[str, str]:
    """A turn's `env` under names that mean nothing to the CLI, nor to the sandbox's programs.

    The script gives the variables their own names back, and so no value is written to disk.
    """
    return {f"HARNESS_HOST_ENV_{n}": value for n, value in enumerate(variables.values())}


def shell_setup(launch: Launch, folder: ThreadFolder) -> str:
    return "".join(f"{line}\n" for line in _lines(launch, folder))


def _lines(launch: Launch, folder: ThreadFolder) -> Iterator[str]:
    cache = launch.env.get(CACHE_VARIABLE)  # The CLI's own is in the thread's folder.
    yield f"export {CACHE_VARIABLE}={shlex.quote(cache)}" if cache else f"unset {CACHE_VARIABLE}"
    yield from (f"unset {name}" for name in sorted(launch.hidden) if name.isidentifier())
    if launch.sandbox is not None:
        # The CLI's choice is /tmp/claude-UID, which all sessions share and no delete erases.
        yield f"export TMPDIR={shlex.quote(os.path.realpath(folder.temp))}"
        yield _IGNORE_DEVICES.format(workspace=shlex.quote(launch.workspace))
        if launch.sandbox.domains:
            yield f"{shlex.join((*_RELAY, str(folder.servers)))} < /dev/null > /dev/null 2>&1"
            yield f"export NO_PROXY={_DIRECT} no_proxy={_DIRECT}"
    if own_setup := launch.env.get("CLAUDE_ENV_FILE"):
        yield f". {shlex.quote(own_setup)}"
    if names := dict(zip(carriers(launch.shell_env), launch.shell_env, strict=True)):
        yield "export " + " ".join(f'{name}="${carrier}"' for carrier, name in names.items())
        yield "unset " + " ".join(names)
