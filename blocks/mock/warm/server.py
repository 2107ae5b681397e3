"""server.py DESCRIPTOR MODULE...: imports the modules once, and forks a job for each client.py.

A job takes its client's arguments, environment and files, and stops and dies with it. This file imports
nothing of ours, so that the job finds the code that was sent for it.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil


def main(on_fork: Callable[[int], None] = lambda client: None) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    gc.disable()
    for name in sys.argv[2:]:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    client, streams, request = _serve(socket.socket(fileno=int(sys.argv[1])))
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    on_fork(client)
    _run(request)


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


def _serve(listener: socket.socket) -> tuple[int, list[int], dict[str, Any]]:
    """Returns in each forked job, with its client's process id, standard streams and request."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        connection = listener.accept()[0]
        if not os.fork():
            break
        connection.close()
    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    client, streams, _, _ = socket.recv_fds(connection, 10, 3)
    request = json.loads(connection.makefile().readline())
    if job := os.fork():
        try:
            connection.sendall(b"%d\n" % _shadow(psutil.Process(job), int(client), connection))
        finally:
            os._exit(0)
    connection.close()
    return int(client), streams, request


def _shadow(job: psutil.Process, client: int, connection: socket.socket) -> int:
    """Do to the job what is done to its client, and return the job's exit code."""
    try:
        connection.sendall(b"%d\n" % job.pid)
        while not (ended := os.waitpid(job.pid, os.WNOHANG))[0]:
            status = psutil.Process(client).status()
            if status == psutil.STATUS_ZOMBIE:
                raise psutil.ZombieProcess(client)
            if status == psutil.STATUS_STOPPED:
                for process in [job, *job.children(recursive=True)]:
                    process.suspend()
            time.sleep(0.03)
        return os.waitstatus_to_exitcode(ended[1])
    except (psutil.Error, OSError):
        for process in [job, *job.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()
        raise


def _run(request: dict[str, Any]) -> None:
    """As `python -m`, without the second that it takes to free the imported modules."""
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.path[:0] = [request["cwd"], *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    sys.argv, code = request["argv"], 0
    try:
        # torch read this as it was imported.
        if (threads := int(os.environ.get("OMP_NUM_THREADS") or 1)) > 1:
            sys.modules["torch"].set_num_threads(threads)
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        code = int(ending.code or 0)
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    os._exit(code)


if __name__ == "__main__":
    main()
