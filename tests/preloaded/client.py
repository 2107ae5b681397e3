"""client.py SOCKET -m MODULE ARGUMENT...: has server.py run the module, and ends as that does."""

import json
import os
import signal
import socket
import sys

with socket.socket(socket.AF_UNIX) as connection:
    connection.connect(sys.argv[1])
    socket.send_fds(connection, [b"%10d" % os.getpid()], [0, 1, 2])
    request = {"argv": sys.argv[3:], "env": dict(os.environ), "cwd": os.getcwd()}
    connection.sendall(json.dumps(request).encode() + b"\n")
    answers = connection.makefile()
    job = int(answers.readline())
    signal.signal(signal.SIGTERM, lambda number, _: os.path.exists(f"/proc/{job}") and os.kill(job, number))
    code = int(answers.readline())
if code < 0:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), -code)
sys.exit(code)
