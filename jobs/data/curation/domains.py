"""Block the pages of some domains, and of all their subdomains."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np
import xxhash

from jobs.contract.errors import Mistake
from jobs.contract.shards import Input
from jobs.data.archives import members, open_file
from jobs.data.formats import encoding_of
from jobs.data.input_checks import inputs_unchanged
from jobs.data.lines import as_utf8

_HOST = re.compile(r"\s*(?:[a-z][a-z0-9+.-]*://|//)?(?:[^/@\s]*@)?([^/:?#\s]+)")
_ENTRY = re.compile(
    r"""["'|]*(?:(?:0\.0\.0\.0|127\.0\.0\.1)\s+)?(?:https?://)?[*.]*(\w[\w.-]*)[/^"']*(?:\s*[,;#\t].*)?"""
)
"""A domain by itself, as an address, in a hosts file, in an ad blocker's list or in a table."""


class Blocklist:
    """It holds hashes, since the public lists have millions of domains."""

    def __init__(self, domains: Sequence[str], files: list[Input]) -> None:
        with inputs_unchanged(files):
            given = (_domain(each, "data.curate.block_domains") for each in domains)
            names = chain(given, *map(_listed, files))
            self._hashes = np.sort(
                np.fromiter((_hash(name.removeprefix("www.")) for name in names), np.uint64)
            )
        if not len(self._hashes):
            raise Mistake(f"data.curate.block_domains: {files[0].label} holds no domain.")

    def __call__(self, urls: list[str]) -> list[bool]:
        owners, hashes = [], []
        for number, url in enumerate(urls):
            labels = _in_ascii(found[1]).split(".") if (found := _HOST.match(url[:2000].lower())) else []
            hashes += [_hash(".".join(labels[first:])) for first in range(len(labels))]
            owners += [number] * len(labels)
        wanted, blocked = np.array(hashes, np.uint64), np.zeros(len(urls), bool)
        places = np.minimum(self._hashes.searchsorted(wanted), len(self._hashes) - 1)
        blocked[np.array(owners, np.int64)[self._hashes[places] == wanted]] = True
        return list(blocked.tolist())


def _listed(file: Input) -> Iterator[str]:
    with open_file(file.path) as packed:
        for member in members(packed, file.label):
            stream = as_utf8(member.stream, encoding_of(member.stream.peek(4096), member.label))
            for number, line in enumerate(stream, 1):
                if (entry := line.decode(errors="replace").strip()) and entry[0] not in "#![":
                    yield _domain(entry, f"data.curate.block_domains: {member.label}, line {number}")


def _domain(entry: str, place: str) -> str:
    if not (found := _ENTRY.fullmatch(entry.lower())):
        raise Mistake(
            f"{place}: {entry!r:.80} is not a domain. Whole domains are blocked, and not single pages."
        )
    return _in_ascii(found[1])


def _in_ascii(host: str) -> str:
    with suppress(UnicodeError):
        return (host if host.isascii() else host.encode("idna").decode()).rstrip(".")
    return host


def _hash(domain: str) -> int:
    return xxhash.xxh3_64_intdigest(domain.encode(errors="replace"))
