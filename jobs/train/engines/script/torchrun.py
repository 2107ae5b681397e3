"""torchrun.py PROCESSES ARGUMENT...: starts the node's workers, each of which becomes the user's program."""

import os
import sys

from jobs.contract import program
from jobs.contract.placement import Placement
from jobs.train.launch import report_to_launcher, torchrun
from jobs.train.recovery.forks import die_with_parent

MODULE = "jobs.train.engines.script.torchrun"


def _become(arguments: list[str]) -> None:
    report_to_launcher()
    argv = (
        arguments[1:]
        if arguments[0] in ("--no-python", "--no_python")
        else [sys.executable, "-u", *arguments]
    )
    os.execvp(argv[0], argv)


if __name__ == "__main__":
    if "TORCHELASTIC_RUN_ID" in os.environ:
        _become(sys.argv[2:])
    die_with_parent()
    os.chdir("work")
    program.run(lambda: torchrun(Placement(), int(sys.argv[1]), ["-m", MODULE, *sys.argv[1:]]))
