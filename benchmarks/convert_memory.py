"""Peak memory of converting a checkpoint of over 4 GB, against loading it whole and calling save_pretrained.

Each measurement has a process of its own. It needs Linux, 12 GB of memory and 8 GB of temporary disk.
"""

import argparse
import contextlib
import io
import multiprocessing
import re
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import transformers

from jobs.contract.data import Corpus
from jobs.contract.model import ConvertJob
from jobs.contract.recipe import ModelShape, Recipe
from jobs.contract.train import Checkpoint, TrainedModel
from jobs.model.convert import write_model
from jobs.train.model.build import build_on_meta

SHAPES = {
    "llama-1b": ModelShape(layers=22, hidden=2048, heads=32, kv_heads=4, ffn=5632),
    # A conversion's peak depends on the largest tensor, and not on the number of layers.
    "gpt3-20b-two-layers": ModelShape(
        architecture="gpt", layers=2, hidden=6144, heads=48, ffn=24576, context=2048, tie_embeddings=True
    ),
}
warnings.filterwarnings("ignore", "torch.distributed is disabled")
transformers.logging.disable_progress_bar()


def _weights(model: Any) -> dict[str, torch.Tensor]:
    return {f"model.{name}": parameter.data for name, parameter in model.named_parameters()}


def _allocated(shape: ModelShape) -> Any:
    model = build_on_meta(shape, shape.vocab_size, 0).to_empty(device="cpu")
    model.tie_weights()
    return model


def _save(shape: ModelShape, folder: Path) -> None:
    """From one process, which is the worst case: each tensor is read in one piece."""
    model = _allocated(shape)
    dcp.save({name: tensor.fill_(0.01) for name, tensor in _weights(model).items()}, checkpoint_id=folder)
    model.config.save_pretrained(folder)


def _ours(shape: ModelShape, folder: Path) -> None:
    checkpoint = Checkpoint(path=str(folder), id="", step=1)
    recipe = Recipe(model=shape, global_batch_size=1, micro_batch_size=1, max_steps=1)
    nothing = dict.fromkeys(["documents", "tokens", "vocab_size", "eod_id"], 0)
    corpus = Corpus(fingerprint="", prefixes=[], shard_tokens=[], tokenizer_dir="", **nothing)
    job = ConvertJob(
        output="", checkpoint=checkpoint, trained=TrainedModel.at(checkpoint, recipe), corpus=corpus
    )
    with contextlib.redirect_stdout(io.StringIO()):
        write_model(job, folder / "out", torch.bfloat16)


def _whole(shape: ModelShape, folder: Path) -> None:
    model = _allocated(shape)
    dcp.load(_weights(model), checkpoint_id=folder)
    model.to(torch.bfloat16).save_pretrained(folder / "out")


def _memory(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def _measure(
    work: Callable[[ModelShape, Path], None], shape: ModelShape, folder: Path
) -> tuple[float, float]:
    build_on_meta(shape, shape.vocab_size, 0)  # Imports the model's class.
    (folder / "out").mkdir()
    imports, began = _memory("VmRSS"), time.monotonic()
    work(shape, folder)
    result = (_memory("VmHWM") - imports) / 1e9, time.monotonic() - began
    shutil.rmtree(folder / "out")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-1b")
    shape = SHAPES[parser.parse_args().shape]
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        folder = Path(name)
        pool.submit(_save, shape, folder).result()
        print(f"checkpoint: {sum(path.stat().st_size for path in folder.iterdir()) / 1e9:.2f} GB")
        ours, whole = (pool.submit(_measure, work, shape, folder).result() for work in (_ours, _whole))
    for label, (peak, seconds) in (("a tensor at a time", ours), ("loaded whole", whole)):
        print(f"{label:20}{peak:5.2f} GB above the imports{seconds:7.1f} s")
    print(f"{'ratio':20}{ours[0] / whole[0]:5.2f}{ours[1] / whole[1]:28.2f}")


if __name__ == "__main__":
    main()
