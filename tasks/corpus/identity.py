"""What decides a run's tokens, so that training can refuse a change by name before any job."""

import re
from typing import Any

from jobs.contract.data import DataSettings
from jobs.contract.records import fingerprint
from tasks.corpus.origins import origins
from tasks.corpus.sources import SYNTHETIC, kind_of
from tasks.runtime.run import Run
from tasks.training_state import changed_settings

_SOURCE = "data.source"
_NAMED_FILES = re.compile(r".*?(?: and (\d+) more)? \(sizes and versions \w+\)", re.DOTALL)


def reading_identity(data: DataSettings) -> dict[str, Any]:
    """The limits on bad records only decide whether work stops, so they aren't among these."""
    names = {
        "format",
        "text_field",
        "text_documents",
        "exclude_subsets",
        "match_special_tokens",
        "max_document_mb",
    }
    if not data.max_bad_records:
        names.remove("max_document_mb")
    values = data.model_dump(include=names, exclude_defaults=True)
    return {name: sorted(set(value)) if isinstance(value, list) else value for name, value in values.items()}


def data_identity(run: Run) -> dict[str, str]:
    """By setting. Those at their default are left out."""
    data = run.settings.data
    if kind_of(data) == SYNTHETIC:
        return {_SOURCE: SYNTHETIC}
    found = origins(run)
    files = found.listing.record.files
    more = f" and {len(files) - 1} more" if len(files) > 1 else ""
    return {
        _SOURCE: f"{files[0].location}{more} (sizes and versions {found.source})",
        "data.tokenizer": found.tokenizer.record.identity,
        **({"data.eod_token": data.eod_token} if data.eod_token else {}),
        **({"data.chat_template": fingerprint(data.chat_template)} if data.chat_template else {}),
        **{f"data.{name}": str(value) for name, value in reading_identity(data).items()},
    }


def data_changes(run: Run, before: dict[str, str]) -> list[str]:
    """What shows before any job. Only their tokens can tell whether as many other files are other data."""
    now = data_identity(run)
    before, count = dict.fromkeys(now, "") | before, _file_count(before.get(_SOURCE, ""))
    if count and count == _file_count(now[_SOURCE]):
        before[_SOURCE] = now[_SOURCE]
    elif count and now[_SOURCE] != SYNTHETIC and (added := origins(run).added):
        return [f"{_SOURCE} now also holds {added[0]}" + f" and {len(added) - 1:,} more" * (len(added) > 1)]
    return changed_settings(before, now)


def _file_count(source: str) -> int:
    return 1 + int(found[1] or 0) if (found := _NAMED_FILES.fullmatch(source)) else 0
