"""The 13-grams and the short fields of benchmarks, and finding the documents that share one."""

import os
import re
import string
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jobs.contract import program
from jobs.contract.atomic import output_file
from jobs.contract.curation import BenchmarkRequest, Benchmarks
from jobs.contract.data import ReadingSettings
from jobs.contract.errors import NO_NETWORK, Mistake, TransientError
from jobs.contract.failures import Cause
from jobs.contract.suggest import did_you_mean
from jobs.data.curation.words import Characters, Hashes, folded, ngrams, words
from jobs.data.documents import Reader, replace_surrogates, values_of
from jobs.data.input_checks import inputs_unchanged
from jobs.data.rows import WHOLE_RECORD

NGRAM, SHORTEST = 13, 8
"""A text of fewer than `NGRAM` words must match whole, and one of fewer than `SHORTEST` can't be found."""
_ONLY_A_START = 0xFFFFFFFF
"""In place of a benchmark: these are a short text's first words, which say where to look for the rest."""
_BETWEEN_FIELDS = "\x1e"
_CHOICE = re.compile(r"(?i)[a-h]|(choice|option|answer|ending|sol|op)_?[a-h0-9]")
_LABELS = (string.ascii_uppercase, [str(number) for number in range(1, 27)])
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
        self._has_short_texts = benchmarks.has_short_texts

    def __call__(self, text: Characters) -> dict[int, str]:
        """For each document that shares an n-gram with a benchmark, return the name of one such benchmark."""
        own = words(text, punctuation=False)
        found = self._sharing(own, NGRAM)
        begun = self._sharing(own, SHORTEST) if self._has_short_texts else {}
        if suspects := sorted(begun.keys() - found.keys()):
            parts = [own.values[own.borders[number] : own.borders[number + 1]] for number in suspects]
            few = Hashes(np.concatenate(parts), np.cumsum([0, *map(len, parts)]))
            for size in range(SHORTEST, NGRAM):
                found |= {suspects[n]: s for n, s in self._sharing(few, size).items() if s != _ONLY_A_START}
        return {number: self._names[source] for number, source in found.items()}

    def _sharing(self, own: Hashes, size: int) -> dict[int, int]:
        """The benchmark of each document that has one of its n-grams. A whole match outranks a start."""
        grams = ngrams(own, size)
        places = np.flatnonzero(self._sieve[_top_bits(grams.values)])
        found = np.minimum(self._grams.searchsorted(grams.values[places]), len(self._grams) - 1)
        is_shared = self._grams[found] == grams.values[places]
        documents = grams.borders.searchsorted(places[is_shared], "right") - 1
        pairs = zip(documents.tolist(), self._sources[found[is_shared]].tolist(), strict=True)
        return dict(sorted(pairs, key=lambda pair: pair[1] != _ONLY_A_START))


def _top_bits(grams: np.ndarray) -> np.ndarray:
    return (grams >> np.uint64(64 - _SIEVE_BITS)).view(np.int64)


class _Index(NamedTuple):
    grams: np.ndarray
    starts: np.ndarray
    too_short: int
    """How many items have no text that can be found."""


def index_benchmarks(request: BenchmarkRequest) -> Benchmarks:
    """Store the sorted n-grams of files and harness tasks."""
    reading, shortest = ReadingSettings(text_field=WHOLE_RECORD), SHORTEST if request.by_field else NGRAM
    as_text = _fields_of if request.by_field else values_of
    with inputs_unchanged(request.files):
        readers = {file.label: Reader([file], reading, as_text) for file in request.files}
        found = {name: _index((b.texts for b in each.batches()), shortest) for name, each in readers.items()}
    found |= {name: _index(_task_texts(name, request.task_dir, as_text), shortest) for name in request.tasks}
    if not any(len(each.grams) for each in found.values()):
        raise Mistake(f"data.curate.decontaminate: no text in {', '.join(found)} has {shortest} words.")
    starts = np.concatenate([each.starts for each in found.values()])
    grams, firsts = np.unique(
        np.concatenate([*(each.grams for each in found.values()), starts]), return_index=True
    )
    sources = np.cumsum([len(each.grams) for each in found.values()]).searchsorted(firsts, "right")
    entries = np.empty(len(grams), _ENTRY)
    entries["gram"], entries["benchmark"] = grams, np.where(sources < len(found), sources, _ONLY_A_START)
    with output_file(Path(request.path)) as file:
        file.write(entries.tobytes())
    return Benchmarks(
        names=list(found),
        too_short=[each.too_short for each in found.values()],
        has_short_texts=bool(len(starts)),
        file_sizes={request.path: entries.nbytes},
    )


def _fields_of(record: dict[str, Any]) -> str:
    """The forms in which an item may have leaked: whole, by field, and as a quiz with labelled choices."""
    fields = list(_leaves(record))
    question = str(record.get("question") or max(fields, key=len, default=""))
    quizzes = (
        " ".join([question, *(f"{label} {choice}" for label, choice in zip(labels, choices, strict=False))])
        for choices in _choices(record)
        for labels in _LABELS
    )
    return _BETWEEN_FIELDS.join([values_of(record), *fields, *quizzes]) if fields else ""


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _leaves(part)


def _choices(record: dict[str, Any]) -> Iterator[list[Any]]:
    """Lists of plain values or of objects with a text, and fields such as A to D or option1 and option2."""
    if len(columns := [value for key, value in record.items() if _CHOICE.fullmatch(str(key))]) > 1:
        yield columns
    for value in record.values():
        if isinstance(value, dict):
            yield from _choices(value)
        elif isinstance(value, list) and len(value) > 1:
            yield [each.get("text", "") if isinstance(each, dict) else each for each in value]


def _index(batches: Iterator[list[bytes]], shortest: int) -> _Index:
    grams, starts, too_short = [np.empty(0, np.uint64)], [np.empty(0, np.uint64)], 0
    for items in batches:
        fields = [item.split(_BETWEEN_FIELDS.encode()) for item in items]
        own = words(folded([text for each in fields for text in each]), punctuation=False)
        longest = np.maximum.reduceat(own.counts, np.cumsum([0, *map(len, fields)])[:-1])
        too_short += int((longest < shortest).sum())
        grams.append(np.unique(ngrams(own, NGRAM).values))
        for size in range(shortest, NGRAM):
            for found, of in ((grams, ngrams(own, size)), (starts, ngrams(own, SHORTEST))):
                found.append(of.values[of.borders[:-1][own.counts == size]])
    return _Index(np.unique(np.concatenate(grams)), np.unique(np.concatenate(starts)), too_short)


def _task_texts(name: str, task_dir: str, as_text: Callable[[Any], str]) -> Iterator[list[bytes]]:
    """All the text in the records that the task is scored on."""
    for task in _load_tasks(name, task_dir):
        texts = [replace_surrogates(as_text(dict(record))).encode() for record in task.eval_docs]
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
