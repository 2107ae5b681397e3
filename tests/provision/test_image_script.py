"""The image job's script by itself, with stand-ins for Docker and enroot."""

import os
import subprocess

import pytest

from blocks.provision.local import template
from jobs.contract.events import parse_event


@pytest.mark.parametrize(
    ("files", "transient", "said"),
    [
        ({"build-error": "curl: (56) Connection reset by peer"}, True, "broke off"),
        ({"build-error": "manifest unknown"}, False, "docker build failed"),
        ({"squashfs": ""}, False, "no squashfs file"),
        ({"successor": ""}, True, "newer attempt"),
    ],
)
def test_a_failure_has_a_kind_and_publishes_nothing(lab, files, transient, said):
    for name, text in {"squashfs": "hsqs", **files}.items():
        (lab / name).write_text(text)
    (job := lab / "job").mkdir()
    (job / "Dockerfile").write_text("FROM scratch")
    env = os.environ | {"PF_RECORDS": str(lab / "records"), "PF_SUCCESSOR": str(lab / "successor")}
    command = ["bash", "-c", template("build-image.sh"), "build", lab / "my images/image.sqsh", "tag"]

    done = subprocess.run(command, cwd=job, env=env, capture_output=True, text=True)

    failure = parse_event(done.stdout.splitlines()[-1])
    assert (done.returncode, failure["passing"]) == (1, transient)
    assert said in failure["message"]
    assert not list(lab.folder.glob("my images/*"))
    assert not (lab / "records").exists()
