"""The source of earlier releases, taken from the git history, for tests of compatibility."""

import shutil
import subprocess

import pytest

from tests.helpers import ROOT

# Their servers refuse a batch with a record that they do not know, and their jobs know only 19 rules.
FIRST_RELEASES = ("32b9ac4", "86082e5")
# These know neither media, nor the console, nor a scalar's own axis.
RELEASES_BEFORE_MEDIA = (*FIRST_RELEASES, "fbdebe0")
RELEASES = (*RELEASES_BEFORE_MEDIA, "ff0bfd1")


def unpack_release(commit, folder):
    """Unpack a release into `folder`, and return the options with which a subprocess runs that release."""
    archive = folder / f"{commit}.zip"
    command = ["git", "archive", "--output", archive, commit, "dashtrain", "assets"]
    if not shutil.which("git") or subprocess.run(command, cwd=ROOT, capture_output=True).returncode:
        pytest.skip(f"It needs the git history with the commit {commit}.")
    source = folder / commit
    shutil.unpack_archive(archive, source)
    return {"cwd": source}  # `python -c` and `python -m` import from the working directory first.
