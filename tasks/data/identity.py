"""What decides a run's tokens, so that training can refuse a change by name before any job."""

import re
from pathlib import PurePath
from typing import Any

from jobs.contract.curate_settings import CurateSettings
from jobs.contract.data import DataSettings, ReadingSettings
from jobs.contract.fingerprints import changed_values, fingerprint
from tasks.data.origins import origins, tokenizer_origin
from tasks.data.sources import SYNTHETIC, kind_of
from tasks.lineage.training_state import changed_settings
from tasks.runtime.run import Run

_SOURCE = "data.source"
_NAMED_FILES = re.compile(r".*?(?: and (\d+) more)? \(sizes and versions \w+\)", re.DOTALL)


def reading_of(data: DataSettings) -> ReadingSettings:
    """Without the addresses, which only the scan needs."""
    return ReadingSettings(**data.model_dump(include=ReadingSettings.model_fields.keys() - {"url_field"}))


def reading_identity(data: DataSettings) -> dict[str, Any]:
    """The limits on bad records only decide whether work stops, so they aren't among these."""
    names = {
        "format",
        "text_field",
        "subset_field",
        "text_documents",
        "exclude_subsets",
        "match_special_tokens",
        "max_document_mb",
    }
    if not data.max_bad_records:
        names.remove("max_document_mb")
    values = {name: value for name, value in changed_values(data).items() if name in names}
    return {name: sorted(set(value)) if isinstance(value, list) else value for name, value in values.items()}


def data_identity(run: Run) -> dict[str, str]:
    """Return what decides the run's tokens, by setting. Those at their first default are left out."""
    data = run.settings.data
    if kind_of(data) == SYNTHETIC:
        return {_SOURCE: SYNTHETIC}
    shared = {
        "data.tokenizer": tokenizer_origin(run).record.identity,
        "data.eod_token": data.eod_token,
        "data.start_token": data.start_token,
        "data.special_tokens": " ".join(data.special_tokens),
        "data.chat_template": data.chat_template and fingerprint(data.chat_template),
    }
    own = {
        _key(n, key): value
        for n, each in data.by_corpus().items()
        for key, value in _of(run, n, each).items()
    }
    return {key: value for key, value in (own | shared).items() if value}


def _key(corpus: str, setting: str) -> str:
    return f"data.corpora.{corpus}.{setting}" if corpus else f"data.{setting}"


def _of(run: Run, corpus: str, data: DataSettings) -> dict[str, str]:
    found = origins(run, corpus)
    files = found.listing.record.files
    more = f" and {len(files) - 1} more" if len(files) > 1 else ""
    return {
        "source": f"{files[0].location}{more} (sizes and versions {found.source})",
        **{name: str(value) for name, value in reading_identity(data).items()},
        **(_curation(data.curate) if data.curate else {}),
    }


def _curation(settings: CurateSettings) -> dict[str, str]:
    """Files count by name alone. Only the tokens can tell whether one that was moved or edited matters."""
    return {
        "curate.dedup": settings.dedup,
        "curate.minhash": str(changed_values(settings.minhash) or ""),
        **{
            f"curate.{key}": ", ".join(sorted(PurePath(name).name for name in getattr(settings, key)))
            for key in ("filters", "decontaminate", "block_domains", "redact")
        },
        "curate.quality.keep": str(settings.quality.keep) if settings.quality else "",
    }


def data_changes(run: Run, before: dict[str, str]) -> list[str]:
    """What shows before any job. Only their tokens can tell whether as many other files are other data."""
    now, before = data_identity(run), dict(before)
    for corpus in run.settings.data.by_corpus():
        source = _key(corpus, "source")
        count = _file_count(before.get(source, ""))
        if corpus and source not in before and _SOURCE not in before:
            # It has been added, which the phases must allow.
            now = {key: value for key, value in now.items() if not key.startswith(_key(corpus, ""))}
        elif count and count == _file_count(now[source]):
            before[source] = now[source]
        elif count and now[source] != SYNTHETIC and (added := origins(run, corpus).added):
            return [
                f"{source} now also holds {added[0]}" + f" and {len(added) - 1:,} more" * (len(added) > 1)
            ]
    return changed_settings(dict.fromkeys(now) | before, now)


def _file_count(source: str) -> int:
    return 1 + int(found[1] or 0) if (found := _NAMED_FILES.fullmatch(source)) else 0
