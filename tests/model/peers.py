"""Other programs that read our models: transformers 4 and llama.cpp."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.conftest import free_port, unavailable, wait_for

_TOOLS = Path(__file__).parents[2] / ".tools"
SERVER = _TOOLS / "llama-cpp/bin/llama-server"


def in_transformers_4(*folders):
    """Each folder's `read_elsewhere.reading`."""
    if not (_TOOLS / "transformers-4").exists():
        unavailable("Needs transformers 4: run .ci/install-peers.")
    argv = [sys.executable, "-P", Path(__file__).with_name("read_elsewhere.py"), *folders]
    env = os.environ | {"PYTHONPATH": str(_TOOLS / "transformers-4")}
    done = subprocess.run(argv, env=env, capture_output=True, text=True, check=False)
    assert not done.returncode, done.stderr[-3000:]
    version, *readings = json.loads(done.stdout)
    assert version.startswith("4.57")
    return readings


def assert_read_alike(one, other):
    import torch

    torch.testing.assert_close(
        torch.tensor(one["logits"]), torch.tensor(other["logits"]), atol=1e-4, rtol=1e-4
    )
    assert one | {"logits": None} == other | {"logits": None}
    assert not one["unloaded"]


@contextmanager
def llama_cpp(folder):
    if not SERVER.exists():
        unavailable("llama.cpp is missing: run .ci/install-llama-cpp")
    port, log = free_port(), Path(folder).with_name("server.log")
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "--threads", "1", "--parallel", "1", "--no-warmup"]
    argv = [
        SERVER,
        "--model",
        f"{folder}/model.gguf",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        *exact,
    ]
    with log.open("w") as output:
        server = subprocess.Popen(argv, stdout=output, stderr=output)
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)

    def ready():
        assert server.poll() is None, log.read_text(errors="replace")[-3000:]
        try:
            return client.get("/health").is_success
        except httpx.TransportError:
            return False

    try:
        wait_for(ready, what="llama-server")
        yield lambda path, **body: client.post(path, json=body).raise_for_status().json()
    finally:
        server.kill()
        server.wait()
