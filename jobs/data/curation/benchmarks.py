"""The 13-grams of benchmarks, and finding the documents that share one."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jobs.contract import program
from jobs.contract.atomic import output_file
from jobs.contract.curation import BenchmarkRequest, Benchmarks
from jobs.contract.data import ReadingSettings
from jobs.contract.errors import NO_NETWORK, Mistake, TransientError
from jobs.contract.failures import Cause
from jobs.contract.suggest import did_you_mean
from jobs.data.curation.words import Characters, folded, ngrams, words
from jobs.data.documents import Reader, replace_surrogates, values_of
from jobs.data.input_checks import inputs_unchanged
from jobs.data.progress import note
from jobs.data.rows import WHOLE_RECORD

NGRAM = 13
_ENTRY = np.dtype([("gram", "<u8"), ("benchmark", "<u4")])
_SIEVE_BITS = 25
_TEXTS_AT_ONCE = 1024


class Overlaps:
    def __init__(self, benchmarks: Benchmarks) -> None:
        entries = np.fromfile(benchmarks.paths()[0], _ENTRY)
        self._grams, self._sources, self._names = (
            entries["gram"].copy(),
            entries["benchmark"].copy(),
            benchmarks.names,
        )
        # One look in this spares nearly every n-gram the search.
        self._sieve = np.zeros(1 << _SIEVE_BITS, bool)
        self._sieve[_top_bits(self._grams)] = True

    def __call__(self, text: Characters) -> dict[int, str]:
        """For each document that shares an n-gram with a benchmark, return the name of one such benchmark."""
        grams = ngrams(words(text, punctuation=False), NGRAM)
        places = np.flatnonzero(self._sieve[_top_bits(grams.values)])
        found = np.minimum(self._grams.searchsorted(grams.values[places]), len(self._grams) - 1)
        is_shared = self._grams[found] == grams.values[places]
        documents = grams.borders.searchsorted(places[is_shared], "right") - 1
        sources = self._sources[found[is_shared]]
        return {
            n: self._names[source] for n, source in zip(documents.tolist(), sources.tolist(), strict=True)
        }


def _top_bits(grams: np.ndarray) -> np.ndarray:
    return (grams >> np.uint64(64 - _SIEVE_BITS)).view(np.int64)


def index_benchmarks(request: BenchmarkRequest) -> Benchmarks:
    """Store the sorted n-grams of files and harness tasks."""
    reading = ReadingSettings(text_field=WHOLE_RECORD)
    with inputs_unchanged(request.files):
        found = {
            f.label: _grams(batch.texts for batch in Reader([f], reading).batches()) for f in request.files
        }
    found |= {name: _grams(_task_texts(name, request.task_dir)) for name in request.tasks}
    if not any(map(len, found.values())):
        raise Mistake(f"data.curate.decontaminate: no text in {', '.join(found)} has {NGRAM} words.")
    for name in (name for name, grams in found.items() if not len(grams)):
        note(f"No text in {name} has {NGRAM} words, so none can match.")
    grams, firsts = np.unique(np.concatenate(list(found.values())), return_index=True)
    entries = np.empty(len(grams), _ENTRY)
    entries["gram"] = grams
    entries["benchmark"] = np.cumsum([len(each) for each in found.values()]).searchsorted(firsts, "right")
    with output_file(Path(request.path)) as file:
        file.write(entries.tobytes())
    return Benchmarks(names=list(found), file_sizes={request.path: entries.nbytes})


def _grams(batches: Iterator[list[bytes]]) -> np.ndarray:
    parts = [np.unique(ngrams(words(folded(texts), punctuation=False), NGRAM).values) for texts in batches]
    return np.unique(np.concatenate([np.empty(0, np.uint64), *parts]))


def _task_texts(name: str, task_dir: str) -> Iterator[list[bytes]]:
    """All the text in the records that the task is scored on."""
    for task in _load_tasks(name, task_dir):
        texts = [replace_surrogates(values_of(dict(record))).encode() for record in task.eval_docs]
        yield from (texts[at : at + _TEXTS_AT_ONCE] for at in range(0, len(texts), _TEXTS_AT_ONCE))


def _load_tasks(name: str, task_dir: str) -> list[Any]:
    import datasets
    from lm_eval.tasks import TaskManager

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    if task_dir:
        # Task files name their data relative to the working folder.
        os.chdir(task_dir)
    manager = TaskManager(include_path=task_dir or None, include_defaults=not task_dir)
    if task_dir and name not in manager.all_tasks:
        manager = TaskManager(include_path=task_dir)
    if name not in manager.all_tasks:
        hint = did_you_mean(name, manager.all_tasks)
        raise Mistake(f'data.curate.decontaminate: "{name}" is neither a file nor a task.{hint}')
    try:
        return list(manager.load([name])["tasks"].values())
    except ConnectionError as error:
        raise TransientError(
            f"The data of the task {name} can't be reached. {NO_NETWORK}", Cause.NETWORK
        ) from error


if __name__ == "__main__":
    program.main(BenchmarkRequest, index_benchmarks)
