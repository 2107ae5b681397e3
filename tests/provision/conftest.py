import logging
import os
import sys
from functools import cache
from pathlib import Path
from urllib.request import urlopen

import botocore.session
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from blocks.provision import waiting
from tasks.provision import readiness
from tests.clusters.kubernetes.fixtures import charts, kubernetes_lab  # noqa: F401
from tests.clusters.slurm.fixtures import slurm, slurm_session  # noqa: F401
from tests.provision.lab import STAND_INS, Lab


@pytest.fixture(autouse=True)
def lab(tmp_path, monkeypatch):
    """Hides every real cloud tool behind a stand-in, and points AWS at a closed port unless `aws` is used."""
    tools = tmp_path / "bin"
    tools.mkdir()
    for name in ("session-manager-plugin", "terraform", "ansible", "az", "make"):
        (tools / name).write_text("#!/bin/sh\nexit 2\n")
        (tools / name).chmod(0o755)
    path = [tools, STAND_INS, Path(sys.executable).parent, os.environ["PATH"]]
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, path)))
    monkeypatch.setenv("LAB", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    monkeypatch.setattr(waiting, "PAUSES", (0.01, 0.05))
    key = Ed25519PrivateKey.generate().private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
    (tmp_path / "id").write_bytes(key)
    for folder in ("scripts", "node-home"):
        (tmp_path / folder).mkdir()
    (tmp_path / "scripts/on_create.sh").write_text("#!/bin/bash\ntrue\n")
    return Lab(tmp_path)


@pytest.fixture
def no_slurm(monkeypatch):
    """For tests of a cloud alone, whose cluster has no login node to wait for."""
    monkeypatch.setattr(readiness, "await_slurm", lambda *_: None)
    monkeypatch.setattr(readiness, "unfinished_jobs", lambda *_: [])


@pytest.fixture(scope="session")
def moto():
    from moto.server import ThreadedMotoServer

    from tests.provision.moto_account import MotoAccount, complete_moto

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
        # Each session would read the services' large models from disk again.
        patch.setattr(botocore.session, "create_loader", cache(botocore.session.create_loader))
        complete_moto(patch)
        server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
        server.start()
        yield MotoAccount(f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        server.stop()


@pytest.fixture
def aws(moto, lab, monkeypatch):
    """An empty account."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto.url)
    urlopen(f"{moto.url}/moto-api/reset", data=b"")
    return moto
