"""Checks an installation on the user's own machine, for `dashtrain doctor`.

`examination.py` puts the checks in order, and `report.py` prints their results. Each check is a function that
returns a `Result`. It runs in the child process of a `Worker`, so that its crash or hang ends nothing else.
"""
