"""Packs a checkpoint of NeMo 1's into a .nemo file, with NeMo's own script. Run once for each of its GPUs."""

import tarfile
from pathlib import Path

import yaml

from jobs.contract.atomic import output_folder
from jobs.contract.engines import NEMO_FILE, NemoFileJob
from jobs.contract.errors import Mistake
from jobs.contract.model import ConvertedModel
from jobs.contract.program import main
from jobs.contract.records import measure
from jobs.train.engines.nemo.script import Script, rank_variables
from jobs.train.engines.nemo.v1_saves import HPARAMS, nemo_folder


def pack(job: NemoFileJob) -> ConvertedModel | None:
    """Turn a checkpoint into a .nemo file."""
    variables = rank_variables(job.processes_per_node)
    source, packed = nemo_folder(job.checkpoint), Path.cwd() / NEMO_FILE
    hparams = Path.cwd() / f"hparams-{variables['RANK']}.yaml"
    hparams.write_text(_for_loading(Path(job.checkpoint.path, HPARAMS)), encoding="utf-8")
    options = {
        "gpus_per_node": job.processes_per_node,
        "model_type": "gpt",
        "precision": "bf16-mixed",
        "checkpoint_folder": source.parent,
        "checkpoint_name": source.name,
        "hparams_file": hparams,
        "nemo_file_path": packed,
        "tensor_model_parallel_size": job.tensor_parallel,
        "pipeline_model_parallel_size": job.pipeline_parallel,
    }
    script = Script(job.script, [f"--{name}={value}" for name, value in options.items()], variables)
    for _ in script.lines():
        pass
    script.raise_if_failed()
    if variables["RANK"] != "0":
        return None
    _check(packed)
    with output_folder(Path(job.model.path)) as folder:
        packed.replace(folder / NEMO_FILE)
    return job.model.model_copy(update={"file_sizes": measure(job.model.path, [NEMO_FILE])})


def _for_loading(path: Path) -> str:
    """Training's settings, less those that need a process group of training's size, and the data's paths."""
    if not path.exists():
        raise Mistake(
            f"{path} is missing. NeMo writes it through its TensorBoard logger, which must stay on."
        )
    hparams = yaml.safe_load(path.read_bytes())
    model = hparams["cfg"]
    model["activations_checkpoint_granularity"] = model["activations_checkpoint_method"] = None
    model["optim"]["name"] = "fused_adam"
    model["ub_tp_comm_overlap"], model["context_parallel_size"] = False, 1
    # The file gets handed on, and loading it needs no data.
    model["data"] = {**model.get("data", {}), "data_prefix": [], "index_mapping_dir": None}
    return yaml.safe_dump(hparams)


def _check(path: Path) -> None:
    try:
        with tarfile.open(path) as archive:
            parts = {part for name in archive.getnames() for part in Path(name).parts}
    except (OSError, tarfile.TarError) as error:
        raise Mistake(f"NeMo's script ended well, but left no whole {path}: {error}") from error
    if "model_config.yaml" not in parts or not parts & {"model_weights", "model_weights.ckpt"}:
        raise Mistake(f"{path} lacks the model's config or its weights.")


if __name__ == "__main__":
    main(NemoFileJob, pack)
