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

_HOST = re.compile(r"\s*(?:[a-z][a-z0-9+.-]*://|//)?(?:[^/?#@\s]*@)?([^/:?#\s]+)")
_DOMAIN = re.compile(r"(?:\|\||https?://)?(?:[*.]*((?:[\w-]+\.)+[^\W\d][\w-]*)|\*?\.([\w-]+))\.?(?:/|\^.*)?")
"""By itself, as an address or as an ad blocker writes it. A top-level domain begins with a dot."""
_NO_ENTRY = re.compile(r"\s*($|[#!\[]|@@|\S*#[@?$]?#|[\d.:a-f%lo]+\s+(ip6-|local|broadcasthost|0\.0\.0\.0))")
"""Comments, an ad blocker's exceptions and rules for parts of a page, and a hosts file's own machine."""


class Blocklist:
    """It holds hashes, since the public lists have millions of domains."""

    def __init__(self, domains: Sequence[str], files: list[Input]) -> None:
        with inputs_unchanged(files):
            given = (name for each in domains for name in _domains_in(each, "data.curate.block_domains"))
            names = chain(given, *map(_listed, files))
            # www.gov.uk stands for gov.uk too, but not for all of its subdomains.
            forms = (form for name in names for form in {name, re.sub(r"^www\.", "=", name)})
            self._hashes = np.sort(np.fromiter(map(_hash, forms), np.uint64))
        if not len(self._hashes):
            raise Mistake(f"data.curate.block_domains: {files[0].label} holds no domain.")

    def __call__(self, urls: list[str]) -> list[bool]:
        owners, hashes = list[int](), list[int]()
        for number, url in enumerate(urls):
            labels = _in_ascii(found[1]).split(".") if (found := _HOST.match(url[:2000].lower())) else []
            forms = ["=" + ".".join(labels), *(".".join(labels[first:]) for first in range(len(labels)))]
            hashes += map(_hash, forms)
            owners += [number] * len(forms)
        wanted, blocked = np.array(hashes, np.uint64), np.zeros(len(urls), bool)
        places = np.minimum(self._hashes.searchsorted(wanted), len(self._hashes) - 1)
        blocked[np.array(owners, np.int64)[self._hashes[places] == wanted]] = True
        return list(blocked.tolist())


def _listed(file: Input) -> Iterator[str]:
    with open_file(file.path) as packed:
        for member in members(packed, file.label):
            stream = as_utf8(member.stream, encoding_of(member.stream.peek(4096), member.label))
            for number, line in enumerate(stream, 1):
                entry = line.decode(errors="replace").lower()
                is_header = number == 1 and "." not in entry
                if not (is_header or _NO_ENTRY.match(entry)):
                    yield from _domains_in(entry, f"data.curate.block_domains: {member.label}, line {number}")


def _domains_in(entry: str, place: str) -> list[str]:
    """A table's other cells, such as a rank, and a hosts file's addresses are passed over."""
    cells = re.split(r"""[\s,;"']+""", entry.lower().partition(" #")[0])
    if not (found := list(filter(None, map(_DOMAIN.fullmatch, cells)))):
        raise Mistake(f"{place}: {entry.strip()!r:.80} is no domain. Single pages can't be blocked.")
    return [_in_ascii(each[1] or each[2]) for each in found]


def _in_ascii(host: str) -> str:
    with suppress(UnicodeError):
        return (host if host.isascii() else host.encode("idna").decode()).rstrip(".")
    return host


def _hash(domain: str) -> int:
    return xxhash.xxh3_64_intdigest(domain.encode(errors="replace"))
