"""The curate stage's jobs and folders for one corpus.

data/benchmarks/<files and tasks>/
data/signatures/<source, reading and rules>/
data/matches/<its signatures and the earlier corpora's>/
data/drops/<the same, and the similarity>/
"""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from blocks.job import JobSpec
from jobs.contract import curation as contract
from jobs.contract.curation import (
    KEYS_A_RANGE,
    REASONS,
    Benchmarks,
    Confirmed,
    Scanned,
    Written,
    is_small_join,
    shard_file,
)
from jobs.contract.fingerprints import fingerprint
from jobs.contract.shards import Drops, Rewriting
from tasks.data.arrays import Inputs, array_work, as_inputs, job_needs
from tasks.data.identity import reading_identity, reading_of
from tasks.data.origins import origins
from tasks.data.quality import QualityPlan, Ranked
from tasks.lineage.past import data_rules
from tasks.runtime.context import Context
from tasks.runtime.run import Run
from tasks.runtime.work import Work

VERSION = 1
"""Of the hashes and rules. Signatures of different versions must never meet."""


class Curated(NamedTuple):
    """A corpus's shards, in order."""

    names: list[str]
    scanned: list[Scanned]
    confirmed: list[Confirmed]
    """With the final drop lists."""
    ranked: Ranked | None = None

    def removed(self, shard: int) -> dict[str, int]:
        """By reason."""
        confirmed, rules = self.confirmed[shard], self.scanned[shard].rules
        later = {"exact": confirmed.exact, "near": confirmed.near, "quality": confirmed.low_quality}
        return {reason: sum(rules.get(reason, {}).values()) + later.get(reason, 0) for reason in REASONS}

    def drops(self) -> dict[int, Drops]:
        return {
            n: each.drops.model_copy(update={"removed": self.removed(n)})
            for n, each in enumerate(self.confirmed)
        }


class CurationPlan:
    def __init__(self, run: Run, corpus: str) -> None:
        self._run, self.corpus, self._origins = run, corpus, origins(run, corpus)
        self._data = run.settings.data.by_corpus()[corpus]
        assert self._data.curate
        assert self._origins.criteria
        self.settings, self.criteria = self._data.curate, self._origins.criteria.record
        self.shards = self._origins.shards

    @cached_property
    def compared(self) -> list["CurationPlan"]:
        """The corpora that it is deduplicated against, with itself last."""
        names = [name for name, data in self._run.settings.data.by_corpus().items() if data.curate]
        earlier = names[: names.index(self.corpus)] if self.settings.dedup != "none" else []
        return [*(curation_plan(self._run, name) for name in earlier), self]

    @cached_property
    def identity(self) -> str:
        """The fingerprint of what is dropped. No later corpus has a part in it."""
        return self.quality.identity if self.quality else self._confirmed_identity

    @cached_property
    def quality(self) -> QualityPlan | None:
        if not (settings := self.settings.quality):
            return None
        needs, reading = self._needs(range(len(self.shards)), cores=4), reading_of(self._data)
        return QualityPlan(
            self._run, settings, self.criteria, self._confirmed_identity, needs, reading, self.rewriting
        )

    @property
    def rewriting(self) -> Rewriting:
        settings, sources = self.settings, self.criteria.filter_files
        files = {
            own[1]: sources.get(own[1], "") for own in settings.own_functions if own[0] in settings.redact
        }
        return Rewriting(filters=settings.filters, redact=settings.redact, files=files)

    @cached_property
    def scan_identity(self) -> str:
        settings, files = self.settings, self.criteria.filter_files
        # A filter's text counts, and not where its file lies.
        sources = {own[0]: [files.get(own[1]), own[2]] for own in settings.own_functions}
        filters = [sources.get(name, name) for name in settings.filters]
        redact = [sources[name] for name in settings.redact if name in sources] + settings.redacted_kinds
        domains = [sorted(self.criteria.domains), self.criteria.domain_files, self._data.needed_url_field]
        more = [redact, domains] * bool(redact or settings.block_domains)
        hashing = settings.dedup == "near" and settings.minhash.model_dump(exclude={"similarity"})
        text = [self._origins.source, reading_identity(self._data)]
        return fingerprint(VERSION, text, settings.dedup, hashing, filters, self._benchmarks_identity, *more)

    def scan(self, ctx: Context, texts: Inputs) -> list[Scanned]:
        """Index the benchmarks, if there are any, and then filter and sign each shard's documents."""
        benchmarks = None
        if work := self.benchmarks_work():
            [benchmarks] = ctx.execute(work)
            self._run.once(("benchmarks told", work.folder), lambda: _tell_of_short_items(ctx, benchmarks))
        return ctx.execute(self.scan_work(texts, benchmarks))

    def confirm(
        self, ctx: Context, texts: Inputs, scanned: list[Scanned], earlier: list[Scanned]
    ) -> list[Confirmed]:
        """Match its keys with each other and the `earlier` corpora's, and write each shard's drop list."""
        keys = sum(shard.keys for shard in earlier + scanned)
        match = self._matching(-(-keys // KEYS_A_RANGE))
        match.is_small = is_small_join(keys, len(scanned)) and not self._run.dry
        if keys and not match.is_small and len(self.confirmed()) < len(scanned):
            ctx.execute(self.match_work(match))
        return ctx.execute(self.confirm_work(texts, scanned, match))

    def unfinished(self) -> set[int]:
        """The shards whose text it still needs."""
        done = self._run.intact(self._run.recorded(self.scan_work({}, None))).keys() & self.confirmed().keys()
        return set(range(len(self.shards))) - (done & self.quality.scored() if self.quality else done)

    def confirmed(self) -> dict[int, Confirmed]:
        return self._run.intact(self._run.recorded(self.confirm_work({}, [], self._matching(0))))

    def benchmarks_work(self) -> Work[Benchmarks] | None:
        if not self.settings.decontaminate:
            return None
        folder, task_dir = (
            f"{self._run.data_dir}/benchmarks/{self._benchmarks_identity}",
            self.settings.task_dir,
        )
        request = contract.BenchmarkRequest(
            files=as_inputs(self.criteria.benchmarks),
            tasks=self.criteria.tasks,
            task_dir=task_dir and self._run.cluster.locate(task_dir),
            path=shard_file(folder, 0, "ngrams"),
            by_field=bool(data_rules(self._run)),
        )
        return Work(
            JobSpec.module("jobs.data.curation.benchmarks", request, needs_internet=bool(request.tasks)),
            folder,
            Benchmarks,
            lambda _: Benchmarks(file_sizes={request.path: 0}),
            inputs=lambda _: [file.path for file in request.files],
        )

    def scan_work(self, texts: Inputs, benchmarks: Benchmarks | None) -> Work[Scanned]:
        return array_work(
            self._needs(range(len(self.shards)), cores=4),
            "jobs.data.curation.scan",
            lambda numbers: contract.ScanRequest(
                shards={number: texts[number] for number in numbers},
                folder=self._scans.folder,
                reading=reading_of(self._data).model_copy(update={"url_field": self._data.needed_url_field}),
                settings=self.settings,
                filter_files=self.criteria.filter_files,
                benchmarks=benchmarks,
                domains=self.criteria.domains,
                domain_files=as_inputs(self.criteria.domain_files),
            ),
            self._scans.folder,
            Scanned,
            lambda _: Scanned(documents=1, keys=1),
            inputs=lambda number: [file.path for file in texts[number]],
        )

    def match_work(self, request: contract.MatchRequest) -> Work[Written]:
        return array_work(
            self._needs(range(request.ranges), cores=4),
            "jobs.data.curation.match",
            lambda _: request,
            request.folder,
            Written,
            lambda _: Written(),
        )

    def confirm_work(
        self, texts: Inputs, scanned: list[Scanned], match: contract.MatchRequest
    ) -> Work[Confirmed]:
        folder = f"{self._run.data_dir}/drops/{self._confirmed_identity}"
        return array_work(
            self._needs(range(len(self.shards))),
            "jobs.data.curation.confirm",
            lambda numbers: contract.ConfirmRequest(
                shards={number: texts[number] for number in numbers},
                documents={number: scanned[number].documents for number in numbers},
                match=match,
                folder=folder,
                reading=reading_of(self._data),
                settings=self.settings,
                filter_files=self.rewriting.files,
            ),
            folder,
            Confirmed,
            lambda n: Confirmed(
                drops=Drops(path=shard_file(folder, n, "drops"), digest="<digest>", documents=1)
            ),
            inputs=lambda number: [file.path for file in texts[number]],
        )

    @property
    def _scans(self) -> contract.ScanFolder:
        return contract.ScanFolder(
            folder=f"{self._run.data_dir}/signatures/{self.scan_identity}", shards=len(self.shards)
        )

    @property
    def _benchmarks_identity(self) -> str:
        criteria, by_field = self.criteria, bool(self.settings.decontaminate and data_rules(self._run))
        return fingerprint(
            VERSION, criteria.benchmarks, criteria.tasks, criteria.task_files, *["by field"] * by_field
        )

    @property
    def _confirmed_identity(self) -> str:
        return fingerprint(self._matches_identity, self.settings.dedup == "near" and self.settings.minhash)

    @property
    def _matches_identity(self) -> str:
        return fingerprint([each.scan_identity for each in self.compared])

    def _matching(self, ranges: int) -> contract.MatchRequest:
        folder = f"{self._run.data_dir}/matches/{fingerprint(self._matches_identity, ranges)}"
        return contract.MatchRequest(
            scans=[each._scans for each in self.compared], ranges=ranges, folder=folder
        )

    def _needs(self, elements: Iterable[int], cores: int = 0) -> JobSpec:
        return job_needs(self._run, self._origins.listing.record.files, elements, cores)


def _tell_of_short_items(ctx: Context, benchmarks: Benchmarks) -> None:
    ctx.outputs(short_benchmark_items=sum(benchmarks.too_short))
    for name, count in zip(benchmarks.names, benchmarks.too_short, strict=False):
        if count:
            ctx.report.note(f"Items of {name} that are too short to find, with under 8 words: {count:,}.")


def curation_plan(run: Run, corpus: str) -> CurationPlan:
    return run.once(("curation", corpus), lambda: CurationPlan(run, corpus))
