"""How many tokens Muon and the default recipe save, on real text.

    python -m benchmarks.token_efficiency --text FOLDER... [--sizes small,large] [--results FILE]

Every run is the torch engine's, in one process on one core. A shorter run has its whole schedule, and counts
as reaching a loss if it ends at or below it. The peers are AdamW at the best of five rates, and GPT-3's
settings.
"""

import argparse
import io
import json
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from statistics import mean
from typing import Any
from unittest.mock import Mock

import numpy as np
import torch
import torch.distributed as dist
from tokenizers import ByteLevelBPETokenizer

from benchmarks.distinct_text import gather
from jobs.contract.data import Corpus
from jobs.contract.optimizers import Optimizer
from jobs.contract.recipe import ModelShape, Recipe
from jobs.contract.train import TrainJob
from jobs.contract.train_settings import TrainSettings
from jobs.data.indexed import write_indexed
from jobs.train.engines.torch.loop import train
from jobs.train.world import join
from tasks.recipes.files import load_recipe
from tasks.recipes.rules import by_the_rule, fitted_momentum, fitted_warmup
from tasks.train.plan import Training
from tasks.train.recipes import resolve_recipe

SHAPES = {
    "small": ModelShape(layers=2, hidden=64, heads=2, ffn=192, context=64),
    "large": ModelShape(layers=3, hidden=96, heads=3, ffn=256, context=64),
}
STEPS, BATCH, SEEDS = 500, 48, (1, 2, 3)
RATE_FACTORS = (1 / 4, 1 / 2, 1, 2, 4)
"""AdamW's five rates, as multiples of the default."""
MUON_TARGET, RECIPE_TARGET = 1.3, 2
VOCABULARY, MEGABYTES = 512, 12


def tokenized(folders: list[Path], prefix: str) -> Corpus:
    texts = [text for text, _ in gather(folders, MEGABYTES)]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts[::4], VOCABULARY, special_tokens=["<end>"], show_progress=False)
    documents = [np.array([*each.ids, 0]) for each in tokenizer.encode_batch(texts)]
    with write_indexed(prefix, VOCABULARY) as writer:
        writer.add(tokens := np.concatenate(documents), np.array([len(each) for each in documents]))
    sizes = {"shard_tokens": [len(tokens)], "documents": len(texts), "tokens": len(tokens)}
    return Corpus(
        fingerprint="", prefixes=[prefix], tokenizer_dir="", vocab_size=VOCABULARY, eod_id=0, **sizes
    )


def default_recipe(size: str) -> Recipe:
    """The rule's, at the highest rate that any default gives: models this small get the demo's."""
    recipe = by_the_rule(TrainSettings(global_batch_size=BATCH), SHAPES[size])
    recipe.optimizer.lr = load_recipe("tiny").optimizer.lr
    return recipe


def gpt3_recipe(size: str) -> Recipe:
    """The optimizer and first weights of `gpt3/126m`, on the same model. It is spared GPT-3's dropout."""
    theirs = load_recipe("gpt3/126m")
    model = SHAPES[size].model_copy(update={"init_std": theirs.model.init_std})
    return default_recipe(size).model_copy(update={"model": model, "optimizer": theirs.optimizer})


def trained(corpus: Corpus, base: Recipe, steps: int, seed: int, **optimizer: Any) -> dict[str, float]:
    optimizer = {"warmup_steps": fitted_warmup(base.optimizer.warmup_steps, steps)} | optimizer
    sizes = {"global_batch_size": BATCH, "max_steps": steps, "split": [90, 10, 0], "validation_batches": 2}
    rare = {"validate_every": 10**6, "checkpoint_every": 10**6, "snapshot_every": 0}
    settings = TrainSettings.model_validate(
        {"nodes": 1, "seed": seed, "optimizer": optimizer, **sizes, **rare}
    )
    plan = Training(settings, resolve_recipe(settings, base), 0).unchecked_plan()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        job = TrainJob(folder=folder, settings=plan.settings, recipe=plan.recipe, corpus=corpus)
        world = join(job)
        torch.set_num_threads(1)
        began = time.process_time()
        result = train(job, world, Mock(), time.monotonic())
    assert result
    return {"loss": result.checkpoint.validation_loss, "seconds": time.process_time() - began}


class Runs:
    """Each result is printed and kept in a file, so that a benchmark that was stopped goes on."""

    def __init__(self, corpus: Corpus, path: Path) -> None:
        self._corpus, self._path = corpus, path
        self._kept = dict(map(json.loads, path.read_text().splitlines())) if path.exists() else {}

    def one(self, base: Recipe, steps: int, seed: int, **optimizer: Any) -> dict[str, float]:
        key = json.dumps([base.model_dump(exclude_defaults=True), steps, seed, optimizer])
        if key not in self._kept:
            self._kept[key] = trained(self._corpus, base, steps, seed, **optimizer)
            with self._path.open("a") as file:
                print(json.dumps([key, self._kept[key]]), file=file)
        return self._kept[key]

    def seeded(self, base: Recipe, steps: int, **optimizer: Any) -> dict[str, Any]:
        results = [self.one(base, steps, seed, **optimizer) for seed in SEEDS]
        return {
            "tokens": steps * BATCH * base.model.context,
            "lr": optimizer.get("lr", base.optimizer.lr),
            "losses": [round(each["loss"], 3) for each in results],
            **{name: round(mean(each[name] for each in results), 3) for name in ("loss", "seconds")},
        }


def compare(runs: Runs, size: str) -> dict[str, Any]:
    ours = default_recipe(size)
    rates = [ours.optimizer.lr * factor for factor in RATE_FACTORS]
    swept = {rate: round(runs.one(ours, STEPS, SEEDS[0], lr=rate)["loss"], 3) for rate in rates}
    fewer = int(STEPS / MUON_TARGET)
    momentum = fitted_momentum(Optimizer(name="muon"), fewer)
    arms = {
        "best adamw": runs.seeded(ours, STEPS, lr=min(rates, key=swept.__getitem__)),
        "muon": runs.seeded(ours, fewer, name="muon", momentum=momentum),
        "gpt-3": runs.seeded(gpt3_recipe(size), STEPS),
        "default": runs.seeded(ours, STEPS // RECIPE_TARGET),
    }
    met = {
        f"muon with 1/{MUON_TARGET} of the tokens": arms["muon"]["loss"] <= arms["best adamw"]["loss"],
        f"default with 1/{RECIPE_TARGET} of the tokens": arms["default"]["loss"] <= arms["gpt-3"]["loss"],
    }
    return {"size": size, "adamw by rate": swept, **arms, "met": met}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, nargs="+", required=True, help="Folders of text files.")
    parser.add_argument("--sizes", default=",".join(SHAPES))
    parser.add_argument("--results", type=Path, help="A file that keeps each run's result.")
    given = parser.parse_args()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with tempfile.TemporaryDirectory() as folder:
        runs = Runs(tokenized(given.text, f"{folder}/text"), given.results or Path(folder, "results"))
        for size in given.sizes.split(","):
            print(json.dumps(compare(runs, size)), flush=True)


if __name__ == "__main__":
    main()
