"""Prepares the model of `train.init_from`: its tensors under the model's own names, and its logits."""

import json
import os
from pathlib import Path

import torch
from transformers import AutoConfig

from jobs.contract.architectures import POSITION_KEY
from jobs.contract.atomic import output_folder, write_atomically
from jobs.contract.errors import Mistake
from jobs.contract.model import ConvertJob, StartingWeightsJob
from jobs.contract.program import main
from jobs.contract.train import REFERENCE_FILE, StartingWeights
from jobs.hub_download import download_model
from jobs.model.reference import Reference
from jobs.model.sources.base import Source, open_source
from jobs.model.sources.folder import open_folder, tensor_places, weight_files, write_plain
from jobs.train.checkpoints.store import damage
from jobs.train.model.loading import prepare_process, skeleton


def prepare(job: StartingWeightsJob) -> StartingWeights:
    """Make a model ready to be loaded a tensor at a time."""
    prepare_process()
    output = Path(job.output)
    folder, reference = _of_run(job.run, output) if job.run else _of_folder(job, output)
    if job.positions:
        stored = json.loads((folder / "config.json").read_bytes())
        kept = {key: value for key, value in stored.items() if not POSITION_KEY.fullmatch(key)}
        reference = Reference.computed(folder, AutoConfig.for_model(**kept | job.positions)).encode()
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
    folder = (
        Path(job.folder)
        if job.folder
        else download_model(job.hub_id, job.commit, output / "files", "train.init_from")
    )
    try:
        model = skeleton(AutoConfig.from_pretrained(folder, trust_remote_code=False), torch.float32)
        is_plain = tensor_places(folder, model) is not None
        reference = Reference.computed(folder)
    except (ValueError, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise Mistake(f"train.init_from: transformers can't load it: {str(error).splitlines()[0]}") from error
    return folder if is_plain else _rewrite(open_folder(folder), output / "plain"), reference.encode()


def _rewrite(source: Source, target: Path) -> Path:
    """Rewrite the weights once, so that the ranks needn't know the form that they came in."""
    with output_folder(target) as folder:
        write_plain(source, folder)
    return target


if __name__ == "__main__":
    main(StartingWeightsJob, prepare)
