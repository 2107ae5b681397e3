"""`import-launcher`, as far as the job that the imported files would submit."""

import codecs
import shutil
from pathlib import Path

import pytest
import yaml

from flows.cli.common import named_run
from flows.pipeline import show_pipeline
from jobs.contract.errors import Mistake
from tasks.launcher.conf import read_conf
from tasks.launcher.importing import import_conf
from tasks.reporting.report import Display, displaying
from tasks.train.engines.nemo1_config import RESERVED
from tasks.train.engines.shared import flatten, owner_of
from tests.train.engines.running import NO_DATA, PILE, job_for, launcher_resolved, nemo1_config

CONF = Path(__file__).with_name("conf")
SCRIPTS = "launcher_scripts_path=/fsx/scripts"


class Result:
    def __init__(self, folder, *overrides, conf=CONF):
        imported = import_conf(read_conf(conf, [SCRIPTS, *overrides]))
        for name, text in imported.files.items():
            (folder / name).write_text(text)
        self.files, self.left_out = imported.files, imported.left_out
        self.run, self.cluster = named_run(folder / "run.yaml", "", [])

    def config(self, corpus=PILE):
        return nemo1_config(job_for(corpus, **dict(self.run.train)))

    def dry_run(self):
        """All that a dry run shows of training."""

        class Texts(Display, list):
            def show(self, title, text):
                self.extend([text] * title.startswith("train"))

        with displaying(texts := Texts()):
            show_pipeline(self.run, self.cluster)
        return "\n".join(texts)


def missing(text, *parts):
    return [part for part in parts if part not in text]


def test_the_dgx_cloud_guide(tmp_path):
    result = Result(
        tmp_path,
        "training=gpt3/7b_improved",
        "container_mounts=[/cm/shared]",
        "env_vars.NCCL_TOPO_FILE=/cm/shared/etc/ndv4-topo.xml",
        "+env_vars.NCCL_PROTO='LL,LL128,Simple'",
        "+env_vars.UCX_NET_DEVICES='mlx5_0:1,mlx5_1:1'",
        "training.trainer.num_nodes=4",
        "training.trainer.max_steps=2000",
        "training.trainer.max_time=00:01:30:00",
        "training.trainer.val_check_interval=240",
        "training.model.optim.sched.constant_steps=0",
        "training.model.data.data_impl=mock",
    )
    assert not missing(
        result.dry_run(),
        *("--nodes=4", "--ntasks-per-node=8", "--gpus-per-node=8", "--exclusive", "--mem=0", "nemo:24.09"),
        *("/cm/shared:/cm/shared", "/fsx/scripts/data:/fsx/scripts/data", "--no-container-mount-home"),
        *(
            "NCCL_TOPO_FILE=/cm/shared/etc/ndv4-topo.xml",
            "NCCL_PROTO=LL,LL128,Simple",
            "TRANSFORMERS_OFFLINE=0",
        ),
        *("UCX_NET_DEVICES=mlx5_0:1,mlx5_1:1", "CUDA_DEVICE_MAX_CONNECTIONS=1"),
        *("data_impl: mock", "num_layers: 32", "ffn_hidden_size: 10880", "normalization: layernorm1p"),
    )
    assert "NCCL_DEBUG" not in result.cluster.env
    assert result.run.resources["train"].time_limit == 7200
    assert result.run.train.max_time == 5400


def test_the_parallelcluster_guide(tmp_path):
    result = Result(
        tmp_path,
        "training=gpt3/20b",
        "stages=[training,conversion,evaluation]",
        "data_dir=/fsx/gpt3_dataset",
        "base_results_dir=/fsx/gpt3_dataset/results",
        "container=/home/ubuntu/nemo_megatron_training.sqsh",
        "container_mounts=['/home/ubuntu/csp_tools/aws/:/nccl']",
        "env_vars.NCCL_TOPO_FILE=/nccl/topo.xml",
        "env_vars.NCCL_DEBUG=INFO",
    )
    assert not missing(
        result.dry_run(),
        *("--nodes=64", "--ntasks-per-node=8", "--mpi=pmix", "/home/ubuntu/nemo_megatron_training.sqsh"),
        *(
            ":/nccl",
            "/fsx/gpt3_dataset:/fsx/gpt3_dataset",
            "NCCL_TOPO_FILE=/nccl/topo.xml",
            "NCCL_DEBUG=INFO",
        ),
        *("num_layers: 44", "ffn_hidden_size: 24576", "sequence_parallel: true", "constant_steps: 12500"),
    )
    assert result.run.stages == ["download", "tokenize", "train", "convert"]
    assert result.run.data.tokenizer == "/fsx/gpt3_dataset/bpe"
    assert dict(zip(result.run.data.source, result.run.train.weights, strict=True)) == {
        "/fsx/gpt3_dataset/part_b_text_document.bin": 0.75,
        "/fsx/gpt3_dataset/part_a_text_document.bin": 0.25,
    }
    assert list(result.left_out) == [
        "cluster.job_name_prefix",
        "evaluation",
        "conversion.run.model_train_name",
        "training.run.results_dir",
        "training.exp_manager.checkpoint_callback_params.save_top_k",
    ]


def test_the_kubernetes_guide(tmp_path):
    result = Result(
        tmp_path,
        *("cluster=k8s", "cluster_type=k8s", "cluster.nfs_server=nfs.example.com", "cluster.nfs_path=/fsx"),
        *("training.trainer.num_nodes=4", "training.model.tensor_model_parallel_size=2"),
        *("training.model.ub_tp_comm_overlap=true", "env_vars.TRANSFORMERS_OFFLINE=1"),
    )
    assert not missing(
        result.dry_run(),
        *("kind: PyTorchJob", "replicas: 3", "image: nvcr.io/nvidia/nemo:24.09", "name: regcred"),
        *("server: nfs.example.com", "mountPath: /fsx", "nvidia.com/hostdev", "512Gi"),
        *("TRANSFORMERS_OFFLINE", "num_nodes: 4", "devices: 8", "num_layers: 24", "hidden_size: 4096"),
    )
    assert result.cluster.env == {"TRANSFORMERS_OFFLINE": "1"}
    assert "MPI" in result.left_out["training.model.ub_tp_comm_overlap"]


def test_the_newer_kubernetes_file(tmp_path):
    result = Result(tmp_path, "cluster=k8s_v2", "base_results_dir=/shared/results")
    cluster = result.cluster
    assert [(volume.claim, volume.mount) for volume in cluster.volumes] == [("nemo", "/shared")]
    assert (cluster.namespace, cluster.shm_size, cluster.scheduler_name) == (
        "research",
        "64Gi",
        "runai-scheduler",
    )
    assert cluster.devices == {"nvidia.com/hostdev": 4}
    assert [key for key in result.left_out if key.startswith("cluster")] == ["cluster.dns_policy"]


@pytest.mark.parametrize("name", ["train-gpt3-20b", "train-gpt3-7b-improved-mock-data"])
def test_what_the_launcher_resolved_comes_back_the_same_but_for_paths(tmp_path, name):
    source = launcher_resolved(name)
    conf = shutil.copytree(CONF, tmp_path / "conf")
    shutil.copyfile(source, conf / "training/gpt3/real.yaml")
    ours = Result(tmp_path, "training=gpt3/real", conf=conf).config(NO_DATA if "mock" in name else PILE)
    theirs = flatten(yaml.safe_load(source.read_text()))
    differing = {key for key in ours | theirs if ours.get(key) != theirs.get(key)}
    assert {key for key in differing if key.startswith(("model.", "trainer."))} == {
        "trainer.max_time",
        "model.data.index_mapping_dir",
        "model.tokenizer.vocab_file",
        "model.tokenizer.merge_file",
        *["model.data.data_prefix"] * ("mock" in name),
    }
    saving = {key for key in differing if key.startswith("exp_manager.") and "resume_from" not in key}
    assert all(owner_of(key, RESERVED) is not None for key in saving)


def test_the_pile_wandb_and_slurms_options(tmp_path):
    result = Result(
        tmp_path,
        *("stages=[data_preparation,training]", "wandb_api_key_file=/home/me/key"),
        *("training.exp_manager.create_wandb_logger=true", "training.run.time_limit=240"),
        *(
            "cluster.gpus_per_node=null",
            "+cluster.gres=gpu:a100:8",
            "cluster.nodelist=[a,b]",
            "+cluster.qos=high",
        ),
    )
    run, cluster = result.run, result.cluster
    assert (run.data.source, run.data.shards, run.data.mirror) == (
        "pile",
        "0-1",
        "https://mirror.example.com/pile",
    )
    assert (run.data.tokenizer, run.resources["tokenize"].max_parallel) == ("openai-community/gpt2", 30)
    assert (run.train.wandb.project, run.train.wandb.api_key) == ("gpt", "file:/home/me/key")
    assert (cluster.gpu_request, cluster.gpu_type, cluster.qos) == ("gres", "a100", "high")
    assert (run.resources["train"].sbatch_args, run.resources["train"].time_limit) == (
        ["--nodelist=a,b"],
        14400,
    )


def test_whatever_is_not_carried_over_is_listed_and_no_secret_is_written(tmp_path):
    given = {
        "+env_vars.HF_TOKEN": "hf_abc123",
        "+env_vars.LD_LIBRARY_PATH": "'/opt/lib:$LD_LIBRARY_PATH'",
        "+cluster.signal_delay_s": 90,
        "+enable_vboost": "true",
        "training.trainer.precision": 16,
        "+training.model.fsdp": "true",
        "training.model.mcore_gpt": "false",
        "training.trainer.limit_val_batches": 0.5,
    }
    result = Result(tmp_path, *(f"{key}={value}" for key, value in given.items()))
    assert not missing(result.left_out, *(key.lstrip("+") for key in given))
    assert result.run.secrets == {"HF_TOKEN": "env:HF_TOKEN"}
    assert "hf_abc123" not in str([result.files, result.left_out])


def test_files_saved_on_windows_give_the_same(tmp_path):
    conf = shutil.copytree(CONF, tmp_path / "conf")
    for path in conf.rglob("*.yaml"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    choice = "training=gpt3/7b_improved"
    assert Result(tmp_path, choice, conf=conf).files == Result(tmp_path, choice).files


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], r"launcher_scripts_path is still \?\?\?"),
        ([SCRIPTS, "training=gpt3/6b"], "Could not find 'training/gpt3/6b'"),
        ([SCRIPTS, "training=t5/220m"], "training is t5/220m, and only these"),
        ([SCRIPTS, "cluster_type=bcp"], "only bcm .Slurm. and k8s"),
        ([SCRIPTS, "data_dir=${nowhere}"], "nowhere"),
        ([SCRIPTS, "training.model.optim.lr=fast"], "optim.lr"),
        ([SCRIPTS, "training.model.num_layers=null"], "no value for training.model.num_layers"),
        ([SCRIPTS, "cluster=k8s", "cluster_type=k8s"], "workdir /fsx/scripts/results must lie under"),
    ],
)
def test_a_config_that_cannot_be_imported_is_refused(overrides, message):
    with pytest.raises(Mistake, match=message):
        import_conf(read_conf(CONF, overrides))


@pytest.mark.slow
def test_the_command_lists_what_it_left_out_and_replaces_no_file_unasked(cli, tmp_path):
    done = cli("import-launcher", CONF, SCRIPTS)
    assert (done.returncode, done.stderr) == (0, "")
    assert "  cluster.job_name_prefix: " in done.stdout
    (tmp_path / "run.yaml").write_text("name: mine")
    again = cli("import-launcher", CONF, SCRIPTS)
    assert (again.returncode, "--force" in again.stderr) == (1, True)
    assert (tmp_path / "run.yaml").read_text() == "name: mine"
