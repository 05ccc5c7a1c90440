"""Commands and host tools that leave a mark, with the time, for as long as they really run."""

import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.real_soak.plan import SIGNALS, STOPS, Act

TICK_SECONDS = 0.2
# Under load, Codex 0.125.0 can lose what a command prints as it starts or just before it exits.
_SCRIPT = f"""\
for tick in $(seq 0 "$2"); do
  [ "$tick" = 0 ] || sleep {TICK_SECONDS}
  echo "$1 $tick $(date +%s.%N)" >> marks
done
sleep {TICK_SECONDS}; echo "$1result"; sleep {TICK_SECONDS}
"""


def workspace(folder: Path, key: str) -> Path:
    return folder / "workspaces" / key


def make_workspace(folder: Path, key: str) -> None:
    (path := workspace(folder, key)).mkdir(parents=True)
    (path / "mark.sh").write_text(_SCRIPT)


def ticks(act: Act) -> int:
    """How many marks follow the first. A tool that is to be disturbed has to last a while."""
    if act.kind in STOPS:
        return 30  # Twice the time that a runtime has to stop, or a failure to stop would not show.
    return 10 if act.kind in SIGNALS else 0


def command(name: str, ticks: int) -> str:
    return f"sh mark.sh {name} {ticks}"


def leave_mark(folder: Path, act_id: str, tick: int) -> None:
    """Do for a host tool what the command does in a shell."""
    with (folder / "workspaces" / "marks").open("a") as file:
        file.write(f"{act_id} {tick} {time.time()}\n")


def read_marks(folder: Path) -> Iterator[tuple[str, int, float]]:
    """Each mark's act, tick and time."""
    for path in folder.glob("workspaces/**/marks"):
        for line in path.read_text().splitlines():
            # If `date` is killed just before its shell, the line has no time.
            if len(parts := line.split()) == 3:
                yield parts[0], int(parts[1]), float(parts[2])
