"""Install what the tests need into `.venv`, and run them. Arguments go to pytest."""

import os
import shutil
import subprocess
import sys

from environment import Environment

BROWSER_HELP = """The browser tests need Chromium (or Chrome) and its driver, with chromedriver on PATH:
  Debian:  sudo apt-get install chromium chromium-driver
  Ubuntu:  sudo snap install chromium && sudo apt-get install chromium-chromedriver
  Fedora:  sudo dnf install chromium chromedriver
  macOS:   brew install --cask google-chrome chromedriver
To run only the other tests:  python scripts/test.py --ignore tests/browser"""


def install_browser() -> None:
    """Only as root, as in a container. Anyone else is told what to install."""
    if not shutil.which("chromedriver") and shutil.which("apt-get") and os.geteuid() == 0:
        print("Installing Chromium and its driver.", flush=True)
        quiet = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        for command in (["update"], ["install", "--yes", "chromium", "chromium-driver"]):
            subprocess.run(["apt-get", "-qq", *command], env=quiet, stdout=subprocess.DEVNULL, check=False)
    if not shutil.which("chromedriver"):
        sys.exit(BROWSER_HELP)


if __name__ == "__main__":
    if "--ignore tests/browser" not in " ".join(sys.argv).replace("=", " "):
        install_browser()
    environment = Environment()
    environment.install("dev")
    environment.become("pytest", *sys.argv[1:])
