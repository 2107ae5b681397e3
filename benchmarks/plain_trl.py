"""A plain TRL script, as the peer of the trl engine. It prints each step's loss and seconds as JSON.

    python -m benchmarks.plain_trl JOB_FOLDER MODEL RECORDS.jsonl

It takes the job's hyperparameters and its order of the records. TRL tokenizes them itself.
"""

import json
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback

from jobs.contract.alignment import rows_a_record
from jobs.contract.paths import load_settings
from jobs.contract.train import TrainJob
from jobs.train.data.order import mix
from jobs.train.data.sequences import open_sequences


class Timing(TrainerCallback):
    def __init__(self, seed: int) -> None:
        self.steps: list[dict[str, float]] = []
        self._seed = seed

    def on_step_begin(self, arguments: Any, state: Any, control: Any, **more: Any) -> None:
        # So that GRPO draws the same answers.
        torch.manual_seed(mix(self._seed, state.global_step + 1, 0))

    def on_log(self, arguments: Any, state: Any, control: Any, logs: dict[str, Any], **more: Any) -> None:
        if "loss" in logs:
            self.steps.append({"loss": logs["loss"], "grad_norm": logs["grad_norm"], "time": time.time()})


def train(job: TrainJob, model: str, records: list[dict[str, Any]]) -> list[dict[str, float]]:
    """The records' prompts must differ, and the job's learning rate must be constant."""
    recipe, method = job.recipe, job.settings.trl.method
    ordered: Any = open_sequences(job, "train")
    by_prompt = {json.dumps(each["prompt"]): each for each in records}
    count, batch = recipe.max_steps * recipe.global_batch_size, recipe.global_batch_size
    rows = [by_prompt[json.dumps(ordered[number]["asked"])] for number in range(count)]
    options = job.settings.overrides | (
        {"shuffle_dataset": False} if method == "grpo" else {"train_sampling_strategy": "sequential"}
    )
    name = {"dpo": "DPO", "reward": "Reward", "grpo": "GRPO"}[method]
    arguments = getattr(trl, f"{name}Config")(
        output_dir=job.folder,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        seed=job.settings.seed,
        max_steps=recipe.max_steps,
        learning_rate=recipe.optimizer.lr,
        lr_scheduler_type="constant",
        per_device_train_batch_size=recipe.micro_batch_size,
        gradient_accumulation_steps=batch * rows_a_record(method, options) // recipe.micro_batch_size,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
        **options,
    )
    rewards = [runpy.run_path(file)[function] for file, function in job.settings.trl.functions.values()]
    more = {"reward_funcs": rewards} if rewards else {}
    trainer = getattr(trl, f"{name}Trainer")(
        model, args=arguments, train_dataset=Dataset.from_list(rows), **more
    )
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(timing := Timing(job.settings.seed))
    trainer.train()
    return timing.steps


if __name__ == "__main__":
    path, model, source = Path(sys.argv[1], "settings.json"), sys.argv[2], Path(sys.argv[3])
    records = list(map(json.loads, source.read_text().splitlines()))
    print(json.dumps(train(load_settings(TrainJob, path.read_bytes(), str(path)), model, records)))
