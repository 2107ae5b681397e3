"""The held-out sequences that a run validates on. No batch size, layout or seed changes them."""

import math
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from jobs.contract.mixture import shares_after
from jobs.contract.train import TrainJob
from jobs.train.data.batches import as_rows
from jobs.train.data.chat_rows import IGNORED
from jobs.train.data.sequences import open_corpora, open_sequences

_SEED = 0


class ValidationSet:
    """By corpus. A single source has the empty name. It is false if no data is held out."""

    def __init__(self, job: TrainJob, first_step: int) -> None:
        if job.recipe.validation_batch_tokens:
            job = job.model_copy(update={"settings": job.settings.model_copy(update={"seed": _SEED})})
        self._job = job
        if job.corpus.parts:
            self.sequences = open_corpora(job, "validation")
        else:
            self.sequences = {"": found} if (found := open_sequences(job, "validation")) else {}
        recipe = job.recipe
        # Random tokens have no loss worth comparing, and no end.
        most = (
            recipe.validation_sequences
            if job.corpus.prefixes
            else recipe.validation_batches * recipe.global_batch_size
        )
        self.counts = {name: min(each.size, most) for name, each in self.sequences.items()}
        # By the run's first weights, so that losses stay comparable through all phases.
        shares = shares_after(job.phases, first_step) if job.corpus.parts else {}
        weights = {name: float(shares[name]) for name in self.counts if name in shares}
        self._weights = weights or dict.fromkeys(self.counts, 1.0)

    def __bool__(self) -> bool:
        return bool(self.sequences)

    def mean(self, by_corpus: dict[str, float]) -> float:
        weights = self._weights
        return sum(by_corpus[name] * weight for name, weight in weights.items()) / sum(weights.values())

    def labels(self, corpus: str) -> int:
        """How many of the corpus's tokens have a loss."""
        if self._job.corpus.shard_rows:
            return sum(map(len, self._scored(corpus)))
        return self.counts[corpus] * self._job.recipe.model.context

    def bits_per_byte(self, loss: float) -> float | None:
        """The same loss in a unit that doesn't depend on the tokenizer. None for data that has none."""
        return loss / math.log(2) / self._bytes_a_token if self._bytes_a_token else None

    @cached_property
    def _bytes_a_token(self) -> float:
        corpus = self._job.corpus
        path = Path(corpus.tokenizer_dir, "tokenizer.json")
        if not (corpus.prefixes and corpus.tokenizer_dir and path.exists() and find_spec("tokenizers")):
            return 0
        # Only here, since an engine's own image may lack tokenizers.
        from jobs.data.text_size import TextSize

        size = TextSize(path.read_text("utf-8"))
        scored = {name: self._scored(name) for name in self._weights}
        return self.mean({n: size.of(own) / sum(map(len, own)) for n, own in scored.items()})

    def _scored(self, corpus: str) -> list[np.ndarray]:
        labels = (as_rows(self.sequences[corpus][number])[1] for number in range(self.counts[corpus]))
        return [each[each != IGNORED] for each in labels]
