"""Where a run's text and tokenizer come from. What was last seen is kept, for when they can't be seen."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

from jobs.contract.errors import Mistake
from jobs.contract.records import R, fingerprint
from tasks.corpus.paths import MISSING
from tasks.corpus.remote import unseen
from tasks.corpus.sources import Listing, addresses, is_local, kind_of, list_source
from tasks.corpus.tokenizer import TokenizerSource, find_tokenizer, tokenizer_name
from tasks.runtime.run import Run

DATA_STAGES = ("download", "extract", "tokenize")


@dataclass(frozen=True)
class Seen(Generic[R]):
    record: R
    name: str
    """Of the file that keeps it."""
    error: Mistake | None = None
    """Why it can't be seen now, if the record is an earlier one."""


@dataclass(frozen=True)
class Origins:
    listing: Seen[Listing]
    tokenizer: Seen[TokenizerSource]

    def keep(self, run: Run) -> None:
        """Only a stage calls this, so a run that is refused leaves no trace."""
        for seen in (self.listing, self.tokenizer):
            for path in _places(run, seen.name):
                if run.files.read(path) != seen.record.encode():
                    run.write(path, seen.record)


def origins(run: Run) -> Origins:
    """Looked up once, so that the checks and all stages of a flow see the same."""
    data = run.settings.data
    name = f"tokenizer-{fingerprint(tokenizer_name(data), data.vocab_size, kind_of(data))}"
    return run.once(
        "origins", lambda: Origins(_listing(run), _look(run, name, TokenizerSource, find_tokenizer))
    )


def _places(run: Run, name: str) -> tuple[str, str]:
    """The run's own copy, and the one that all runs share."""
    return f"{run.dir}/sources/{name}.json", f"{run.data_dir}/sources/{name}.json"


def _listing(run: Run) -> Seen[Listing]:
    data = run.settings.data
    named = [run.cluster.locate(name) if is_local(name) else unseen(name) for name in addresses(data)]
    hub = [data.hub, data.text_field] if kind_of(data) == "hub" else []
    name = f"text-{fingerprint(named, data.shards, *hub)}"
    seen = _look(run, name, Listing, list_source)
    own, shared = (run.read(path, Listing) for path in _places(run, name))
    if own and own.blind:
        # The run was built on files that it never saw, and learning their versions doesn't change them.
        return Seen(own, name)
    return Seen(own or shared or seen.record, name) if seen.record.blind else seen


def _look(run: Run, name: str, record_type: type[R], find: Callable[[Run], R]) -> Seen[R]:
    own, shared = _places(run, name)
    earlier = run.read(own, record_type)
    if earlier and not any(map(run.selected, DATA_STAGES)):
        return Seen(earlier, name)
    try:
        return Seen(find(run), name)
    except Mistake as error:
        # A new run may use what another fetched from a source that has gone, but a path must exist.
        earlier = earlier or (None if error.cause == MISSING else run.read(shared, record_type))
        if earlier is None:
            raise
        return Seen(earlier, name, error)
