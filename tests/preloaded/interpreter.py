"""An interpreter for jobs, in which torch is imported already. See blocks/mock/warm."""

import os
import shlex
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from blocks.mock import warm

HERE = Path(__file__).parent
# A job that finds no server fails, and isn't just slow.
# PYTHON_EXEC is the interpreter of torchrun's workers, which get -u.
WRAPPER = """#!/bin/sh
export PYTHON_EXEC="$0"
[ "$1" = -u ] && shift
case "$1 $2" in
  "-m jobs.train."* | "-m jobs.model."* | "-m jobs.validate.probe" | "-m tests."* | "-m planted")
    exec {client} /bin/false "$@" ;;
esac
exec {python} "$@"
"""


@contextmanager
def preloaded(python=sys.executable, more_modules=()):
    """Gives a path for a `python` setting. What a module reads from the environment at import is fixed."""
    # Not pytest's folder: the path of a Unix socket must be short.
    with tempfile.TemporaryDirectory(prefix="preloaded-") as folder:
        path, wrapper = f"{folder}/socket", Path(folder, "python")
        client = shlex.join([sys.executable, "-I", "-S", warm.CLIENT, path])
        wrapper.write_text(WRAPPER.format(client=client, python=shlex.quote(python)))
        wrapper.chmod(0o755)
        listener = socket.create_server(path, family=socket.AF_UNIX)
        argv = [python, "-P", "-u", HERE / "server.py", warm.SERVER, str(listener.fileno())]
        argv += [*warm.TRAINING_IMPORTS, *more_modules]
        env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": "", "THP_MEM_ALLOC_ENABLE": "1"}
        with subprocess.Popen(argv, stdin=subprocess.PIPE, env=env, pass_fds=[listener.fileno()]):
            listener.close()
            # No job's own time may include the imports.
            subprocess.run([*shlex.split(client), "/bin/false", "-m", "string"], check=True)
            yield str(wrapper)
