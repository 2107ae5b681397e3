"""The `data.curate` section of a run file."""

import re
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from jobs.contract.filters import LANGUAGE, OWN_FUNCTION, check_filter, describe_filters
from jobs.contract.languages import LANGUAGES
from jobs.contract.settings import CommaSeparated, Settings
from jobs.contract.suggest import did_you_mean

REDACTED_KINDS = ("key", "email", "ip", "phone")
"""In the order in which they are replaced: an address may hold what looks like a phone number."""
_MOST_HASHES = 1024


def _none_if_off(value: Any) -> Any:
    return "none" if value is None or value is False else value


def _with_whole_languages(names: Any) -> Any:
    """Commas part `language:en,de` when it isn't quoted, and YAML makes a mapping of `language: en`."""
    joined: list[Any] = []
    for name in names if isinstance(names, list) else ():
        if isinstance(name, dict) and list(name) == [LANGUAGE]:
            codes = name[LANGUAGE] if isinstance(name[LANGUAGE], list) else [name[LANGUAGE]]
            joined.append(f"{LANGUAGE}:" + ",".join("no" if each is False else str(each) for each in codes))
        elif (
            joined
            and str(joined[-1]).startswith(f"{LANGUAGE}:")
            and (name is False or str(name) in LANGUAGES)
        ):
            joined[-1] += f",{name or 'no'}"
        else:
            joined.append(name)
    if sum(str(name).startswith(f"{LANGUAGE}:") for name in joined) > 1:
        raise ValueError(f"no document could pass two language filters. Name all in one, as {LANGUAGE}:en,de")
    return joined if isinstance(names, list) else names


def _all_if_true(value: Any) -> Any:
    return list(REDACTED_KINDS) * value if isinstance(value, bool) else value


def _check_redaction(entry: str) -> str:
    if OWN_FUNCTION.fullmatch(entry):
        return entry
    if (kind := entry.lower().removesuffix("s")) not in REDACTED_KINDS:
        hint = did_you_mean(kind, REDACTED_KINDS)
        raise ValueError(
            f'"{entry:.80}" is not one of {", ".join(REDACTED_KINDS)} or FILE.py:FUNCTION.{hint}'
        )
    return kind


def _as_share(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"[\d.]+ ?%", value):
        return float(value.rstrip(" %")) / 100
    return value


Filters = Annotated[
    list[Annotated[str, AfterValidator(check_filter)]], BeforeValidator(_with_whole_languages), CommaSeparated
]
Share = Annotated[float, BeforeValidator(_as_share)]


class QualitySettings(Settings):
    """A classifier scores the documents that remain, and the best are kept."""

    good: Annotated[list[str], CommaSeparated] = Field(
        [], description="Files on the cluster with good examples, from which a classifier is trained."
    )
    model: str = Field(
        "", description="In place of good: a fastText file, or a Hugging Face classifier's folder or hub id."
    )
    label: str = Field("", description="That model's label for good text, unless it has one such as hq.")
    keep: Share = Field(0.1, gt=0, le=1, description="The share of each corpus's documents to keep.")

    @model_validator(mode="after")
    def _has_one_classifier(self) -> "QualitySettings":
        if bool(self.good) == bool(self.model):
            raise ValueError("give either good, with your own examples, or model")
        if self.label and not self.model:
            raise ValueError("label is for a model, and your own examples need none")
        return self


class MinHashSettings(Settings):
    """What makes a near duplicate. The first three defaults are FineWeb's."""

    ngram: int = Field(5, ge=1, le=32, description="Words in an n-gram.")
    bands: int = Field(14, ge=1, description="Documents that agree in a whole band are compared.")
    rows: int = Field(8, ge=1, description="Hashes in a band.")
    similarity: float = Field(0.7, gt=0, le=1, description="The share of all hashes that must then agree.")

    @model_validator(mode="after")
    def _is_small(self) -> "MinHashSettings":
        if self.hashes > _MOST_HASHES:
            raise ValueError(f"bands times rows may be at most {_MOST_HASHES:,}")
        return self

    @property
    def hashes(self) -> int:
        return self.bands * self.rows


class CurateSettings(Settings):
    """Which documents to remove before tokenizing, and what to replace in the others."""

    dedup: Annotated[Literal["near", "exact", "none"], BeforeValidator(_none_if_off)] = Field(
        "near", description="near also removes exact duplicates. Both ignore case and spacing."
    )
    minhash: MinHashSettings = Field(MinHashSettings(), description="For near duplicates.")
    filters: Filters = Field([], description=describe_filters())
    decontaminate: Annotated[list[str], CommaSeparated] = Field(
        [], description="Files on the cluster, or names of harness tasks. Documents that quote one go."
    )
    task_dir: str = Field("", description="A folder on the cluster with harness tasks of your own.")
    block_domains: Annotated[list[str], CommaSeparated] = Field(
        [], description="Domains whose pages go, or files on the cluster that have one on each line."
    )
    quality: QualitySettings | None = Field(None, description="Keeps the top share by a classifier.")
    redact: Annotated[
        list[Annotated[str, AfterValidator(_check_redaction)]], CommaSeparated, BeforeValidator(_all_if_true)
    ] = Field(
        [], description="Any of email, ip, phone and key, and FILE.py:FUNCTION, which returns the new text."
    )
    max_removed: Share = Field(
        0.95, gt=0, le=1, description="The run stops if filters remove more than this share of a corpus."
    )

    @property
    def redacted_kinds(self) -> list[str]:
        """In the order in which they are applied. A user's functions are first, under their files' names."""
        own = [PurePath(entry).name for entry in self.redact if entry not in REDACTED_KINDS]
        return own + [kind for kind in REDACTED_KINDS if kind in self.redact]

    @property
    def own_functions(self) -> list[re.Match[str]]:
        return list(filter(None, map(OWN_FUNCTION.fullmatch, [*self.filters, *self.redact])))
