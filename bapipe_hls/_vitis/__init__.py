"""`bapipe build`: runs AMD's tools on a project, and sets their reports beside the estimates.

`request.py` checks what was asked, `steps.py` gives the commands, `build.py` runs them in order,
and `reports.py` reads what they leave.
"""
