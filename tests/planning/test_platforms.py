"""What a platform settles: the plan's GPU, and the CPU that environments are built for."""

import pytest

from blocks.gpus import GPUS
from blocks.job import Resources
from blocks.platforms import gpu_of, load_platform, platform_names
from blocks.slurm.settings import SlurmSettings
from flows.pipeline import show_pipeline
from jobs import environment
from jobs.contract.errors import Mistake
from jobs.contract.train_settings import TrainSettings
from tasks.lineage.hardware import for_the_cluster
from tasks.lineage.inheritance import heritable
from tasks.reporting.report import Display, displaying
from tasks.settings import RunSettings
from tests.planning.test_plan import KEYS, planned

SYNTHETIC = {"stages": ["train"], "data": {"source": "synthetic"}}


def slurm(**keys):
    return SlurmSettings(**KEYS | keys)


def test_a_run_is_planned_with_the_platforms_gpu_unless_the_run_file_names_its_own():
    def seconds(platform, **train):
        settings = RunSettings(**SYNTHETIC, train={"recipe": "llama3/8b", "nodes": 4, **train})
        return show_pipeline(settings, slurm(platform=platform))["plan"]["seconds"]

    assert seconds("aws-p5") / seconds("aws-p6-b200") == pytest.approx(2250 / 989, rel=0.01)
    assert seconds("aws-p6-b200", gpu_tflops=989) == pytest.approx(seconds(""), rel=0.01)


def test_a_model_that_is_too_large_for_an_h100_fits_a_b200():
    def dry(platform, **train):
        train |= {"recipe": "llama3/70b", "nodes": 1}
        return show_pipeline(RunSettings(**SYNTHETIC, train=train), slurm(platform=platform))

    assert dry("gcp-a4")["plan"]["parameters"] > 70e9
    for platform, train in (("aws-p5", {}), ("gcp-a4", {"gpu_memory_gb": 80})):
        with pytest.raises(Mistake, match="gpu_memory_gb is 80"):
            dry(platform, **train)


def test_prefects_form_gets_the_platforms_gpu_too_and_a_fork_does_not_inherit_it():
    whole = RunSettings(train=TrainSettings().model_dump())
    completed = for_the_cluster(whole, slurm(platform="gcp-a4"))
    assert (completed.train.gpu_memory_gb, completed.train.gpu_tflops) == (179, 2250)
    assert not {"gpu_tflops", "gpu_memory_gb"} & heritable(completed)["train"].keys()


def test_the_same_days_buy_more_on_blackwell_and_the_run_file_is_tied_to_no_gpu():
    (hopper, _), (blackwell, keys) = (
        planned(cluster=slurm(platform=p), gpus=64, days=5) for p in ("aws-p5", "gcp-a4")
    )
    work = [each["plan"]["parameters"] * each["plan"]["tokens"] for each in (hopper, blackwell)]
    assert work[1] > 2 * work[0]
    assert not {"gpu_tflops", "gpu_memory_gb"} & keys["train"].keys()


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({}, None),
        ({"gpu_type": "gb200"}, "GB200"),
        ({"gpu_type": "a100", "platform": "aws-p4d"}, "A100 40GB"),
        ({"gpu_type": "h200", "platform": "azure-ndv5"}, "H200"),
        ({"node_selector": {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3", "team": "b200"}}, "H100"),
        ({"provision": {"kind": "gcp-toolkit", "name": "a", "project": "p", "zone": "us-east1-b"}}, "A100"),
    ],
)
def test_the_gpu_is_told_from_whatever_names_it(keys, name):
    cluster = slurm(**keys)
    assert gpu_of(cluster, cluster.overridden_by(Resources())) == GPUS.get(name)


def test_a_parallelcluster_of_gb200s_gets_an_arm_head_node():
    aws = {"kind": "parallelcluster", "name": "a", "region": "us-east-1", "zone": "us-east-1a"}
    assert slurm(provision=aws | {"instance_type": "p6e-gb200.36xlarge"}).provision.head_type == "m7g.8xlarge"


def test_every_platform_names_a_known_gpu():
    assert {load_platform(name).gpu for name in platform_names()} <= GPUS.keys()


def test_beside_arm_nodes_each_partition_builds_its_own_environment():
    class Scripts(Display, list):
        def show(self, title, text):
            self.extend([text] * ("jobs.environment" in text))

    def builders(platform):
        settings = RunSettings(stages=["tokenize", "train"], resources={"tokenize": {"partition": "cpu"}})
        with displaying(scripts := Scripts()):
            show_pipeline(settings, slurm(platform=platform, python="", gpus_per_node=4))
        return {("partition=cpu" in text, "PF_ARCHITECTURE=aarch64" in text) for text in scripts}

    assert builders("gb200") == {(True, False), (False, True)}
    assert len(builders("aws-p5")) == 1


def test_an_environment_for_arm_is_built_only_there_and_gets_a_torch_for_gpus(monkeypatch):
    monkeypatch.setenv("PF_ARCHITECTURE", "aarch64")
    monkeypatch.setattr(environment.platform, "machine", lambda: "x86_64")
    with pytest.raises(Mistake, match="which is x86_64"):
        environment.require_architecture()
    monkeypatch.setattr(environment.platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(environment, "driver_version", lambda: "580.95.05")
    assert environment.for_the_driver() == ["torch>=2.11"]
    monkeypatch.setattr(environment, "driver_version", lambda: "570.172.08")
    with pytest.raises(Mistake, match="Use a container"):
        environment.for_the_driver()
