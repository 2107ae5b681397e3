"""The provisioners as Prefect blocks, and the flows as Prefect's form calls them."""

import pytest

from jobs.contract.errors import Mistake

# It shares that group's Prefect server.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("flows")]


def test_a_saved_provisioner_serves_a_cluster_whose_teardown_must_be_confirmed(lab, prefect_server, no_slurm):
    from blocks.provision.registered import GcpToolkitProvisioner
    from blocks.registered import SlurmCluster
    from flows.provision import teardown
    from tasks.provision.stage import provision

    settings = lab.cluster("gcp-toolkit", timeout="1h")
    GcpToolkitProvisioner(**settings.provision.model_dump()).save("unit", overwrite=True)
    saved = GcpToolkitProvisioner.load("unit")
    SlurmCluster(workdir="/home/runs", ssh=settings.ssh, provision=saved).save("provisioned", overwrite=True)
    cluster = SlurmCluster.load("provisioned")
    assert (cluster.provision.project, cluster.provision.timeout) == ("my-project", 3600)
    provision(cluster, lab.report, dry=False)

    with pytest.raises(Mistake, match='must be the cluster\'s name, "unit"'):
        teardown(cluster, confirm="yes")
    assert not lab.calls("gcluster destroy")
    teardown(cluster, confirm="unit")
    assert lab.calls("gcluster destroy")


def test_a_teardown_that_no_export_leads_to_is_told_at_the_start_and_the_end(lab, monkeypatch, tmp_path):
    from blocks.mock.settings import MockSettings
    from flows.pipeline import run_pipeline
    from tasks.reporting.report import Display, displaying
    from tasks.settings import RunSettings

    class Told(Display, list):
        def note(self, stage, text):
            self.append(text)

    def bring_up(settings, cluster, report):
        told.append("bringing up")
        return MockSettings(workdir=str(tmp_path / "runs"))

    monkeypatch.setattr("flows.cluster_lifecycle.bring_up", bring_up)
    settings = RunSettings(
        cluster="my cluster.yaml", stages="tokenize", data={"source": "synthetic"}, teardown=True
    )
    with displaying(told := Told()):
        run_pipeline(settings, lab.cluster("gcp-toolkit"))
    assert told == [told[0], "bringing up", told[0]]
    assert told[0].endswith("pretrain-flows teardown --cluster 'my cluster.yaml'")
    assert not lab.calls("gcluster destroy")
