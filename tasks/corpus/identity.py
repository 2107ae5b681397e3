"""What decides a run's tokens, so that training can refuse a change by name before any job."""

from typing import Any

from jobs.contract.data import DataSettings
from jobs.contract.records import fingerprint
from tasks.corpus.origins import origins
from tasks.corpus.sources import SYNTHETIC, kind_of
from tasks.runtime.run import Run


def reading_identity(data: DataSettings) -> dict[str, Any]:
    """The limits on bad records only decide whether work stops, so they aren't among these."""
    names = {"text_field", "text_documents", "exclude_subsets", "match_special_tokens", "max_document_mb"}
    if not data.max_bad_records:
        names.remove("max_document_mb")
    values = data.model_dump(include=names, exclude_defaults=True)
    return {name: sorted(set(value)) if isinstance(value, list) else value for name, value in values.items()}


def data_identity(run: Run) -> dict[str, str]:
    """By setting. Those at their default are left out."""
    data = run.settings.data
    if kind_of(data) == SYNTHETIC:
        return {"data.source": SYNTHETIC}
    found = origins(run)
    files = found.listing.record.files
    more = f" and {len(files) - 1} more" if len(files) > 1 else ""
    return {
        "data.source": f"{files[0].location}{more} (sizes and versions {fingerprint(files)})",
        "data.tokenizer": found.tokenizer.record.identity,
        **({"data.eod_token": data.eod_token} if data.eod_token else {}),
        **{f"data.{name}": str(value) for name, value in reading_identity(data).items()},
    }
