"""Become the command in the arguments, with the signals at their defaults.

A flow that a script put in the background ignores SIGINT, and so would the tool that SIGINT must stop.
Popen's `preexec_fn` can't undo that, because it may deadlock a process that has threads, as every flow does.
"""

import os
import signal
import sys


def become(command: list[str]) -> None:
    # Python itself ignores the last two.
    for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"Can't run {command[0]}: {error.strerror}.")


if __name__ == "__main__":
    become(sys.argv[1:])
