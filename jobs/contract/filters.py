"""The registry of curation filters, which `data.curate.filters` names.

A built-in filter is a function under `@register_filter`, in any module of `jobs/data/curation/filters/`. The
settings' validation, their reference and the scan job all find it here.
"""

import importlib
import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from jobs.contract.suggest import did_you_mean

OWN_FILTER = re.compile(r"(.+\.py):([^\W\d]\w*)")
"""Matches the name of a user's function. The flow sends the file, which is the first group, with the job."""
_BUILT_IN_PACKAGE = "jobs.data.curation.filters"

Filter = Callable[[list[bytes]], list[str]]
"""Takes UTF-8 texts, and returns for each the name of the rule that removes it, or "" to keep it."""
Builder = Callable[[re.Match[str], Mapping[str, str]], Filter]
"""Makes a filter from the match of its name, and from the source of the user's filter files by path."""


@dataclass(frozen=True)
class _Registration:
    usage: str
    hint: str
    pattern: re.Pattern[str]
    check: Callable[[re.Match[str]], None]
    build: Builder


_registry: list[_Registration] = []


def register_filter(
    usage: str,
    pattern: re.Pattern[str] | None = None,
    hint: str = "",
    check: Callable[[re.Match[str]], None] = lambda name: None,
) -> Callable[[Builder], Builder]:
    """Register the decorated builder. It is called only in the job, so it may import heavy packages.

    Args:
        usage: The filter's name, or its form if it takes arguments, such as `length:MIN-MAX`.
        pattern: What the name of a filter with arguments must match.
        hint: The words that follow `usage` in the reference of settings.
        check: Raises `ValueError` for bad arguments, when the run file is read.
    """

    def register(build: Builder) -> Builder:
        _registry.append(_Registration(usage, hint, pattern or re.compile(re.escape(usage)), check, build))
        return build

    return register


def check_filter(name: str) -> str:
    """Return the name, or raise `ValueError` if no filter takes it."""
    registration, match = _find(name)
    registration.check(match)
    return name


def build_filters(names: Sequence[str], files: Mapping[str, str]) -> Filter:
    """Make one filter that applies the named ones in their order."""
    return chain([registration.build(match, files) for registration, match in map(_find, names)])


def chain(filters: Sequence[Filter]) -> Filter:
    """Combine filters so that each sees only the texts that those before it have kept."""

    def apply_all(texts: list[bytes]) -> list[str]:
        rules = [""] * len(texts)
        for apply in filters:
            if left := [number for number, rule in enumerate(rules) if not rule]:
                for number, rule in zip(left, apply([texts[n] for n in left]), strict=True):
                    rules[number] = rule
        return rules

    return apply_all


def describe_filters() -> str:
    """List the filters in a sentence, for the reference of settings."""
    *first, last = (f"{each.usage} {each.hint}".rstrip() for each in _registrations())
    return f"{', '.join(first)}, or {last}."


def _find(name: str) -> tuple[_Registration, re.Match[str]]:
    for registration in _registrations():
        if match := registration.pattern.fullmatch(name):
            return registration, match
    *first, last = (each.usage for each in _registrations())
    plain_names = [each.usage for each in _registrations() if ":" not in each.usage]
    raise ValueError(
        f'"{name:.80}" is not one of {", ".join(first)} or {last}.{did_you_mean(name, plain_names)}'
    )


def _registrations() -> list[_Registration]:
    _import_built_in_filters()
    return _registry


@cache
def _import_built_in_filters() -> None:
    for module in pkgutil.iter_modules(importlib.import_module(_BUILT_IN_PACKAGE).__path__):
        importlib.import_module(f"{_BUILT_IN_PACKAGE}.{module.name}")
