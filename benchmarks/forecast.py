"""How near `forecast` comes to the loss of the run itself, with real training on the mock.

    python -m benchmarks.forecast --text FOLDER [--workdir FOLDER]

The ladder's largest run has at most a tenth of the run's compute. Give it one folder of text files at a time.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from benchmarks.distinct_text import gather
from blocks.mock.settings import MockSettings
from flows.pipeline import run_pipeline
from flows.planning import forecast_of
from tasks.forecast.ladder import ladder_of
from tasks.runs.opening import dry_run
from tasks.settings import RunSettings

MEGABYTES = 16
TRAIN = {
    "nodes": 1,
    "model": {"layers": 3, "hidden": 128, "heads": 4, "ffn": 384, "context": 32, "init_std": 0.02},
    "optimizer": {"lr": 3e-3, "warmup_steps": 100, "schedule": "wsd", "min_lr_ratio": 0, "beta2": 0.99},
    "global_batch_size": 64,
    "micro_batch_size": 64,
    "max_steps": 2000,
    "split": [96, 4, 0],
    "validation_batches": 40,
    "validate_every": 200,
    "checkpoint_every": "30m",
    "save_best": False,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="A folder of text files.")
    parser.add_argument("--workdir", type=Path, help="Keeps the runs, so that a stopped benchmark goes on.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := given.workdir or Path(scratch)).mkdir(parents=True, exist_ok=True)
        if not (source := folder / "text.jsonl").exists():
            source.write_text(
                "".join(json.dumps({"text": text}) + "\n" for text, _ in gather([given.text], MEGABYTES))
            )
        keys = {"stages": "download,tokenize,train", "data": {"source": str(source), "vocab_size": 512}}
        settings = RunSettings.model_validate(
            keys | {"name": "run", "train": TRAIN, "forecast": {"share": 0.2}}
        )
        cluster, began = MockSettings(workdir=str(folder / "runs"), cpus=1), time.monotonic()
        ladder, (forecast, _) = ladder_of(dry_run(settings, cluster, ())), forecast_of(settings, cluster)
        between = time.monotonic()
        loss = run_pipeline(settings, cluster).stages["train"].outputs["validation_loss"]
    final = forecast.final
    result = {
        "ladder": [round(each.loss, 3) for each in forecast.ladder],
        "times the largest rung's compute": round(
            ladder.target.flops / max(e.flops for e in ladder.rungs.values()), 1
        ),
        "forecast": [round(each, 3) for each in (final.low, final.loss, final.high)],
        "doubt": forecast.doubt,
        "loss": round(loss, 3),
        "error": round(final.loss / loss - 1, 4),
        "seconds": [round(between - began), round(time.monotonic() - between)],
        "met": abs(final.loss / loss - 1) < 0.03 and final.low <= loss <= final.high,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
