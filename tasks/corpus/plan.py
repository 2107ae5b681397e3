"""The data stages' jobs and folders, and which shards still need each of them.

data/downloads/<source>/            archives
data/texts/<source>/                what they hold
data/tokenizers/<tokenizer>/files/
data/tokens/<tokenizer and reading>/<source>/
"""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

from pydantic import BaseModel, SecretStr

from blocks.job import JobSpec, Resources
from jobs.contract import shards as contract
from jobs.contract.data import ReadingSettings
from jobs.contract.records import R, fingerprint
from jobs.contract.shards import Input, ShardFiles, ShardRequest, SourceFile, StoredTokenizer, TokenizedShard
from tasks.corpus.identity import reading_identity
from tasks.corpus.origins import origins
from tasks.corpus.sources import SAMPLE, addresses, divide, hub_revision, is_local, kind_of, whole_addresses
from tasks.runtime.run import Run
from tasks.runtime.work import Work

Inputs = dict[int, list[Input]]
"""The files of each shard that has work left."""

PACKED = re.compile(r"[.](zstd?|gz|gzip|bz2|xz|zip)$", re.IGNORECASE)
_TRAINING_FILES = 4096
_LARGE_SOURCE = 1_000_000_000


class DataPlan:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._data = run.settings.data
        self.origins = origins(run)
        self.shards = divide(self.origins.listing.record)
        self.source = fingerprint(self.origins.listing.record.files)
        self.downloads_folder = f"{run.data_dir}/downloads/{self.source}"
        self.texts_folder = f"{run.data_dir}/texts/{self.source}"

    @cached_property
    def tokenizer(self) -> StoredTokenizer | None:
        """The tokenizer, if it has been stored."""
        return self._intact(self.tokenizer_work({})).get(0)

    @cached_property
    def untokenized(self) -> list[int]:
        """The shards for which earlier stages have anything to do."""
        tokens_are_wanted = self._run.settings.last_stage not in ("download", "extract")
        done = self.finished_tokens(self.tokenizer) if self.tokenizer and tokens_are_wanted else {}
        return [number for number in range(len(self.shards)) if number not in done]

    @cached_property
    def extracted(self) -> Inputs:
        """Those of the untokenized shards whose extracted files are there."""
        found = self._intact(self.extract_work(self.archives(self.untokenized)))
        return {number: record.files for number, record in found.items()}

    @property
    def unread(self) -> list[int]:
        """The shards whose own files are still needed."""
        return [number for number in self.untokenized if number not in self.extracted]

    def fetched(self, number: int) -> list[contract.Download]:
        """Where the shard's files go, apart from those that are on the cluster already."""
        shard = self.shards[number]
        return [
            contract.Download(source=self._with_hash(file), path=self._download_path(number, place, file))
            for place, file in enumerate(shard.files)
            if not is_local(file.location)
        ]

    def archives(self, numbers: Iterable[int]) -> Inputs:
        return {
            number: [
                Input(
                    path=file.location
                    if is_local(file.location)
                    else self._download_path(number, place, file),
                    label=file.location,
                )
                for place, file in enumerate(self.shards[number].files)
            ]
            for number in numbers
        }

    def download_work(self, numbers: Iterable[int]) -> Work[ShardFiles]:
        wanted = {number: files for number in numbers if (files := self.fetched(number))}
        paths = {number: files[0].path for number, files in wanted.items()}
        if kind_of(self._data) == SAMPLE:
            job = self._job("sample", contract.SampleRequest(paths=paths, parts=len(self.shards)), wanted)
        elif kind_of(self._data) == "hub":
            revision = self.shards[0].files[0].version or hub_revision(self._data)
            request = contract.HubRequest(
                address=addresses(self._data)[0],
                hub=self._data.hub.model_copy(update={"revision": revision}),
                text_field=self._data.text_field,
                shards=wanted,
            )
            job = self._job("hub", request, wanted, needs_internet=True)
        else:
            whole = whole_addresses(self._run)
            secrets = {contract.SECRET_ADDRESSES: SecretStr(json.dumps(whole))} if whole else {}
            ranges = contract.DownloadRequest(shards=wanted, connections=self._data.connections)
            job = self._job("download", ranges, wanted, needs_internet=True, secrets=secrets)
        archives = self.archives(wanted)
        return Work(
            job, self.downloads_folder, ShardFiles, lambda n: ShardFiles(files=archives[n]), intermediate=True
        )

    def extract_work(self, archives: Inputs) -> Work[ShardFiles]:
        packed = {
            n: files for n, files in archives.items() if any(PACKED.search(file.label) for file in files)
        }
        folder = self.texts_folder
        request = contract.ExtractRequest(
            shards=packed, folder=folder, max_bad_records=self._data.max_bad_records
        )
        return Work(
            self._job("extract", request, packed, cores=2),
            folder,
            ShardFiles,
            lambda number: ShardFiles(
                files=[Input(path=f"{folder}/<text of shard {number}>", label="<text>")]
            ),
            inputs=lambda number: [file.path for file in packed[number]],
            intermediate=True,
        )

    def tokenizer_work(self, texts: Inputs) -> Work[StoredTokenizer]:
        source = self.origins.tokenizer.record
        trained_on = [self.source, reading_identity(self._data)] if source.vocab_size else []
        name = fingerprint(source.identity, self._data.eod_token, *trained_on)
        folder = f"{self._run.data_dir}/tokenizers/{name}"
        inputs = [file for files in texts.values() for file in files] if source.vocab_size else []
        request = contract.TokenizerRequest(
            folder=f"{folder}/files",
            files=source.files,
            hub_id=source.hub_id,
            vocab_size=source.vocab_size,
            eod_token=self._data.eod_token,
            inputs=inputs[:: len(inputs) // _TRAINING_FILES + 1],
            reading=self._reading,
        )
        cores = 4 if source.vocab_size else 0
        preview = StoredTokenizer(
            folder=request.folder, digest="<digest>", vocab_size=source.vocab_size or 50257, eod_id=0
        )
        return Work(
            self._job("vocabulary", request, [0], cores, needs_internet=bool(source.hub_id)),
            folder,
            StoredTokenizer,
            lambda _: preview,
            inputs=lambda _: [file.path for file in request.inputs],
        )

    def tokens_work(self, tokenizer: StoredTokenizer, texts: Inputs) -> Work[TokenizedShard]:
        folder = f"{self._tokens_root(tokenizer)}/{self.source}"
        inputs = self.archives(range(len(self.shards))) | texts
        requests = {
            number: ShardRequest(
                key=fingerprint(shard.files),
                inputs=[] if shard.tokenized else inputs[number],
                prefix=inputs[number][0].path.removesuffix(".bin")
                if shard.tokenized
                else f"{folder}/{number:05d}",
                may_be_empty=True,
            )
            for number, shard in enumerate(self.shards)
        }
        request = contract.TokenizeRequest(shards=requests, tokenizer=tokenizer, reading=self._reading)
        placeholder = contract.Counts(documents=1, tokens=10**9)
        return Work(
            self._job("tokenize", request, requests, cores=4),
            folder,
            TokenizedShard,
            lambda number: TokenizedShard(prefix=requests[number].prefix, counts=placeholder),
            inputs=lambda number: [file.path for file in inputs[number]],
            # Converting and exporting read no tokens, so they go on after those have been removed.
            intermediate=not any(map(self._run.selected, ("tokenize", "train", "evaluate"))),
        )

    def finished_tokens(self, tokenizer: StoredTokenizer) -> dict[int, TokenizedShard]:
        """Also those made for another listing, so that a mended or added file doesn't redo the rest."""
        work = self.tokens_work(tokenizer, {})
        found = self._run.recorded(work) if work.intermediate else self._intact(work)
        lacking = {fingerprint(shard.files): n for n, shard in enumerate(self.shards) if n not in found}
        root, files = self._tokens_root(tokenizer), self._run.files
        for other in sorted(files.list(root).keys() - {self.source}) if lacking else ():
            folder = replace(work, folder=f"{root}/{other}").records_folder
            for name in files.list(folder):
                record = (
                    self._run.read(f"{folder}/{name}", TokenizedShard) if name.endswith(".json") else None
                )
                if record and record.key in lacking and all(map(files.stat, record.paths())):
                    found[lacking.pop(record.key)] = record
        return found

    def _tokens_root(self, tokenizer: StoredTokenizer) -> str:
        return f"{self._run.data_dir}/tokens/{fingerprint(tokenizer.digest, reading_identity(self._data))}"

    @property
    def _reading(self) -> ReadingSettings:
        return ReadingSettings(**self._data.model_dump(include=set(ReadingSettings.model_fields)))

    def _intact(self, work: Work[R]) -> dict[int, R]:
        return self._run.intact(self._run.recorded(work))

    def _with_hash(self, file: SourceFile) -> SourceFile:
        return file.model_copy(update={"sha256": self._data.sha256.get(file.name, file.sha256)})

    def _download_path(self, number: int, place: int, file: SourceFile) -> str:
        shard = self.shards[number]
        count = f"{place}-" if len(shard.files) > 1 and not shard.tokenized else ""
        name = re.sub(r"[^\w.-]", "_", file.name, flags=re.ASCII)[-100:]
        return f"{self.downloads_folder}/{number:05d}/{count}{name}"

    def _job(
        self, program: str, request: BaseModel, elements: Iterable[int], cores: int = 0, **options: Any
    ) -> JobSpec:
        """Only a large source asks for cores, so that a small one runs on the smallest node."""
        sizes = [file.size for file in self.origins.listing.record.files]
        large = None in sizes or sum(filter(None, sizes)) > _LARGE_SOURCE
        resources = Resources(cpus=cores) if large and cores and not self._run.cluster.cpus else Resources()
        return JobSpec.module(
            f"jobs.corpus.{program}", request, elements=tuple(elements), resources=resources, **options
        )
