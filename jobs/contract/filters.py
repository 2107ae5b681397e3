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

OWN_FUNCTION = re.compile(r"(.+\.py):([^\W\d]\w*)")
"""Matches the name of a user's function. The flow sends the file, which is the first group, with the job."""
LANGUAGE = "language"
"""Begins the name of the language filter and of its rules, and is the reason that they count under."""
STOP_WORDS_RULE = "gopher: stop words"
_BUILT_IN_PACKAGE = "jobs.data.curation.filters"


@dataclass
class Document:
    text: bytes
    """UTF-8. A filter that cleans a text replaces it, for those that follow."""
    language: str = ""
    """Set by the language filter, so that rules for English can pass over the others."""


Filter = Callable[[list[Document]], list[str]]
"""Returns for each document the name of the rule that removes it, or "" to keep it."""
Builder = Callable[[re.Match[str], Mapping[str, str]], Filter]
"""Makes a filter from the match of its name, and from the source of the user's filter files by path."""
Cleaner = Callable[[bytes], bytes]


@dataclass(frozen=True)
class Registration:
    usage: str
    hint: str
    pattern: re.Pattern[str]
    check: Callable[[re.Match[str]], None]
    build: Builder
    clean: Cleaner | None
    extras: Mapping[str, str]


_registry: list[Registration] = []


def register_filter(
    usage: str,
    pattern: re.Pattern[str] | None = None,
    hint: str = "",
    check: Callable[[re.Match[str]], None] = lambda name: None,
    clean: Cleaner | None = None,
    extras: Mapping[str, str] | None = None,
) -> Callable[[Builder], Builder]:
    """Register the decorated builder. It is called only in the job, so it may import heavy packages.

    Args:
        usage: The filter's name, or its form if it takes arguments, such as `length:MIN-MAX`.
        pattern: What the name of a filter with arguments must match.
        hint: The words that follow `usage` in the reference of settings.
        check: Raises `ValueError` for bad arguments, when the run file is read.
        clean: What the filter does to a text that it keeps. Tokenizing does that again.
        extras: Those that it needs, each with a module that shows whether it is installed.
    """

    def register(build: Builder) -> Builder:
        form = pattern or re.compile(re.escape(usage))
        _registry.append(Registration(usage, hint, form, check, build, clean, extras or {}))
        return build

    return register


def check_filter(name: str) -> str:
    """Return the name, or raise `ValueError` if no filter takes it."""
    registration, match = _find(name)
    registration.check(match)
    return name


def registration_of(name: str) -> Registration:
    return _find(name)[0]


def build_filters(names: Sequence[str], files: Mapping[str, str]) -> Filter:
    """Make one filter that applies the named ones in their order, but the language filter first."""
    ordered = sorted(names, key=lambda name: not name.startswith(f"{LANGUAGE}:"))
    return chain([registration.build(match, files) for registration, match in map(_find, ordered)])


def chain(filters: Sequence[Filter]) -> Filter:
    """Combine filters so that each sees only the documents that those before it have kept."""

    def apply_all(documents: list[Document]) -> list[str]:
        rules = [""] * len(documents)
        for apply in filters:
            if left := [number for number, rule in enumerate(rules) if not rule]:
                for number, rule in zip(left, apply([documents[n] for n in left]), strict=True):
                    rules[number] = rule
        return rules

    return apply_all


def describe_filters() -> str:
    """List the filters in a sentence, for the reference of settings."""
    *first, last = (f"{each.usage} {each.hint}".rstrip() for each in _registrations())
    return f"{', '.join(first)}, or {last}."


def _find(name: str) -> tuple[Registration, re.Match[str]]:
    for registration in _registrations():
        if match := registration.pattern.fullmatch(name):
            return registration, match
    *first, last = (each.usage for each in _registrations())
    plain_names = [each.usage for each in _registrations() if ":" not in each.usage]
    raise ValueError(
        f'"{name:.80}" is not one of {", ".join(first)} or {last}.{did_you_mean(name, plain_names)}'
    )


def _registrations() -> list[Registration]:
    _import_built_in_filters()
    return _registry


@cache
def _import_built_in_filters() -> None:
    for module in pkgutil.iter_modules(importlib.import_module(_BUILT_IN_PACKAGE).__path__):
        importlib.import_module(f"{_BUILT_IN_PACKAGE}.{module.name}")
