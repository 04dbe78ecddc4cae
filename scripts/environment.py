"""The virtual environments of the other scripts. Needs nothing but Python itself."""

import hashlib
import os
import subprocess
import sys
import venv
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def _has_pip_for_other_pythons() -> bool:
    """Return whether the running Python has a pip with the option `--python`."""
    try:
        return int(version("pip").split(".")[0]) >= 23
    except PackageNotFoundError:
        return False


class Environment:
    def __init__(self, folder: str = ".venv") -> None:
        self.folder = ROOT / folder
        self.python = self.folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

    def install(self, extra: str, versions: Sequence[str] = ("--constraint", "constraints.txt")) -> None:
        """Install this checkout with an extra, unless that is done and nothing has changed.

        `versions` are further arguments for pip, which say what versions to take.
        """
        self._install(extra, f".[{extra}]", versions, "At first this takes a few minutes.")

    def install_without_extras(self) -> None:
        """Install only what the dashboard needs, as quickly as possible."""
        # Compiling every module would double the time, and the dashboard imports only a few of them.
        self._install("dashboard", ".", ["--no-compile"], "At first this takes about half a minute.")

    def _install(self, name: str, requirement: str, options: Sequence[str], duration: str) -> None:
        if sys.version_info < (3, 11):  # noqa: UP036
            sys.exit(f"dashtrain needs Python 3.11 or later; this is {sys.version.split()[0]}.")
        inputs = (
            (ROOT / "pyproject.toml").read_bytes() + (ROOT / "constraints.txt").read_bytes() + bytes(ROOT)
        )
        stamp, state = self.folder / f"installed-{name}", hashlib.sha256(inputs).hexdigest()
        if stamp.exists() and stamp.read_text() == state:
            return
        print(f"Installing dashtrain{requirement[1:]} into {self.folder}. {duration}", flush=True)
        has_own_pip = self.python.exists() and self.python.with_stem("pip").exists()
        # Putting pip into the environment first would take a sixth of a quick installation's time.
        borrows_pip = "--no-compile" in options and not has_own_pip and _has_pip_for_other_pythons()
        if not has_own_pip:
            venv.create(self.folder, with_pip=not borrows_pip, symlinks=os.name != "nt")
        arguments = ["install", "--quiet", *options, "--editable", requirement]
        if borrows_pip:
            status = self.run("pip", "--python", str(self.python), *arguments, python=sys.executable)
        else:
            status = self.run("pip", *arguments)
        if status:
            sys.exit(f"The installation failed; pip says why above. To start afresh, delete {self.folder}.")
        stamp.write_text(state)

    def run(self, module: str, *arguments: str, python: str = "") -> int:
        """Run a module from the checkout's root, by default in this environment. Returns its exit status."""
        with subprocess.Popen([python or self.python, "-m", module, *arguments], cwd=ROOT) as process:
            while True:
                try:
                    return process.wait()
                except KeyboardInterrupt:  # The child has it too, and decides when to end.
                    continue

    def become(self, module: str, *arguments: str) -> None:
        """Like `run`, but in place of this process where the system allows, so that signals reach it."""
        if os.name == "nt":
            sys.exit(self.run(module, *arguments))
        os.chdir(ROOT)
        os.execv(self.python, [str(self.python), "-m", module, *arguments])
