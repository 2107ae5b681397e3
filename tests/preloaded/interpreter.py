"""An interpreter for jobs, in which torch is imported already. See server.py."""

import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.conftest import wait_for

HERE = Path(__file__).parent
TORCH = [
    "accelerate",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.run",
    "transformers.modeling_layers",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
]
# PYTHON_EXEC is the interpreter of torchrun's workers, which get -u.
WRAPPER = """#!/bin/sh
export PYTHON_EXEC="$0"
[ "$1" = -u ] && shift
case "$1 $2" in
  "-m jobs.train."* | "-m jobs.model."* | "-m jobs.validate.probe" | "-m tests."* | "-m planted")
    exec {client} "$@" ;;
esac
exec {python} "$@"
"""


@contextmanager
def preloaded(python=sys.executable, more_modules=()):
    """Gives a path for a `python` setting. What a module reads from the environment at import is fixed."""
    # Not pytest's folder: the path of a Unix socket must be short.
    with tempfile.TemporaryDirectory(prefix="preloaded-") as folder:
        socket, wrapper = Path(folder, "socket"), Path(folder, "python")
        client = shlex.join([sys.executable, "-I", "-S", str(HERE / "client.py"), str(socket)])
        wrapper.write_text(WRAPPER.format(client=client, python=shlex.quote(python)))
        wrapper.chmod(0o755)
        argv = [python, "-P", "-u", HERE / "server.py", socket, *TORCH, *more_modules]
        env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": ""}
        with subprocess.Popen(argv, stdin=subprocess.PIPE, env=env) as server:
            wait_for(lambda: socket.exists() or server.poll() is not None, 600, "the imports")
            assert socket.exists()
            yield str(wrapper)
