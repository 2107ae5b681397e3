"""The torch engine's speed on one GPU, against its peers in the same run, and what checkpoints cost.

    python -m benchmarks.training_speed [PREFIX] [--small]

PREFIX names a .bin and .idx in GPT-2's vocabulary. Without it, a file of random tokens is written and read.
The peers are transformers under torch.compile, and torchtitan 0.2.2 where it is installed.
--small shrinks everything and compiles nothing, to try the benchmark itself without a GPU.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from jobs.contract.data import Corpus
from jobs.contract.events import parse_event
from jobs.contract.train import TrainJob, TrainSettings
from jobs.corpus.indexed import read_index, write_indexed
from tasks.train.engines.torch import GPU_VARIABLES
from tasks.train.plan import make_plan

_VOCABULARY = 50257
_TOKENS_A_STEP = 131072
_CONTEXTS = {"llama/180m": 1024, "gpt3/126m": 2048}
_ENGINE = ("jobs.training.pretrain",)
_SMALL = {
    "model": {"layers": 1, "hidden": 96, "ffn": 256, "context": 16, "dropout": 0},
    "global_batch_size": 2,
}


def _corpus(prefix: str, folder: Path) -> Corpus:
    if not prefix:
        prefix, count = str(folder / "random"), 20_000_000
        with write_indexed(prefix, _VOCABULARY) as writer:
            writer.add(
                np.random.default_rng(0).integers(_VOCABULARY, size=count, dtype="u2"), np.array([count])
            )
    index = read_index(prefix)
    sizes = {"shard_tokens": [index.tokens], "tokens": index.tokens, "documents": index.documents}
    vocabulary = {"tokenizer_dir": "", "vocab_size": _VOCABULARY, "eod_id": _VOCABULARY - 1}
    return Corpus.model_validate({"fingerprint": "benchmark", "prefixes": [prefix], **sizes, **vocabulary})


class _Bench:
    def __init__(self, folder: Path, corpus: Corpus, small: bool) -> None:
        self._folder, self._corpus, self._small = folder, corpus, small
        self.warm_up, self.steps = (2, 8) if small else (20, 300)

    def run(self, program: tuple[str, ...], recipe: str, **more: Any) -> tuple[float, float | None]:
        """Seconds a step by the clock, with all that happens between steps, and the MFU where it is told."""
        job = self._job(recipe, more)
        path = Path(job.folder, "settings.json")
        path.write_text(job.model_dump_json())
        argv = [sys.executable, "-m", *program, "--settings", str(path)]
        env = os.environ | GPU_VARIABLES
        output = subprocess.run(argv, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout
        steps = [e for e in map(parse_event, output.splitlines()) if e and e["kind"] == "step"]
        first, last = steps[self.warm_up - 1], steps[-1]
        seconds = (last["time"] - first["time"]) / (last["step"] - first["step"])
        mfu = last["mfu"] * last["seconds"] / seconds if "mfu" in last else None
        label = program[-1] if program != _ENGINE else f"torch engine{', saving' if more else ''}"
        rate = job.recipe.tokens_per_step / seconds
        print(
            f"{recipe:11} {label:21} {rate:9,.0f} tokens/s" + (f", MFU {mfu:.1%}" if mfu else ""), flush=True
        )
        return seconds, mfu

    def _job(self, recipe: str, more: dict[str, Any]) -> TrainJob:
        full = {"model": {"dropout": 0}, "global_batch_size": _TOKENS_A_STEP // _CONTEXTS[recipe]}
        usual = {"recipe": recipe, "nodes": 1, "max_steps": self.warm_up + self.steps, "split": [1, 0, 0]}
        settings = TrainSettings.model_validate(usual | (_SMALL if self._small else full) | more)
        plan, folder = make_plan(settings, int(not self._small)), tempfile.mkdtemp(dir=self._folder)
        return TrainJob(
            folder=folder,
            settings=plan.settings,
            recipe=plan.recipe,
            corpus=self._corpus,
            gpus=not self._small,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prefix", nargs="?", default="")
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args()
    peers = ["transformers", *["torchtitan"] * bool(find_spec("torchtitan") and not options.small)]
    with tempfile.TemporaryDirectory() as folder:
        bench = _Bench(Path(folder), _corpus(options.prefix, Path(folder)), options.small)
        ours, _ = bench.run(_ENGINE, "llama/180m")
        for peer in peers:
            theirs, _ = bench.run(("benchmarks.training_peers", peer), "llama/180m")
            print(f"  The torch engine is {theirs / ours:.2f} times as fast as {peer}.")
        # The last save comes after the last step, so two fall within the time that is measured.
        every = -(-(bench.warm_up + bench.steps) // 3)
        saving, _ = bench.run(_ENGINE, "llama/180m", checkpoint_every=every)
        cost = (saving - ours) * bench.steps / 2
        print(
            f"  A save costs {cost:.2f} s: {1 - ours / saving:.2%} here, and {cost / 1800:.3%} of 30 minutes."
        )
        bench.run(_ENGINE, "gpt3/126m")
    print("Targets on an H100: 1.10 times torchtitan, 45% MFU for gpt3/126m, and under 2% for checkpoints.")


if __name__ == "__main__":
    main()
