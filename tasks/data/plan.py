"""The data stages' jobs and folders, and which shards still need each of them.

data/downloads/<source>/            archives
data/texts/<source>/                what they hold
data/tokenizers/<tokenizer>/files/
data/tokens/<tokenizer and reading>/<source>[-<curation>]/
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from pydantic import BaseModel, SecretStr

from blocks.job import JobSpec
from jobs.contract import shards as contract
from jobs.contract.alignment import ANSWER_CHECK, answer_tokens
from jobs.contract.fingerprints import fingerprint
from jobs.contract.records import R
from jobs.contract.shards import (
    Drops,
    Input,
    Rewriting,
    ShardFiles,
    ShardRequest,
    SourceFile,
    StoredTokenizer,
    TokenizedShard,
    TokenizerRequest,
)
from jobs.contract.tokenizer_files import CHATML_TOKENS, PUBLISHED_START
from tasks.data.arrays import Inputs, array_work, job_needs
from tasks.data.curation import curation_plan
from tasks.data.identity import reading_identity, reading_of
from tasks.data.lineage import inherited_tokenizer, lineage
from tasks.data.origins import origins, tokenizer_origin
from tasks.data.sources import SAMPLE, addresses, hub_revision, is_local, kind_of, whole_addresses
from tasks.data.tokenizer import TokenizerSource, chat_template, given_template
from tasks.lineage.base_model import base_model, training_context
from tasks.lineage.past import data_rules
from tasks.runtime.ledger import read_whole
from tasks.runtime.run import Run
from tasks.runtime.work import Work

Tokens = dict[int, TokenizedShard]

PACKED = re.compile(r"[.](zstd?|gz|gzip|bz2|xz|zip)$", re.IGNORECASE)
_MOST_SECRET_BYTES = 100_000
"""Linux allows a variable 128 KiB."""
_CONTAINER = re.compile(
    r"[.](warc|wet|wat|arc|mbox|pdf|ps|rtf|tar|tgz|cpio|csv|tsv)([.](zstd?|gz|gzip|bz2|xz|zip))*$",
    re.IGNORECASE,
)
"""The names of files that a record without `format_checked` may have taken for plain text."""
_TRAINING_FILES = 4096


class DataPlan:
    """Of one corpus. A single source has the empty name."""

    def __init__(self, run: Run, corpus: str = "") -> None:
        self._run, self.name, self.data = run, corpus, run.settings.data.by_corpus()[corpus]
        self.origins = origins(run, corpus)
        self.curation = curation_plan(run, corpus) if self.data.curate else None
        self.shards, self.source = self.origins.shards, self.origins.source
        self.inherited = inherited_tokenizer(run, self.origins.tokenizer.record)
        self.downloads_folder = f"{run.data_dir}/downloads/{self.source}"
        self.texts_folder = f"{run.data_dir}/texts/{self.source}"

    @cached_property
    def tokenizer(self) -> StoredTokenizer | None:
        """The tokenizer, if it has been stored."""
        return self.inherited or self._intact(tokenizer_work(self._run, {})).get(0)

    @cached_property
    def untokenized(self) -> list[int]:
        """The shards for which earlier stages have anything to do."""
        last, numbers = self._run.settings.last_stage, range(len(self.shards))
        tokens_are_wanted = last not in ("download", "extract", "curate")
        done = set(self.finished_tokens(self.tokenizer)[0] if self.tokenizer and tokens_are_wanted else ())
        if self.curation and self._run.selected("curate"):
            done = (set(numbers) if last == "curate" else done) - self.curation.unfinished()
        return [number for number in numbers if number not in done]

    @cached_property
    def extracted(self) -> Inputs:
        """Return the extracted files of the untokenized shards that still have them."""
        found = self._intact(self.extract_work(self.archives(self.untokenized)))
        return {number: record.files for number, record in found.items()}

    @property
    def unread(self) -> list[int]:
        """The shards whose own files are still needed."""
        return [number for number in self.untokenized if number not in self.extracted]

    def fetched(self, number: int) -> list[contract.Download]:
        """Return where the shard's files go, apart from those that are on the cluster already."""
        shard = self.shards[number]
        return [
            contract.Download(source=self._with_hash(file), path=self._download_path(number, place, file))
            for place, file in enumerate(shard.files)
            if not is_local(file.location)
        ]

    def archives(self, numbers: Iterable[int]) -> Inputs:
        return {
            number: [
                Input(path=file.location, label=file.location, size=file.size, version=file.version)
                if is_local(file.location)
                else Input(path=self._download_path(number, place, file), label=file.location)
                for place, file in enumerate(self.shards[number].files)
            ]
            for number in numbers
        }

    def download_work(self, numbers: Iterable[int]) -> Work[ShardFiles]:
        wanted = [n for n in numbers if not all(is_local(file.location) for file in self.shards[n].files)]
        program = kind if (kind := kind_of(self.data)) in (SAMPLE, "hub") else "download"
        work = array_work(
            self._needs(wanted, needs_internet=kind != SAMPLE),
            f"jobs.data.{program}",
            self._download_request,
            self.downloads_folder,
            ShardFiles,
            lambda number: ShardFiles(files=self.archives([number])[number]),
            intermediate=True,
        )
        return (
            replace(work, narrow=partial(self._with_addresses, work.job_for))
            if program == "download"
            else work
        )

    def extract_work(self, archives: Inputs) -> Work[ShardFiles]:
        packed = [n for n, files in archives.items() if any(PACKED.search(file.label) for file in files)]
        folder, most_bad = self.texts_folder, self.data.max_bad_records
        return array_work(
            self._needs(packed, cores=2),
            "jobs.data.extract",
            lambda numbers: contract.ExtractRequest(
                shards={n: archives[n] for n in numbers}, folder=folder, max_bad_records=most_bad
            ),
            folder,
            ShardFiles,
            lambda n: ShardFiles(files=[Input(path=f"{folder}/<text of shard {n}>", label="<text>")]),
            inputs=lambda number: [file.path for file in archives[number]],
            intermediate=True,
        )

    def tokens_work(
        self, tokenizer: StoredTokenizer, texts: Inputs, drops: dict[int, Drops] | None = None
    ) -> Work[TokenizedShard]:
        folder = self._tokens_folder(tokenizer)

        def shard(number: int) -> ShardRequest:
            key, files = self._key(number), texts.get(number) or self.archives([number])[number]
            if self.shards[number].tokenized:
                prefix = files[0].path.removesuffix(".bin")
                return ShardRequest(key=key, inputs=[], prefix=prefix, own_files=files)
            return ShardRequest(
                key=key,
                inputs=files,
                prefix=f"{folder}/{number:05d}",
                may_be_empty=True,
                drops=drops[number] if drops else None,
                rewriting=self.curation.rewriting if self.curation else Rewriting(),
                sources=self.archives([number])[number],
            )

        placeholder = contract.Counts(documents=1, tokens=10**9)
        return array_work(
            self._needs(range(len(self.shards)), cores=4),
            "jobs.data.tokenize",
            lambda numbers: contract.TokenizeRequest(
                shards={n: shard(n) for n in numbers},
                tokenizer=tokenizer,
                reading=reading_of(self.data),
                **self._packing(tokenizer),
            ),
            folder,
            TokenizedShard,
            lambda number: TokenizedShard(prefix=shard(number).prefix, counts=placeholder),
            inputs=lambda number: [file.path for file in shard(number).inputs or shard(number).own_files],
            # Converting and exporting read no tokens, so they go on after those have been removed.
            intermediate=not any(map(self._run.selected, ("tokenize", "train", "evaluate"))),
        )

    def finished_tokens(self, tokenizer: StoredTokenizer) -> tuple[Tokens, Tokens]:
        """The shards that are done, and the records that their folder should have and hasn't.

        Those made for another listing count too, so that a fixed or added file doesn't redo the rest.
        """
        work = self.tokens_work(tokenizer, {})
        own = self._run.recorded(work)
        sized = {number: record.sized(tokenizer.vocab_size) for number, record in own.items()}
        found = sized if work.intermediate else self._run.intact(sized)
        found = found | self._made_for_others(tokenizer, work, set(work.job.elements) - found.keys())
        return found, {n: record for n, record in (sized | found).items() if record is not own.get(n)}

    def fingerprint_of(self, tokens_folder: str) -> str:
        return fingerprint(tokens_folder.removeprefix(self._run.data_dir))

    def _made_for_others(self, tokenizer: StoredTokenizer, work: Work[Any], numbers: set[int]) -> Tokens:
        root, files = self._tokens_root(tokenizer), self._run.files
        folders = {f"{root}/{name}" for name in files.list(root)} - {work.folder} if numbers else ()
        if not folders:
            return {}
        listed = files.list_many([replace(work, folder=each).records_folder for each in sorted(folders)])
        paths = [f"{folder}/{name}" for folder in listed for name in listed[folder] if name.endswith(".json")]
        wanted = {self._key(number): number for number in numbers}
        usable = [
            record.sized(tokenizer.vocab_size)
            for record in read_whole(files, paths, TokenizedShard).values()
            if record.key in wanted and (record.format_checked or wanted[record.key] not in self._containers)
        ]
        return {
            wanted[each.key]: each for each in reversed(self._run.intact(dict(enumerate(usable))).values())
        }

    def _key(self, number: int) -> str:
        key = self.shards[number].key
        return fingerprint(key, self.curation.identity) if self.curation else key

    def _tokens_folder(self, tokenizer: StoredTokenizer) -> str:
        """Containers that may have passed for text are read again, except for a run that trained on them."""
        folder, trained = f"{self._tokens_root(tokenizer)}/{self.source}", lineage(self._run)
        if self.curation:
            return f"{folder}-{self.curation.identity}"
        is_its_own = trained and trained.is_own and trained.corpus.fingerprint == self.fingerprint_of(folder)
        return f"{folder}-checked" if self._containers and not is_its_own else folder

    @cached_property
    def _containers(self) -> set[int]:
        return {
            n for n, shard in enumerate(self.shards) for f in shard.files if _CONTAINER.search(f.location)
        }

    def _download_request(self, numbers: Sequence[int]) -> BaseModel:
        data, wanted = self.data, {number: self.fetched(number) for number in numbers}
        if kind_of(data) == SAMPLE:
            paths = {number: files[0].path for number, files in wanted.items()}
            return contract.SampleRequest(paths=paths, parts=len(self.shards))
        if kind_of(data) == "hub":
            hub = data.hub.model_copy(
                update={"revision": self.shards[0].files[0].version or hub_revision(data)}
            )
            return contract.HubRequest(
                address=addresses(data)[0],
                hub=hub,
                text_field=data.text_field,
                subset_field=data.subset_field,
                url_field=data.needed_url_field,
                format=data.format,
                shards=wanted,
            )
        return contract.DownloadRequest(shards=wanted, connections=data.connections)

    def _with_addresses(self, job_for: Callable[[Sequence[int]], JobSpec], numbers: Sequence[int]) -> JobSpec:
        """The job for as many of the shards as one secret can hold the whole addresses of."""
        known = self._run.once(("whole addresses", self.name), lambda: whole_addresses(self._run, self.data))
        whole: dict[str, str] = {}
        size = count = 0
        for number in numbers:
            entries = filter(None, (known.get(f.location + f.key) for f in self.shards[number].files))
            more = {key: address for key, address in entries if key not in whole}
            if more and (size := size + len(json.dumps(more))) > _MOST_SECRET_BYTES and count:
                break
            whole, count = whole | more, count + 1
        secrets = {contract.SECRET_ADDRESSES: SecretStr(json.dumps(whole))} if whole else {}
        return replace(job_for(numbers[:count]), secrets=secrets)

    def _tokens_root(self, tokenizer: StoredTokenizer) -> str:
        packing = self._packing(tokenizer)
        rules = [version] if packing and (version := data_rules(self._run)) else []
        name = fingerprint(tokenizer.digest, reading_identity(self.data) | packing, *rules)
        return f"{self._run.data_dir}/tokens/{name}"

    def _packing(self, tokenizer: StoredTokenizer) -> dict[str, Any]:
        """What else decides the tokens of chats."""
        if self.data.format == "text":
            return {}
        train, context = self._run.settings.train, training_context(self._run)
        packing = {"chat_template": chat_template(self._run, tokenizer), "context": context}
        if self.data.format != "prompts":
            return packing
        room = context - answer_tokens(train.overrides, context)
        return packing | {"context": room, "needs_answers": ANSWER_CHECK in train.trl.reward}

    def _intact(self, work: Work[R]) -> dict[int, R]:
        return self._run.intact(self._run.recorded(work))

    def _with_hash(self, file: SourceFile) -> SourceFile:
        return file.model_copy(update={"sha256": self.data.sha256.get(file.name, file.sha256)})

    def _download_path(self, number: int, place: int, file: SourceFile) -> str:
        shard = self.shards[number]
        count = f"{place}-" if len(shard.files) > 1 and not shard.tokenized else ""
        name = re.sub(r"[^\w.-]", "_", file.name, flags=re.ASCII)[-100:]
        return f"{self.downloads_folder}/{number:05d}/{count}{name}"

    def _needs(self, elements: Iterable[int], cores: int = 0, needs_internet: bool = False) -> JobSpec:
        return job_needs(self._run, self.origins.listing.record.files, elements, cores, needs_internet)


def data_plans(run: Run) -> list[DataPlan]:
    return [DataPlan(run, name) for name in run.settings.data.by_corpus()]


def tokenizer_work(
    run: Run, texts: dict[str, Inputs], source: TokenizerSource | None = None
) -> Work[StoredTokenizer]:
    """`texts` is by corpus, and is read only to train a tokenizer."""
    data, source = run.settings.data, source or tokenizer_origin(run).record
    corpora = data.by_corpus() if source.vocab_size else {}
    as_published, start_token = bool(run.settings.train.init_from or data.format != "text"), _start_token(run)
    trained_on = [
        part for n, own in corpora.items() for part in (origins(run, n).source, reading_identity(own))
    ]
    more = ["as published"] * as_published + [f"starts with {start_token}"] * bool(start_token)
    special_tokens, chatml = _special_tokens(run), _wants_chatml(run, source)
    more += [f"with {special_tokens}"] * bool(special_tokens) + ["whole"] * bool(
        as_published and data_rules(run)
    )
    more += [source.template_digest] * bool(as_published and source.template_digest)
    curated = [name for name, own in corpora.items() if own.curate and own.curate.redact]
    rewriting = curation_plan(run, curated[0]).rewriting if curated else Rewriting()
    more += (
        [fingerprint(data.curate.redacted_kinds, [*rewriting.files.values()])]
        if curated and data.curate
        else []
    )
    parts = [source.identity, data.eod_token, *trained_on, *more]
    folder = f"{run.data_dir}/tokenizers/{fingerprint(*parts)}"
    # One that was trained without them is used on, or all the data would be tokenized again.
    if chatml := chatml and not (source.vocab_size and run.once(folder, lambda: _is_stored(run, folder))):
        folder = f"{run.data_dir}/tokenizers/{fingerprint(*parts, 'ChatML')}"
    inputs = [(name, file) for name in corpora for files in texts.get(name, {}).values() for file in files]
    inputs = inputs[:: len(inputs) // _TRAINING_FILES + 1]
    request = TokenizerRequest(
        folder=f"{folder}/files",
        files=source.files,
        digests=dict(zip(source.files, source.digests, strict=False)),
        tiktoken_rule=source.tiktoken_rule,
        hub_id=source.hub_id,
        vocab_size=source.vocab_size,
        eod_token=data.eod_token,
        start_token=start_token,
        inputs=[file for _, file in inputs],
        reading=reading_of(data),
        readings={file.path: reading_of(corpora[name]) for name, file in inputs if name},
        redact=rewriting.redact,
        redact_files=rewriting.files,
        as_published=as_published,
        special_tokens=special_tokens,
        chatml=chatml,
    )
    preview = StoredTokenizer(
        folder=request.folder, digest="<digest>", vocab_size=source.vocab_size or 50257, eod_id=0
    )
    needs = job_needs(
        run, (file for n in corpora for file in origins(run, n).listing.record.files), [0], cores=4
    )
    return Work(
        JobSpec.module(
            "jobs.data.vocabulary", request, resources=needs.resources, needs_internet=bool(source.hub_id)
        ),
        folder,
        StoredTokenizer,
        lambda _: preview,
        inputs=lambda _: [file.path for file in request.inputs],
    )


def _is_stored(run: Run, folder: str) -> bool:
    return bool(run.files.stat(f"{folder}/records/0.json"))


def _special_tokens(run: Run) -> list[str]:
    """The user's, and ChatML's where the user's template has them."""
    data = run.settings.data
    template = given_template(run) if data_rules(run) and not run.dry else ""
    return list(dict.fromkeys([*data.special_tokens, *(each for each in CHATML_TOKENS if each in template)]))


def _wants_chatml(run: Run, source: TokenizerSource) -> bool:
    """A trained tokenizer reserves its tokens. Another gets them if the default template may be needed."""
    data, base = run.settings.data, base_model(run)
    has_template = data.chat_template or (base and base.corpus and base.corpus.chat_template)
    return bool(data_rules(run) and (source.vocab_size or (data.format == "chat" and not has_template)))


def _start_token(run: Run) -> str:
    """A base model's own comes with its weights, unless the user has turned that off."""
    data, base = run.settings.data, base_model(run)
    if data.start_token or not base:
        return data.start_token
    if data_rules(run):
        return "" if "start_token" in data.model_fields_set else PUBLISHED_START
    return "auto" if base.corpus and base.corpus.start_id is not None and data.format == "text" else ""
