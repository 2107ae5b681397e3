"""Where a run's text and tokenizer come from. What was last seen is kept, for when they can't be seen."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic

from jobs.contract.curate_settings import CurateSettings
from jobs.contract.data import PILE_SUBSETS, CorpusSettings, DataSettings
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.fingerprints import fingerprint
from jobs.contract.records import R
from tasks.data.criteria import Criteria, criteria_name, find_criteria
from tasks.data.lineage import lineage
from tasks.data.remote import unseen
from tasks.data.sources import Listing, Shard, addresses, divide, is_local, kind_of, list_source
from tasks.data.tokenizer import TokenizerSource, find_tokenizer, tokenizer_name
from tasks.runtime.ledger import read_whole
from tasks.runtime.run import Run

DATA_STAGES = ("download", "extract", "curate", "tokenize")


@dataclass(frozen=True)
class Seen(Generic[R]):
    record: R
    name: str
    """Of the file that keeps it."""
    own: R | None
    """What the run last saw."""
    shared: R | None
    """What any run last saw."""
    error: Mistake | None = None
    """Why it can't be seen now, if the record is an earlier one."""


@dataclass(frozen=True)
class Origins:
    listing: Seen[Listing]
    tokenizer: Seen[TokenizerSource]
    criteria: Seen[Criteria] | None

    @cached_property
    def shards(self) -> list[Shard]:
        return divide(self.listing.record)

    @cached_property
    def source(self) -> str:
        """The fingerprint of the source's files."""
        return fingerprint(self.listing.record.files)

    @property
    def added(self) -> list[str]:
        """The files that have come since the run last saw its source."""
        before = {file.location for file in (self.listing.own or self.listing.record).files}
        return [file.location for file in self.listing.record.files if file.location not in before]

    def keep(self, run: Run) -> None:
        """Store what was seen. Only a stage calls this, so a run that is refused leaves no trace."""
        news = {
            path: seen.record.encode()
            for seen in (self.listing, self.tokenizer, self.criteria)
            if seen
            for path, kept in zip(_places(run, seen.name), (seen.own, seen.shared), strict=True)
            if kept != seen.record
        }
        run.once(("origins kept", *news), lambda: run.files.write_many(news))


def origins(run: Run, corpus: str = "") -> Origins:
    """Looked up once, so that the checks and all stages of a flow see the same."""
    data = run.settings.data.by_corpus()[corpus]

    def look() -> Origins:
        with errors_of(corpus):
            listing = _listing(run, data)
        return Origins(listing, tokenizer_origin(run), _criteria(run, data.curate) if data.curate else None)

    return run.once(("origins", corpus), look)


def tokenizer_origin(run: Run) -> Seen[TokenizerSource]:
    data = run.settings.data
    base = filter(None, [run.settings.train.init_from])
    name = f"tokenizer-{fingerprint(tokenizer_name(data), data.vocab_size, kind_of(data), *base)}"
    return run.once(name, lambda: _look(run, name, TokenizerSource, find_tokenizer))


@contextmanager
def errors_of(corpus: str) -> Iterator[None]:
    """Make an error name the corpus's own setting, if the data is a mixture."""
    try:
        yield
    except Mistake as error:
        if corpus:
            keys = "|".join(CorpusSettings.model_fields.keys() - {"curate"})
            error.args = (re.sub(rf"\bdata\.({keys})\b", rf"data.corpora.{corpus}.\1", str(error)),)
        raise


def _criteria(run: Run, settings: CurateSettings) -> Seen[Criteria]:
    name = criteria_name(settings)
    return run.once(name, lambda: _look(run, name, Criteria, lambda run: find_criteria(run, settings)))


def _places(run: Run, name: str) -> list[str]:
    """The run's own copy, and the one that all runs share."""
    return [f"{run.dir}/sources/{name}.json", f"{run.data_dir}/sources/{name}.json"]


def _listing(run: Run, data: DataSettings) -> Seen[Listing]:
    named = [run.cluster.locate(name) if is_local(name) else unseen(name) for name in addresses(data)]
    hub = (
        [data.hub, data.text_field, *[data.format] * (data.format != "text")]
        if kind_of(data) == "hub"
        else []
    )
    hub += [data.subset_field] * (bool(hub) and data.subset_field != PILE_SUBSETS)
    hub += [data.needed_url_field] * bool(hub and data.needed_url_field)
    name = f"text-{fingerprint(named, data.shards, *hub)}"
    # Any commit to a data set, even to its README, would have all of it fetched again.
    is_pinned = kind_of(data) == "hub" and bool(
        run.restarted or ((trained := lineage(run)) and trained.is_own)
    )
    seen = _look(run, name, Listing, lambda run: list_source(run, data), is_pinned)
    if seen.own and seen.own.has_unseen_files:
        # The run was built on files that it never saw, and learning their versions doesn't change them.
        return replace(seen, record=seen.own, error=None)
    if seen.record.has_unseen_files:
        return replace(seen, record=seen.own or seen.shared or seen.record, error=None)
    return _with_files_that_are_gone(run, seen)


def _with_files_that_are_gone(run: Run, seen: Seen[Listing]) -> Seen[Listing]:
    """A run that has begun training needs only their tokens, as it does when the whole source is gone."""
    now = {file.location + file.key: file for file in seen.record.files}
    before = {file.location + file.key: file for file in (seen.own or seen.record).files}
    if not (now.keys() < before.keys() and (trained := lineage(run)) and trained.is_own):
        return seen
    gone = next(file.location for place, file in before.items() if place not in now)
    error = Mistake(f"data.source: {gone} is gone.", Cause.MISSING_INPUT)
    return replace(seen, record=Listing(files=list((before | now).values())), error=error)


def _look(
    run: Run, name: str, record_type: type[R], find: Callable[[Run], R], is_pinned: bool = False
) -> Seen[R]:
    places = _places(run, name)
    own, shared = map(read_whole(run.files, places, record_type).get, places)
    if own and (is_pinned or not any(map(run.selected, DATA_STAGES))):
        return Seen(own, name, own, shared)
    try:
        return Seen(find(run), name, own, shared)
    except Mistake as error:
        # A new run may use what another fetched from a source that has gone, but a path must exist.
        if (
            earlier := own or (None if error.cause == Cause.MISSING_INPUT and not lineage(run) else shared)
        ) is None:
            raise
        return Seen(earlier, name, own, shared, error)
