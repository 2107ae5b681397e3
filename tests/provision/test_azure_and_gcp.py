"""Nephele and the Cluster Toolkit, played by stand-ins that follow their source."""

import json
import re
import shutil
import signal

import pytest
import yaml

from blocks.provision.gcp_blueprint import render, slurm_names, with_own_slurm_name
from jobs.contract.errors import Mistake
from tasks.provision.stage import inventory, locate, provision, teardown
from tests.provision.lab import STAND_INS

pytestmark = pytest.mark.usefixtures("no_slurm")


@pytest.fixture
def checkout(lab, monkeypatch):
    (lab / "nephele/terraform/azure").mkdir(parents=True)
    shutil.copy(STAND_INS / "nephele", lab / "nephele")
    (lab / "nephele/nephele.conf").write_text("# it's mine\nPARALLELISM=36\n")
    for name in ("CLIENT_ID", "CLIENT_SECRET", "TENANT_ID", "SUBSCRIPTION_ID"):
        monkeypatch.setenv(f"ARM_{name}", f"private-{name}")
    return lab / "nephele"


def test_nephele_makes_a_cluster_once_and_removes_it_only_with_its_storage(lab, checkout):
    region = "West 'US' $(touch pwned)"
    cluster = lab.cluster("nephele", region=region)

    reached = provision(cluster, lab.report, dry=False)

    assert (reached.ssh.host, reached.ssh.user, reached.partition) == ("127.0.0.1", "nvidia", "x8a100")
    assert (reached.ssh.key_file, reached.ssh.known_hosts) == (
        f"{checkout}/ssh/id_rsa",
        f"{checkout}/ssh/known_hosts",
    )
    assert provision(cluster, lab.report, dry=False) == reached == locate(cluster)
    assert lab.calls("nephele") == [f"nephele {step} azure|{region}|2" for step in ("init", "create -y")]
    assert "it's mine" in (checkout / "nephele.conf.orig").read_text()
    assert "private" not in (checkout / "nephele.conf").read_text()
    assert len((checkout / ".vault-password").read_text()) > 20
    with pytest.raises(Mistake, match="REPLICAS_x8a100 is 2, and the cluster file asks for 4"):
        provision(lab.cluster("nephele", region=region, nodes=4), lab.report, dry=False)

    other = lab.cluster("nephele", name="other")
    with pytest.raises(Mistake, match="wasn't made from this cluster file"):
        provision(other, lab.report, dry=False)
    teardown(other, lab.report, delete_storage=True)
    with pytest.raises(Mistake, match="/nfs is on the cluster's own machines"):
        teardown(cluster, lab.report, delete_storage=False)
    assert not lab.calls("nephele destroy")
    teardown(cluster, lab.report, delete_storage=True)
    assert inventory(cluster, storage=True) == []
    with pytest.raises(Mistake, match="hasn't been made"):
        locate(cluster)


@pytest.mark.slow
def test_nephele_is_stopped_at_the_deadline_and_carries_on_with_the_same_keys(lab, checkout, request):
    usual = signal.signal(signal.SIGINT, signal.SIG_IGN)  # As in a script's background job.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))
    (lab / "unreachable").touch()
    with pytest.raises(Mistake, match=r"(?s)was stopped after 3.0s.*Retrying in 10s.*paid by the hour"):
        provision(lab.cluster("nephele", timeout=3), lab.report, dry=False)
    assert (lab / "interrupted").exists()
    (lab / "unreachable").unlink()

    provision(lab.cluster("nephele"), lab.report, dry=False)

    assert [call.split()[1] for call in lab.calls("nephele")] == ["init", "create", "create"]


def test_nephele_names_what_is_wrong_and_hides_the_secret(lab, checkout, monkeypatch):
    monkeypatch.delenv("ARM_CLIENT_SECRET")
    (lab / "secret").write_text("hunter2\n")
    (lab / "expired").touch()
    for settings, named in [
        ({"checkout": str(lab / "absent")}, "no checkout of Nephele"),
        ({"cloud": "oci"}, "doesn't support oci"),
        ({}, "Azure needs ARM_CLIENT_SECRET"),
        ({"credentials": {"ARM_CLIENT_SECRET": f"file:{lab / 'secret'}"}}, r"password \*\*\*\n.*are expired"),
    ]:
        with pytest.raises(Mistake, match=named):
            provision(lab.cluster("nephele", **settings), lab.report, dry=False)
    assert not lab.calls("nephele create")


def test_the_toolkit_keeps_its_storage_group_until_told(lab):
    cluster = lab.cluster("gcp-toolkit", nodes=4)

    reached = provision(cluster, lab.report, dry=False)

    assert (reached.ssh.host, reached.ssh.user) == ("unit-login-001", "me_example_com")
    assert (
        "start-iap-tunnel unit-login-001 %p --listen-on-stdin --project=my-project"
        in reached.ssh.proxy_command
    )
    assert "--key=ssh-ed25519 " in lab.calls("gcloud compute os-login ssh-keys add")[0]
    blueprint = yaml.safe_load((lab / "blueprint.yaml").read_text())
    assert blueprint["vars"]["region"] == "us-central1"
    assert provision(cluster, lab.report, dry=False) == reached == locate(cluster)
    with pytest.raises(Mistake, match="node_count_static is 4, and the cluster file asks for 2"):
        provision(lab.cluster("gcp-toolkit"), lab.report, dry=False)
    assert len(lab.calls("gcluster")) == 1

    teardown(cluster, lab.report, delete_storage=False)
    assert lab.calls("gcluster")[-1] == "gcluster destroy unit --only cluster --auto-approve"
    assert "group storage" in lab.report.notes[-1]
    with pytest.raises(Mistake, match=r"(?s)The storage of.*zone is us-central1-a"):
        provision(lab.cluster("gcp-toolkit", zone="us-central1-b"), lab.report, dry=False)

    smaller = provision(lab.cluster("gcp-toolkit"), lab.report, dry=False)
    assert smaller.ssh.known_hosts != reached.ssh.known_hosts
    teardown(cluster, lab.report, delete_storage=True)
    assert "--only storage,cluster" in lab.calls("gcluster")[-1]
    assert inventory(cluster, storage=True) == []


def test_the_toolkits_failures_are_explained(lab):
    cluster = lab.cluster("gcp-toolkit")
    (lab / "expired").touch()
    with pytest.raises(Mistake, match=r"Reauthentication is needed.\n.*application-default login"):
        provision(cluster, lab.report, dry=False)
    (lab / "expired").unlink()
    for labels, named in [
        ({}, "wasn't made from this"),
        ({"pretrain-flows": "unit"}, "Terraform state isn't in"),
    ]:
        (lab / "machines.json").write_text(json.dumps([{"labels": labels}]))
        with pytest.raises(Mistake, match=named):
            provision(cluster, lab.report, dry=False)
    (lab / "machines.json").unlink()
    assert not lab.calls("gcluster")

    (lab / "no-quota").touch()
    with pytest.raises(Mistake, match=r"(?s)  Error: Quota NVIDIA_A100_80GB_GPUS exceeded.*group storage"):
        provision(cluster, lab.report, dry=False)


def test_a_blueprint_whose_storage_cant_be_spared_is_torn_down_only_with_it(lab):
    modules = [{"id": "home", "source": "modules/file-system/filestore"}]
    text = yaml.safe_dump(
        {"vars": {"zone": None}, "deployment_groups": [{"group": "primary", "modules": modules}]}
    )
    (lab / "mine.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    cluster = lab.cluster("gcp-toolkit", blueprint=str(lab / "mine.yaml"))
    provision(cluster, lab.report, dry=False)

    with pytest.raises(Mistake, match="--delete-storage"):
        teardown(cluster, lab.report, delete_storage=False)

    assert not lab.calls("gcluster destroy")


def test_nepheles_driver_is_raised_to_one_that_the_images_run_on(lab, checkout):
    (variables := checkout / "ansible/vars/nvidia.yml").parent.mkdir(parents=True)
    variables.write_text(
        'nvidia_driver_package_version: "470.161.03-1"\nnvidia_driver_branch: "470"\nmore: 1\n'
    )
    provision(lab.cluster("nephele"), lab.report, dry=False)
    assert yaml.safe_load(variables.read_text()) == {
        "nvidia_driver_package_version": "535.129.03-1",
        "nvidia_fabric_manager_package_version": "535.129.03-1",
        "nvidia_driver_branch": "535",
        "more": 1,
    }


def test_deployments_whose_names_begin_alike_are_different_slurm_clusters(lab):
    def names(name):
        return slurm_names(with_own_slurm_name(render(lab.cluster("gcp-toolkit", name=name).provision)))

    [first], [second] = names("pretrain-run1"), names("pretrain-run2")
    assert first != second
    assert re.fullmatch("[a-z][a-z0-9]{0,9}", first)
    assert names("unit") == {"unit"}


def test_the_first_releases_cluster_is_found_and_its_teardown_spares_a_namesake(lab, monkeypatch):
    cluster = lab.cluster("gcp-toolkit", name="pretrain-run2")
    with monkeypatch.context() as patch:
        patch.setattr("blocks.provision.gcp_toolkit.with_own_slurm_name", lambda blueprint: blueprint)
        reached = provision(cluster, lab.report, dry=False)
    assert provision(cluster, lab.report, dry=False) == reached
    assert len(lab.calls("gcluster deploy")) == 1

    labels = {"slurm_cluster_name": "pretrainru", "ghpc_deployment": "pretrain-run1"}
    (lab / "namesakes.json").write_text(json.dumps([{"labels": labels}]))
    with pytest.raises(Mistake, match='"pretrain-run2" and "pretrain-run1" are both the Slurm cluster'):
        teardown(cluster, lab.report, delete_storage=False)
    assert not lab.calls("gcluster destroy")
    (lab / "namesakes.json").unlink()
    teardown(cluster, lab.report, delete_storage=False)
    provision(cluster, lab.report, dry=False)
    assert slurm_names(yaml.safe_load((lab / "blueprint.yaml").read_text())) != {"pretrainru"}
