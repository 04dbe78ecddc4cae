"""The virtual environment that the other scripts share. Needs nothing but Python itself."""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / ".venv"
PYTHON = FOLDER / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def install(extra: str) -> None:
    """Install this checkout with an extra into `.venv`, unless that is done and nothing has changed."""
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"dashtrain needs Python 3.11 or later; this is {sys.version.split()[0]}.")
    inputs = (ROOT / "pyproject.toml").read_bytes() + (ROOT / "constraints.txt").read_bytes() + bytes(ROOT)
    stamp, state = FOLDER / f"installed-{extra}", hashlib.sha256(inputs).hexdigest()
    if stamp.exists() and stamp.read_text() == state:
        return
    print(
        f"Installing dashtrain[{extra}] into {FOLDER}. The first time, this takes a few minutes.", flush=True
    )
    if not PYTHON.exists():
        venv.create(FOLDER, with_pip=True, symlinks=os.name != "nt")
    if run("pip", "install", "--quiet", "--constraint", "constraints.txt", "--editable", f".[{extra}]"):
        sys.exit(f"The installation failed; pip says why above. To start afresh, delete {FOLDER}.")
    stamp.write_text(state)


def run(module: str, *arguments: str) -> int:
    """Run a module of the environment from the checkout's root. Returns its exit status."""
    with subprocess.Popen([PYTHON, "-m", module, *arguments], cwd=ROOT) as process:
        while True:
            try:
                return process.wait()
            except KeyboardInterrupt:  # The child has it too, and decides when to end.
                continue


def become(module: str, *arguments: str) -> None:
    """Like `run`, but in place of this process where the system allows, so that signals reach the module."""
    if os.name == "nt":
        sys.exit(run(module, *arguments))
    os.chdir(ROOT)
    os.execv(PYTHON, [str(PYTHON), "-m", module, *arguments])
