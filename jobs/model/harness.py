"""Runs tasks of lm-evaluation-harness on a converted model."""

import json
import math
import os
from pathlib import Path
from typing import Any

import datasets
import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.utils import handle_non_serializable

from jobs.contract.atomic import write_atomically
from jobs.contract.errors import Mistake
from jobs.contract.events import emit
from jobs.contract.model import Evaluation, HarnessJob, HarnessSettings
from jobs.contract.program import main
from jobs.contract.suggest import did_you_mean
from jobs.model.tensorboard import log_to_tensorboard
from jobs.train.model.loading import (
    input_device,
    load_tokenizer,
    loaded_for_scoring,
    prepare_process,
    usable_context,
)


def evaluate(job: HarnessJob) -> Evaluation:
    """Run lm-evaluation-harness's tasks, and keep its whole report."""
    prepare_process()
    # Otherwise even local files are reported to the hub, which a node without internet waits for.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    settings = job.settings
    tasks = _find_tasks(settings)
    emit("progress", done=0, total=0, unit="", text=f"running {', '.join(settings.tasks)}")
    with loaded_for_scoring(job.model) as model:
        scorer = HFLM(
            model,
            tokenizer=load_tokenizer(job.model),
            batch_size=job.batch_size,
            max_length=usable_context(job.model, job.context) or None,
            backend="causal",
        )
        # It takes the first parameter's device, which is "meta" for a model that is read from the disk.
        scorer._device = input_device(model)
        report = lm_eval.simple_evaluate(
            scorer,
            tasks=settings.tasks,
            task_manager=tasks,
            num_fewshot=None if settings.few_shot < 0 else settings.few_shot,
            limit=settings.limit or None,
            # The default of 100,000 takes minutes on every core, for a digit that nobody reads.
            bootstrap_iters=1000,
            log_samples=False,
        )
    content = json.dumps(report, indent=1, default=handle_non_serializable).encode()
    write_atomically(Path(job.output), content)
    kept = {"report": job.output, "report_size": len(content)}
    return log_to_tensorboard(_summarize(report["results"]).model_copy(update=kept), job.tensorboard)


def _find_tasks(settings: HarnessSettings) -> TaskManager:
    if settings.task_dir:
        # Task files name their data relative to the working folder.
        os.chdir(settings.task_dir)
        own = TaskManager(include_path=os.getcwd(), include_defaults=False)
        # Indexing the harness's own thousands of tasks takes seconds, and minutes on a network disk.
        if set(settings.tasks) <= set(own.all_subtasks):
            return own
    tasks = TaskManager(include_path=os.getcwd() if settings.task_dir else None)
    for name in settings.tasks:
        if name not in tasks.all_tasks:
            raise Mistake(f'evaluate.tasks: there is no task "{name}".{did_you_mean(name, tasks.all_tasks)}')
    return tasks


def _summarize(results: dict[str, dict[str, Any]]) -> Evaluation:
    """The harness's keys are `METRIC,FILTER` and `METRIC_stderr,FILTER`, and the usual filter is `none`."""
    evaluation = Evaluation()
    for task, metrics in results.items():
        for key, value in metrics.items():
            metric, comma, variant = key.partition(",")
            if not comma or not isinstance(value, int | float) or not math.isfinite(value):
                continue
            name = f"{task}/{metric.removesuffix('_stderr')}" + ("" if variant == "none" else f"/{variant}")
            (evaluation.standard_errors if metric.endswith("_stderr") else evaluation.results)[name] = float(
                value
            )
    return evaluation


if __name__ == "__main__":
    main(HarnessJob, evaluate)
