"""Start the mock's jobs as forks of one process that has imported torch, which takes longer than they do.

That process imports while Prefect starts and the data is prepared. A job that can't use it starts as usual.
"""

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

SOCKET = "PF_MOCK_WARM"
SERVER, CLIENT = (str(Path(__file__).with_name(name)) for name in ("server.py", "client.py"))
TRAINING_IMPORTS = (
    "accelerate",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.run",
    "transformers.modeling_layers",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
)
_MORE_IMPORTS = (
    "torch.utils.tensorboard",
    "onnxscript.function_libs.torch_lib.ops",
    "onnxscript.optimizer",
    "onnxscript.rewriter",
    "networkx",
    "torch._inductor.remote_cache",
    "torch.onnx._internal.exporter._compat",
)
_JOBS = (
    "jobs.train.engines.torch.pretrain",
    "jobs.model.convert",
    "jobs.model.held_out",
    "jobs.model.onnx_graph",
)
_READ_AFTER_IMPORT = ("PF_", "PATH", "PYTHONPATH", "CUDA_VISIBLE_DEVICES")


@contextmanager
def warming() -> Iterator[None]:
    """The mock's jobs that are released meanwhile use it. Those that are running at the end carry on."""
    # As the jobs would set them before their own imports.
    env = {"THP_MEM_ALLOC_ENABLE": "1", "PYDANTIC_DISABLE_PLUGINS": "__all__"} | dict(os.environ)
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        # A socket's path must be short. Without one, the jobs find no server and start cold.
        with suppress(OSError):
            listener.bind(path := f"{folder}/socket")
            listener.listen()
        server = subprocess.Popen(
            [sys.executable, "-P", "-u", SERVER, str(listener.fileno()), *TRAINING_IMPORTS, *_MORE_IMPORTS],
            env=env | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
        listener.close()
        os.environ[SOCKET] = path
        try:
            yield
        finally:
            del os.environ[SOCKET]
            server.kill()
            server.communicate()


def warmed(argv: Sequence[str], variables: Mapping[str, object]) -> list[str]:
    """The command that forks the job, if it has no `variables` of its own that an import might have read."""
    is_ours = len(argv) > 2 and tuple(argv[:2]) == (sys.executable, "-m") and argv[2] in _JOBS
    if is_ours and SOCKET in os.environ and all(name.startswith(_READ_AFTER_IMPORT) for name in variables):
        return [sys.executable, "-I", "-S", CLIENT, os.environ[SOCKET], *argv]
    return list(argv)
