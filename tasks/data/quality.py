"""The jobs and folders that keep a corpus's best documents.

data/classifiers/<the model, or the examples and the corpus>/
data/scores/<that classifier and the corpus>/
data/drops/<the same, and the share>/
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from blocks.job import JobSpec
from jobs.contract import quality as contract
from jobs.contract.curate_settings import QualitySettings
from jobs.contract.curation import Confirmed, shard_file
from jobs.contract.data import ReadingSettings
from jobs.contract.fingerprints import fingerprint
from jobs.contract.quality import Classifier, CuratedShard, Cut, Scored
from jobs.contract.shards import Rewriting
from tasks.data.arrays import Inputs, array_work, as_inputs
from tasks.data.criteria import Criteria
from tasks.runtime.context import Context
from tasks.runtime.model_resources import on_gpus, with_memory
from tasks.runtime.run import Run
from tasks.runtime.work import Work

_VERSION = 1
"""Of the trained classifier's features."""
_SAMPLED_SHARDS = 64
_PROGRAMS = "jobs.data.curation.quality"
_USUAL_MODEL_BYTES = 2e9


class Ranked(NamedTuple):
    classifier: Classifier
    cut: Cut


@dataclass(frozen=True)
class QualityPlan:
    run: Run
    settings: QualitySettings
    criteria: Criteria
    corpus: str
    """The fingerprint of the documents that are ranked."""
    needs: JobSpec
    """Those of a job with an element for each shard."""
    reading: ReadingSettings
    rewriting: Rewriting

    @cached_property
    def identity(self) -> str:
        return fingerprint(self._scores_identity, self.settings.keep)

    def rank(
        self, ctx: Context, texts: Inputs, confirmed: list[Confirmed], redacted_kinds: list[str]
    ) -> Ranked:
        shards = {n: CuratedShard(inputs=texts[n], drops=each.drops) for n, each in enumerate(confirmed)}
        classifier = self._classifier(ctx, shards)
        scoring = self._score_work(
            shards, classifier, replace(self.needs, **self._scoring_needs(ctx, classifier))
        )
        filled = [each for each in ctx.execute(scoring) if each.documents] or [Scored()]
        request = contract.CutRequest(
            confirmed=confirmed,
            scores=scoring.folder,
            score_range=(min(each.lowest for each in filled), max(each.highest for each in filled)),
            keep=self.settings.keep,
            redacted_kinds=redacted_kinds,
            folder=f"{self.run.data_dir}/drops/{self.identity}",
        )
        job = JobSpec.module(f"{_PROGRAMS}.cut", request)
        return Ranked(
            classifier, ctx.execute(Work(job, request.folder, Cut, lambda _: Cut(shards=confirmed)))[0]
        )

    def scored(self) -> set[int]:
        """The shards whose text it no longer needs."""
        return set(self.run.intact(self.run.recorded(self._score_work({}, Classifier(path=""), self.needs))))

    def _classifier(self, ctx: Context, shards: dict[int, CuratedShard]) -> Classifier:
        if files := self.criteria.model_files:
            sizes = {file.location: file.size or 0 for file in files}
            if self.criteria.has_fasttext_model:
                return Classifier(kind="fasttext", path=files[0].location, file_sizes=sizes)
            return Classifier(
                kind="transformers", path=self.run.cluster.locate(self.settings.model), file_sizes=sizes
            )
        folder = f"{self.run.data_dir}/classifiers/{self._classifier_identity}"
        path = shard_file(folder, 0, "model")
        if self.settings.model:
            fetch = contract.FetchClassifierRequest(hub_id=self.settings.model, folder=path)
            job = JobSpec.module(f"{_PROGRAMS}.fetch", fetch, needs_internet=True)
            return ctx.execute(
                Work(job, folder, Classifier, lambda _: Classifier(kind="transformers", path=path))
            )[0]
        request = contract.TrainClassifierRequest(
            shards={n: shards[n] for n in range(0, len(shards), -(-len(shards) // _SAMPLED_SHARDS))},
            reading=self.reading,
            rewriting=self.rewriting,
            good=as_inputs(self.criteria.good),
            path=path,
        )
        read = [
            file.path
            for file in (*request.good, *(f for each in request.shards.values() for f in each.inputs))
        ]
        job = JobSpec.module(f"{_PROGRAMS}.train", request)
        return ctx.execute(Work(job, folder, Classifier, lambda _: Classifier(path=path), lambda _: read))[0]

    def _scoring_needs(self, ctx: Context, classifier: Classifier) -> dict[str, Any]:
        size = sum(classifier.file_sizes.values())
        if classifier.kind == "transformers":
            return on_gpus(ctx, min(1, ctx.resources().gpus_per_node), max(size, _USUAL_MODEL_BYTES))
        return {"resources": self.needs.resources.overridden_by(with_memory(ctx, size))}

    def _score_work(
        self, shards: dict[int, CuratedShard], classifier: Classifier, needs: JobSpec
    ) -> Work[Scored]:
        folder = f"{self.run.data_dir}/scores/{self._scores_identity}"
        return array_work(
            needs,
            f"{_PROGRAMS}.score",
            lambda numbers: contract.ScoreRequest(
                shards={number: shards[number] for number in numbers},
                reading=self.reading,
                rewriting=self.rewriting,
                classifier=classifier,
                label=self.settings.label,
                folder=folder,
            ),
            folder,
            Scored,
            lambda _: Scored(documents=1),
            inputs=lambda number: [file.path for file in shards[number].inputs],
        )

    @property
    def _classifier_identity(self) -> str:
        if self.settings.model:
            return fingerprint(self.criteria.model_files or self.settings.model)
        return fingerprint(_VERSION, self.criteria.good, self.corpus)

    @property
    def _scores_identity(self) -> str:
        return fingerprint(self._classifier_identity, self.settings.label, self.corpus)
