"""Looking through and removing folders in which live programs make and remove files."""

import marshal
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# It runs apart, because closing a database's file in this process would drop the locks of the
# test's own connections. `Path.rglob` will not do: it fails if a folder is removed meanwhile.
_READ = """
import marshal, os, stat, sys
found = {}
for parent, _, names in os.walk(sys.argv[1]):
    for name in names:
        try:
            if stat.S_ISREG(os.lstat(path := os.path.join(parent, name)).st_mode):
                with open(path, "rb") as file:
                    found[path] = file.read()
        except FileNotFoundError:
            pass
marshal.dump(found, sys.stdout.buffer)
"""


def files_in(folder, pattern="*"):
    """The files at any depth whose paths end as the pattern says."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return [path for path in paths if path.match(pattern) and path.is_file()]


def contents(folder):
    """The bytes of each regular file at any depth, by its path. Links are not followed."""
    found = marshal.loads(subprocess.check_output([sys.executable, "-IS", "-c", _READ, folder]))
    return {Path(path): data for path, data in found.items()}


def files_with(text, folder):
    return [path for path, data in contents(folder).items() if text.encode() in data]


def remove(folder):
    """It is moved away first, since `rmtree` fails if a file is added meanwhile."""
    aside = tempfile.mkdtemp(dir=os.path.dirname(folder))
    os.rename(folder, aside)
    shutil.rmtree(aside, ignore_errors=True)
