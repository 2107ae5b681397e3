"""The filters that apply Gopher's rules of quality and repetition to prose."""

import re
from collections.abc import Mapping

from jobs.contract.filters import Filter, chain, register_filter


@register_filter("gopher")
def gopher(name: re.Match[str], files: Mapping[str, str]) -> Filter:
    return chain([gopher_quality(name, files), gopher_repetition(name, files)])


@register_filter("gopher_quality")
def gopher_quality(name: re.Match[str], files: Mapping[str, str]) -> Filter:
    from jobs.data.curation.gopher_rules import Prose, first_broken_rules

    return lambda documents: first_broken_rules(Prose.quality, documents)


@register_filter("gopher_repetition")
def gopher_repetition(name: re.Match[str], files: Mapping[str, str]) -> Filter:
    from jobs.data.curation.gopher_rules import Prose, first_broken_rules

    return lambda documents: first_broken_rules(Prose.repetition, documents)
