"""Prepares the model of `train.init_from`: its tensors under the model's own names, and its logits."""

import os
from pathlib import Path

import safetensors.torch
import torch
from huggingface_hub import errors, list_repo_files, snapshot_download
from transformers import AutoConfig

from jobs.contract.atomic import output_folder, write_atomically
from jobs.contract.errors import NO_NETWORK, Mistake, TransientError
from jobs.contract.events import emit
from jobs.contract.failures import Cause
from jobs.contract.model import ConvertJob, StartingWeightsJob
from jobs.contract.program import main
from jobs.contract.remote import TRANSIENT_STATUSES
from jobs.contract.train import REFERENCE_FILE, StartingWeights
from jobs.model.loading import prepare_process, skeleton
from jobs.model.reference import Reference
from jobs.model.shards import without_tied_copies, write_shards
from jobs.model.sources.base import Source, open_source
from jobs.model.sources.folder import open_folder, tensor_places, weight_files
from jobs.train.checkpoints.store import damage

_SHARD_BYTES = 5e9


def prepare(job: StartingWeightsJob) -> StartingWeights:
    """Make a model ready to be loaded a tensor at a time."""
    prepare_process()
    output = Path(job.output)
    folder, reference = _of_run(job.run, output) if job.run else _of_folder(job, output)
    write_atomically(output / REFERENCE_FILE, reference)
    places = tensor_places(folder, skeleton(AutoConfig.from_pretrained(folder), torch.float32)) or {}
    sizes = {str(path): os.path.getsize(path) for path in (*weight_files(folder), output / REFERENCE_FILE)}
    tensors = {name: (str(path), key) for name, (path, key) in places.items()}
    return StartingWeights(reference=str(output / REFERENCE_FILE), tensors=tensors, file_sizes=sizes)


def _of_run(run: ConvertJob, output: Path) -> tuple[Path, bytes]:
    """The folder of plain tensors, and the content of the reference."""
    if found := damage(run.checkpoint):
        raise Mistake(f"train.init_from: in {run.checkpoint.path}, {found}. Start from another step.")
    return _rewrite(open_source(run), output / "plain"), Path(
        run.checkpoint.path, REFERENCE_FILE
    ).read_bytes()


def _of_folder(job: StartingWeightsJob, output: Path) -> tuple[Path, bytes]:
    folder = Path(job.folder) if job.folder else _fetch(job, output / "files")
    try:
        model = skeleton(AutoConfig.from_pretrained(folder, trust_remote_code=False), torch.float32)
        is_plain = tensor_places(folder, model) is not None
        reference = Reference.computed(folder)
    except (ValueError, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise Mistake(f"train.init_from: transformers can't load it: {str(error).splitlines()[0]}") from error
    content = safetensors.torch.save({"input_ids": reference.input_ids, "logits": reference.logits})
    return folder if is_plain else _rewrite(open_folder(folder), output / "plain"), content


def _fetch(job: StartingWeightsJob, folder: Path) -> Path:
    emit("progress", done=0, total=0, unit="", text=f"downloading {job.hub_id}")
    try:
        names = list_repo_files(job.hub_id, revision=job.commit)
        is_safe = any(name.startswith("model.safetensors") for name in names)
        patterns = ["config.json", "model*.safetensors*" if is_safe else "pytorch_model*.bin*"]
        snapshot_download(job.hub_id, revision=job.commit, local_dir=folder, allow_patterns=patterns)
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", 0)
        if status and status not in TRANSIENT_STATUSES:
            raise Mistake(
                f"train.init_from: the hub answered {status} for {job.hub_id}. "
                "A gated model needs HF_TOKEN in `secrets`."
            ) from error
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if status or "TransportError" in kinds or isinstance(error, errors.LocalEntryNotFoundError):
            raise TransientError(f"Can't fetch {job.hub_id}: {error}\n{NO_NETWORK}", Cause.NETWORK) from error
        raise
    return folder


def _rewrite(source: Source, target: Path) -> Path:
    """Rewrite the weights in our own layout, once, so that the ranks needn't know the form that
    they came in.
    """
    layout = without_tied_copies(skeleton(source.config, torch.float32).state_dict(keep_vars=True))
    with output_folder(target) as folder:
        write_shards(folder, layout, lambda name: source.read(name).to(layout[name].dtype), _SHARD_BYTES)
        source.config.save_pretrained(folder)
    return target


if __name__ == "__main__":
    main(StartingWeightsJob, prepare)
