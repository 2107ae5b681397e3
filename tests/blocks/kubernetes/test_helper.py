"""The pod through which files are reached."""

import os
import random
import subprocess
import sys

import pytest

from blocks.cluster import Unreachable
from jobs.contract.errors import Mistake
from tests.clusters.kubernetes.images import BUSYBOX
from tests.clusters.kubernetes.lab import until
from tests.conftest import free_port

pytestmark = [pytest.mark.kubernetes, pytest.mark.slow]


@pytest.mark.parametrize("image", ["", BUSYBOX], ids=["gnu", "busybox"])
def test_any_name_and_any_bytes_make_the_trip(kubernetes, drive, image):
    files, folder = drive(helper_image=image).files, kubernetes.volume / "a b"
    content = random.Random(0).randbytes(3_000_001)
    names = ["-rf", "$(touch x)", "new\nline\n", "back\\n", "é 名", ".hidden", "*", " 'q' "]
    for name in names:
        assert files.read(f"{folder}/{name}") is None
        assert files.create(f"{folder}/{name}", name.encode())
        assert not files.create(f"{folder}/{name}", b"rival")
    files.write(f"{folder}/big", content, private=True)
    (folder / "dangling").symlink_to("nowhere")

    assert {name: (folder / name).read_text() for name in names} == {name: name for name in names}
    assert sorted(os.listdir(folder)) == sorted([*names, "big", "dangling"])
    assert sorted(files.list(str(folder))) == sorted([*names, "big"])
    assert (folder / "big").stat().st_mode & 0o777 == 0o600
    assert files.read(f"{folder}/big") == content
    assert files.read(f"{folder}/big", 70_001, 200_003) == content[70_001:270_004]
    assert files.read(f"{folder}/big", 1 << 30) == b""
    assert files.stat(f"{folder}/big").modified == pytest.approx((folder / "big").stat().st_mtime, abs=1)
    assert files.free_bytes(f"{folder}/not/yet") > 0

    refused = {"/usr/x": "Read-only", "/tmp/x": "none of the cluster's `volumes`", str(folder): "directory"}
    for path, cause in refused.items():
        with pytest.raises(Mistake, match=cause):
            files.write(path, b"0 remove\n" + str(folder).encode() + b"\n" + content)
    assert files.stat(str(folder)).is_folder


def test_flows_dont_disturb_each_other_and_a_dead_flows_pod_expires(kubernetes, drive):
    path = str(kubernetes.volume / "file")
    dying = (
        "import os, sys; from blocks.kubernetes.settings import KubernetesSettings as S; "
        "S.model_validate_json(sys.argv[1]).connect().files.write(sys.argv[2], b'x'); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", dying, kubernetes.settings().model_dump_json(), path], check=True)
    first, second = drive(), drive()
    assert first.files.read(path) == second.files.read(path) == b"x"

    until(lambda: "Succeeded" in kubernetes.kubectl("get", "pods", "-o", "jsonpath={..phase}"))
    first.connection.close()
    (survivor,) = kubernetes.leftovers()
    assert second.files.read(path) == b"x"

    kubernetes.kubectl("delete", survivor)
    assert second.files.create(f"{path}.2", b"")
    second.connection.close()
    assert kubernetes.leftovers() == []


def test_a_broken_connection_is_a_transient_failure_and_mends_itself(kubernetes, drive):
    port, path = free_port(), str(kubernetes.volume / "file")
    kubernetes.write_kubeconfig(kubernetes.kubeconfig, port=port)
    with kubernetes.lab.relay(port):
        driver = drive()
        job = driver.start("true")
    for call in (lambda: driver.files.write(path, b"x"), lambda: driver.poll(job)):
        with pytest.raises(Unreachable):
            call()
    with kubernetes.lab.relay(port):
        assert driver.files.create(path, b"y")
        assert driver.ended(job)[0].exit_code == 0
        driver.connection.close()


def test_a_helper_that_can_never_start_says_why_and_is_removed(kubernetes, drive, impatient):
    causes = {
        "image can't be pulled": {"helper_image": "lab.local/absent:1"},
        'persistentvolumeclaim "nope" not found': {"volumes": [{"claim": "nope", "mount": "/data"}]},
        "without the label pool=none": {"node_selector": {"pool": "none"}},
        'serviceaccount "nobody" not found': {"service_account": "nobody"},
    }
    for cause, keys in causes.items():
        with pytest.raises(Mistake, match=cause):
            drive(**keys).files.stat("/")
    assert kubernetes.leftovers() == []
