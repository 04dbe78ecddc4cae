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


def install(program: str, *packages: str) -> bool:
    """Whether the program is there. It is installed only as root, as in a container."""
    if not shutil.which(program) and shutil.which("apt-get") and os.geteuid() == 0:
        print(f"Installing {' and '.join(packages)}.", flush=True)
        quiet = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        for command in (["update"], ["install", "--yes", *packages]):
            subprocess.run(["apt-get", "-qq", *command], env=quiet, stdout=subprocess.DEVNULL, check=False)
    return bool(shutil.which(program))


if __name__ == "__main__":
    wants_browser = "--ignore tests/browser" not in " ".join(sys.argv).replace("=", " ")
    if wants_browser and not install("chromedriver", "chromium", "chromium-driver"):
        sys.exit(BROWSER_HELP)
    if not (os.environ.get("JAVA_HOME") or install("java", "default-jre-headless")):
        print("The Spark tests are skipped: they need Java 17 or later on PATH.", flush=True)
    if not install("nginx", "nginx-light", "openssl"):
        print("The tests behind a proxy are skipped: they need nginx on PATH.", flush=True)
    environment = Environment()
    environment.install("dev")
    if (npm := shutil.which("npm")) and not (environment.folder / "node_modules" / "axe-core").exists():
        quiet = ["--silent", "--no-audit", "--no-fund", "--ignore-scripts"]
        subprocess.run([npm, "install", *quiet, "--prefix", environment.folder, "axe-core@4"], check=False)
    environment.become("pytest", *sys.argv[1:])
