"""`bapipe` in a fork of the test's process, which spares its imports."""

import multiprocessing
import os
import sys

from bapipe_hls._cli.main import main
from support.runs import PATIENCE


def forked(place, arguments, prepare=lambda: None):
    """It runs in `place`, and prints to the files out and err there."""

    def run():
        os.chdir(place)
        sys.stdout, sys.stderr = ((place / name).open("w", 1) for name in ("out", "err"))
        prepare()
        sys.argv = ["bapipe", *arguments.split()]
        main()

    process = multiprocessing.get_context("fork").Process(target=run, daemon=True)
    process.start()
    return process


def start(folder, place, options, prepare=lambda: None):
    """Trains the folder's plan.json on its data.npz."""
    given = f"train {folder}/plan.json --data {folder}/data.npz --lr 0.01 --json {options}"
    return forked(place, given, prepare)


def finish(process, place, status=0):
    process.join(PATIENCE)
    assert process.exitcode == status, (place / "err").read_text()
    return (place / "err").read_text()
