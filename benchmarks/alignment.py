"""The time of the trl engine's steps, as a ratio to a plain TRL script's on the same batches.

    python -m benchmarks.alignment [--methods dpo,grpo] [--repeats 2]

Both run in one process on one core, by turns. A step's time is that from one log line to the next, so it
includes all that we do between steps. The script is timed as it is, and again with the huge pages that our
jobs ask for on CPUs, which leaves the cost of our own work.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

from blocks.mock.settings import MockSettings
from flows.pipeline import run_pipeline
from jobs.contract.events import parse_event
from tasks.settings import RunSettings

TOKENIZER, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 12
SHAPE = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
REWARD = "def length(completions, **more):\n    return [len(each[0]['content']) for each in completions]\n"


def _inputs(folder: Path) -> None:
    tokenizer, chance = transformers.AutoTokenizer.from_pretrained(TOKENIZER), random.Random(0)
    tokenizer.save_pretrained(folder / "model")
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **SHAPE)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")

    def said(role: str) -> list[dict[str, str]]:
        return [{"role": role, "content": " ".join(str(chance.randrange(10)) for _ in range(10))}]

    rows = [
        {"prompt": said("user"), "chosen": said("assistant"), "rejected": said("assistant")}
        for _ in range(60)
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    (folder / "reward.py").write_text(REWARD)


def _step_seconds(steps: list[dict[str, Any]]) -> float:
    return float(median(after["time"] - before["time"] for before, after in pairwise(steps[1:-1])))


def _times(folder: Path, method: str, name: str) -> tuple[float, float, float]:
    is_grpo = method == "grpo"
    train = {
        "engine": "trl",
        "init_from": str(folder / "model"),
        "trl": {"method": method, "reward": f"{folder}/reward.py:length" * is_grpo},
        "overrides": {"max_completion_length": 8, "beta": 0.001} if is_grpo else {},
        "optimizer": {"schedule": "constant", "warmup_steps": 0},
        "nodes": 1,
        "max_steps": STEPS,
        "global_batch_size": 1 if is_grpo else 4,
    }
    keys = {"name": name, "stages": "download,tokenize,train", "data": {"source": str(folder / "rows.jsonl")}}
    run_pipeline(
        RunSettings.model_validate(keys | {"train": train}), MockSettings(workdir=str(folder / "runs"))
    )
    [job] = (each.parent for each in folder.glob(f"runs/{name}/train/ledger/*/settings.json"))
    lines = "".join(log.read_text() for log in job.glob("*.log")).splitlines()
    ours = [event for event in map(parse_event, lines) if event and event["kind"] == "step"]
    argv = [
        sys.executable,
        "-m",
        "benchmarks.plain_trl",
        str(job),
        str(folder / "model"),
        str(folder / "rows.jsonl"),
    ]
    return _step_seconds(ours), _plain_seconds(argv, "0"), _plain_seconds(argv, "1")


def _plain_seconds(argv: list[str], huge_pages: str) -> float:
    variables = os.environ | {"THP_MEM_ALLOC_ENABLE": huge_pages}
    output = subprocess.run(argv, capture_output=True, text=True, check=True, env=variables).stdout
    return _step_seconds(json.loads(output.splitlines()[-1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", default="dpo,grpo")
    parser.add_argument("--repeats", type=int, default=2)
    given = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as scratch:
        _inputs(Path(scratch))
        for method in given.methods.split(","):
            times = [_times(Path(scratch), method, f"{method}-{number}") for number in range(given.repeats)]
            ours, plain, alike = (round(min(each), 3) for each in zip(*times, strict=True))
            ratios = {"ratio": round(ours / plain, 3), "ratio_with_huge_pages": round(ours / alike, 3)}
            print(json.dumps({"method": method, "ours": ours, "plain": plain, "huge_pages": alike} | ratios))


if __name__ == "__main__":
    main()
