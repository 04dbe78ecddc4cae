"""`dashtrain doctor` as a user runs it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from dashtrain.doctor.report import format_result
from dashtrain.doctor.results import Result
from tests.helpers import ROOT
from tests.hosted import mock_server

pytestmark = pytest.mark.slow


def doctor(folder, *arguments, start_up="", **variables):
    """Return the exit status, the status of each check, and the report. `start_up` runs in each process."""
    (folder / "site").mkdir()
    (folder / "site" / "sitecustomize.py").write_text(start_up)
    variables |= {"PYTHONPATH": f"{folder / 'site'}{os.pathsep}{ROOT}", "NO_PROXY": "127.0.0.1"}
    command = [sys.executable, "-m", "dashtrain", "doctor", "--port", "0", "--timeout", "600", *arguments]
    process = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    assert process.stderr == ""
    checks = re.findall(r"^(ok|warning|skipped|FAILED) +(\S.{16})", process.stdout, re.MULTILINE)
    return process.returncode, {title.strip(): status for status, title in checks}, process.stdout


def test_a_sound_installation_passes_and_reaches_neither_the_store_nor_the_webhook(tmp_path):
    requests = []
    with mock_server(lambda request, _: requests.append(request.path) or 200) as url:
        variables = {"DASHTRAIN_WEBHOOK": url, "DASHTRAIN_DISABLED": "1", "DASHTRAIN_SESSION": "mine"}
        status, checks, report = doctor(tmp_path, "--device", "cpu", **variables)
    assert status == 0, report
    assert checks.pop("Overhead") in ("ok", "skipped")  # This machine may be too busy.
    assert checks.pop("Store") in ("ok", "warning")  # Its disk may be nearly full.
    assert checks == {
        "Variables": "warning",
        "Dashboard": "ok",
        "PyTorch": "ok",
        "Plain CPU kernel": "ok",
        "Fast CPU kernel": "ok",
        "GPU kernels": "skipped",
        "Same training": "ok",
    }
    assert re.search(r"dashtrain \d.*Python 3.*numpy \d.*torch\s2", report, re.DOTALL)
    assert (requests, [path.name for path in tmp_path.iterdir()]) == ([], ["site"])


def test_without_torch_the_rest_runs_and_a_server_that_repeats_secrets_does_not_get_them_printed(tmp_path):
    def repeat_headers(request, _):
        error = f"No: {request.headers['Authorization'].split()[1]} of {request.headers['X-Team']}"
        return 401, {}, json.dumps({"error": error}).encode()

    with mock_server(repeat_headers) as url:
        status, checks, report = doctor(
            tmp_path,
            *("--store", url),
            start_up="import sys; sys.modules['torch'] = None",
            DASHTRAIN_TOKEN="sesame",
            DASHTRAIN_HEADERS="X-Team=swordfish",
        )
    assert (status, checks["Server"], checks["Plain CPU kernel"]) == (1, "FAILED", "ok"), report
    assert [checks[title] for title in ("PyTorch", "Same training", "Overhead")] == ["skipped"] * 3
    assert "No: *** of ***" in " ".join(report.split())
    assert "It is not installed" in report


def test_the_report_goes_on_after_torch_has_crashed(tmp_path):
    start_up = (
        "import os, sys\n"
        "sys.addaudithook(lambda event, about: event == 'import' and about[0] == 'torch' and os._exit(9))"
    )
    status, checks, report = doctor(tmp_path, start_up=start_up)
    assert (status, checks["PyTorch"], checks["Plain CPU kernel"]) == (1, "FAILED", "ok"), report
    assert checks["Overhead"] == "skipped"
    assert re.search(r"1 failed, in \d+ s\.\n$", report)


def test_a_result_shows_no_password_no_home_folder_and_no_control_characters(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: Path("/home/ann"))
    text = "/home/ann/x /home/anna/x http:/ann:sesame@host \x1b[2J"
    lines = format_result("Store", Result("failed", text, text, text)).splitlines()
    assert len(lines) == 3
    for line in lines:
        assert "~/x /home/anna/x http:/ann:***@host" in line
        assert "\x1b" not in line
