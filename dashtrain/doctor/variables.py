"""Checks the `DASHTRAIN_` variables that a job reads."""

import os

from dashtrain.diagnosis.choices import parse_job_choices
from dashtrain.doctor.results import Result
from dashtrain.errors import ArgumentError, is_disabled
from dashtrain.recording.config import checked_webhook
from dashtrain.startup.omissions import read_omitted_parts


def check_variables() -> Result:
    """Name the variables that are set, but never their values. Nothing is sent to the webhook."""
    read_omitted_parts()
    checked_webhook(os.environ.get("DASHTRAIN_WEBHOOK") or None)
    try:
        parse_job_choices(os.environ.get("DASHTRAIN_RULES"), custom_rules=())
    except ArgumentError as error:
        cure = "Correct it, unless it names a rule of your own, which only your jobs know."
        return Result("warning", f"DASHTRAIN_RULES is not valid: {error}", cure)
    if is_disabled():
        return Result("warning", "DASHTRAIN_DISABLED is on, so jobs record nothing.", "Unset it to record.")
    names = sorted(name for name, value in os.environ.items() if name.startswith("DASHTRAIN_") and value)
    return Result("ok", f"These are set: {', '.join(names)}." if names else "No DASHTRAIN_ variable is set.")
