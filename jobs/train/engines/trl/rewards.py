"""GRPO's rewards as TRL calls them: the user's functions, the check of final answers, and reward models."""

import asyncio
import importlib.util
import inspect
import math
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from jobs.contract.alignment import ANSWER_CHECK, sent_name
from jobs.contract.errors import Mistake
from jobs.contract.train import RewardModel, TrainJob
from jobs.train.engines.trl.final_answers import is_right
from jobs.train.engines.trl.start import tokenizer_of, wording_of
from jobs.train.model.loading import load_whole

Row = dict[str, Any]
Score = Callable[[list[Row], list[str], dict[str, Any]], Any]
"""From the records, the answers and what else TRL offers, to a score for each answer."""


class Reward:
    def __init__(self, name: str, score: Score, job: TrainJob, step: Callable[[], int]) -> None:
        self.__name__, self._score, self._job, self._step = name, score, job, step

    def __call__(self, completions: list[str], record: list[Row], **more: Any) -> list[float | None]:
        # TRL counts from the step that this job went on from.
        state = replace(more["trainer_state"], global_step=self._step(), max_steps=self._job.recipe.max_steps)
        with _blamed(self.__name__):
            scores = self._score(record, completions, more | {"trainer_state": state})
            scores = [None if each is None else float(each) for each in scores]
        if len(scores) != len(completions):
            raise Mistake(
                f"The reward {self.__name__} gave {len(scores)} scores for {len(completions)} answers."
            )
        if odd := [each for each in scores if each is not None and not math.isfinite(each)]:
            raise Mistake(f"The reward {self.__name__} gave {odd[0]}. None leaves an answer unscored.")
        # TRL's own spread is that of the whole batch, which a reward that only reads the prompt has too.
        prompts = [row["prompt"] for row in record]
        differs = len(prompts) < 2 or len(set(zip(prompts, scores, strict=True))) > len(set(prompts))
        more["log_metric"](f"rewards/{self.__name__}/differs", float(differs))
        return scores


def rewards_of(
    job: TrainJob, device: torch.device, step: Callable[[], int], columns: set[str]
) -> list[Reward]:
    """`columns` are some that the data has, if not in every record."""
    trl, scores = job.settings.trl, dict[str, Score]()
    for name in trl.reward:
        if name == ANSWER_CHECK:
            scores[name] = _check_answers
        elif name in trl.functions:
            file, function = trl.functions[name]
            with _blamed(name):
                scores[name] = partial(_call, getattr(_module(sent_name(file)), function), columns)
        else:
            scores[name] = _Judge(job.reward_models[name], device, job.recipe.micro_batch_size)
    return [Reward(name, score, job, step) for name, score in scores.items()]


@contextmanager
def _blamed(name: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        traceback.print_exc()
        own = [
            each
            for each in traceback.extract_tb(error.__traceback__)
            if each.filename.startswith(str(_work()))
        ]
        where = f", at line {own[-1].lineno} of {Path(own[-1].filename).name}" if own else ""
        raise Mistake(f"The reward {name} raised {type(error).__name__}: {error}{where}.") from error


@cache
def _work() -> Path:
    """The folder of the user's files."""
    return Path("work").absolute()


@cache
def _module(file: str) -> ModuleType:
    """As Python would run it from beside the run file."""
    path = _work() / file
    sys.path[:0] = [str(path.parent), str(_work())]
    os.chdir(_work())
    spec = importlib.util.spec_from_file_location(f"reward_{path.stem}", path)
    assert spec
    assert spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _check_answers(rows: list[Row], answers: list[str], more: dict[str, Any]) -> list[bool]:
    return [is_right(answer, row["columns"]) for row, answer in zip(rows, answers, strict=True)]


def _call(
    function: Callable[..., Any], columns: set[str], rows: list[Row], answers: list[str], more: dict[str, Any]
) -> Any:
    """As TRL would on the user's own records, where a prompt of messages gets its answer as a message."""
    names = columns.union(*(row["columns"] for row in rows)) - {"prompt"}
    given = {name: [row["columns"].get(name) for row in rows] for name in names} | more
    given["prompts"] = [row["asked"] for row in rows]
    given["completions"] = [
        text if isinstance(row["asked"], str) else [{"role": "assistant", "content": text}]
        for row, text in zip(rows, answers, strict=True)
    ]
    parameters = inspect.signature(function).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        given = {name: value for name, value in given.items() if name in parameters}
    scores = function(**given)
    return asyncio.run(scores) if inspect.iscoroutine(scores) else scores


class _Judge:
    """A reward model reads each answer in its own template and tokens, as it read its pairs."""

    def __init__(self, reward: RewardModel, device: torch.device, rows_at_once: int) -> None:
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        self._model = load_whole(reward.weights.folder, dtype).to(device)
        self._tokenizer, self._context, self._rows = tokenizer_of(reward.corpus), reward.context, rows_at_once
        self._tokenizer.pad_token_id = self._model.config.get_text_config().pad_token_id
        # The end of a long chat has the answer.
        self._tokenizer.padding_side, self._tokenizer.truncation_side = "right", "left"
        self._wording = wording_of(reward.corpus, self._tokenizer)

    @torch.no_grad()
    def __call__(self, rows: list[Row], answers: list[str], more: dict[str, Any]) -> list[float]:
        pairs = zip(rows, answers, strict=True)
        texts, scores = [self._wording.whole(row["columns"], row["asked"], text) for row, text in pairs], []
        for first in range(0, len(texts), self._rows):
            options = {"padding": True, "truncation": True, "max_length": self._context}
            batch = self._tokenizer(texts[first : first + self._rows], return_tensors="pt", **options)
            ids, mask = (batch[name].to(self._model.device) for name in ("input_ids", "attention_mask"))
            scores += self._model(ids, attention_mask=mask, use_cache=False).logits[:, 0].tolist()
        return scores
