"""client.py SOCKET PYTHON -m MODULE ARGUMENT...: has server.py run the module, and ends as that does.

It is the process that the mock signals and waits for. It needs the standard library only.
"""

import json
import os
import signal
import socket
import sys
from contextlib import suppress
from typing import TextIO


def _hand_over(connection: socket.socket) -> tuple[int, TextIO]:
    """Return the job's process id, and the stream that will give its exit code."""
    connection.connect(sys.argv[1])
    socket.send_fds(connection, [b"%10d" % os.getpid()], [0, 1, 2])
    request = {"argv": sys.argv[4:], "env": dict(os.environ), "cwd": os.getcwd()}
    connection.sendall(json.dumps(request).encode() + b"\n")
    answers = connection.makefile()
    return int(answers.readline()), answers


def _send(job: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(job, number)


def main() -> None:
    try:
        job, answers = _hand_over(socket.socket(socket.AF_UNIX))
    except (OSError, ValueError):
        # The server has gone with its flow, and has started nothing.
        os.execv(sys.argv[2], sys.argv[2:])
    signal.signal(signal.SIGTERM, lambda number, _: _send(job, number))
    if not (answer := answers.readline()):
        _send(job, signal.SIGKILL)
    if (code := int(answer or -signal.SIGKILL)) < 0:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code)


if __name__ == "__main__":
    main()
