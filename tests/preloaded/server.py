"""server.py SOCKET MODULE...: imports the modules once, and forks a process for each client.py.

Importing torch and transformers takes ten times as long as a test's job. A forked job takes its
client's arguments, environment, files and namespaces, and stops and dies with it.
"""

import ctypes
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
from contextlib import suppress

import psutil


def serve(path):
    """Returns in each forked job, with its client's connection, process id and standard streams."""
    listener = socket.create_server(f"{path}.new", family=socket.AF_UNIX)
    os.rename(f"{path}.new", path)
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
            connection.sendall(b"%d\n" % shadow(psutil.Process(job), int(client), connection))
        finally:
            os._exit(0)
    connection.close()
    return int(client), streams, request


def shadow(job, client, connection):
    """Does to the job what is done to its client, and returns the job's exit code."""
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


def take_the_place_of(client, streams, request):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    # The test Slurm has a network and an /etc/hosts of its own.
    for kind in ("net", "mnt"):
        if os.readlink(theirs := f"/proc/{client}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}"):
            with open(theirs) as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.path[:0] = [request["cwd"], *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    sys.argv = request["argv"]


def run(module):
    """As `python -m`, without the second that it takes to free the preloaded modules."""
    code = 0
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        code = ending.code or 0
    sys.stdout.flush()
    os._exit(code)


def exit_with_parent():
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    gc.disable()
    for name in sys.argv[2:]:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    threading.Thread(target=exit_with_parent, daemon=True).start()
    take_the_place_of(*serve(sys.argv[1]))
    run(sys.argv[0])
