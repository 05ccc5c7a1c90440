"""Whether bubblewrap, on which the OS sandboxes of Linux are built, works on this machine."""

import shutil

import anyio

_PACKAGES = {"bwrap": "bubblewrap"}
_TRIAL = ("--unshare-all", "--die-with-parent", "--ro-bind", "/", "/", "--proc", "/proc")
_TRIAL_SECONDS = 10


async def sandbox_problem(*also_needs: str, path: str | None = None) -> str | None:
    """Why no sandbox can start, and what to do about it. None if one can.

    `also_needs` are further programs that must be on the `path`, which by default is ours. We start
    a sandbox to be sure, since many containers have `bwrap` and forbid its namespaces.
    """
    found = {name: shutil.which(name, path=path) for name in ("bwrap", *also_needs)}
    if missing := [name for name, place in found.items() if place is None]:
        packages = " ".join(_PACKAGES.get(name, name) for name in missing)
        return f"PATH has no {' and no '.join(missing)}; run apt install {packages}, or the like"
    command = (str(found["bwrap"]), *_TRIAL, "/bin/sh", "-c", ":")
    said = f"it did not start within {_TRIAL_SECONDS} s"
    with anyio.move_on_after(_TRIAL_SECONDS):
        try:
            trial = await anyio.run_process(command, check=False, env={})
        except OSError as error:
            return f"{command[0]} cannot be run ({error.strerror}); install bubblewrap again"
        if not trial.returncode:
            return None
        said = trial.stderr.decode(errors="replace").strip() or f"exit code {trial.returncode}"
    return f"bwrap cannot start a sandbox ({said}); allow user namespaces on this machine"
