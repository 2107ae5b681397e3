"""What the volume knows of a submission. It outlasts the objects, which anyone may delete."""

import re
from collections import Counter
from functools import cached_property

from blocks.cluster import Files
from blocks.kubernetes.manifests import STATE_FOLDER

MANIFESTS = "manifests.json"
RELEASED = "released"
CANCELLED = "cancelled"
CLEANED = "cleaned"


class JobFolder:
    """Lists the folder once, when first asked: take a new one to look again."""

    def __init__(self, files: Files, folder: str) -> None:
        self._files, self._folder = files, folder

    def read(self, name: str) -> str:
        return (self._files.read(f"{self._folder}/{STATE_FOLDER}/{name}") or b"").decode()

    def write(self, name: str, text: str = "") -> None:
        self._files.write(f"{self._folder}/{STATE_FOLDER}/{name}", text.encode())

    def mark(self, name: str) -> None:
        """Leave a marker, unless the folder is gone."""
        if self.has(MANIFESTS) and not self.has(name):
            self.write(name)

    def has(self, *names: str) -> bool:
        """Whether any of these is there."""
        return not self._names.isdisjoint(names)

    def first_trouble(self, element: int) -> tuple[str, str]:
        """What the element's wrappers noted first, and on which node."""
        text = self.read(f"{element}.first") if self.has(f"{element}.first") else ""
        what, _, node = text.strip().partition(" ")
        return what, node

    def nodes(self, element: int) -> tuple[str, ...]:
        """In rank order."""
        claims = (self.read(f"{element}.{rank}.claim") for rank in sorted(self._ranks.get(element, [])))
        return tuple(claim.split()[0] for claim in claims if claim)

    def finished(self, element: int) -> bool:
        """Whether every node that took part has left an exit code."""
        return 0 < len(self._ranks.get(element, [])) == self._exits[element]

    @cached_property
    def _names(self) -> set[str]:
        return set(self._files.list(f"{self._folder}/{STATE_FOLDER}"))

    @cached_property
    def _ranks(self) -> dict[int, list[int]]:
        ranks: dict[int, list[int]] = {}
        for claim in filter(None, (re.fullmatch(r"(\d+)\.(\d+)\.claim", name) for name in self._names)):
            ranks.setdefault(int(claim[1]), []).append(int(claim[2]))
        return ranks

    @cached_property
    def _exits(self) -> Counter[int]:
        exits = (re.fullmatch(r"(\d+)(\.\d+)?\.exit", name) for name in self._files.list(self._folder))
        return Counter(int(found[1]) for found in exits if found)
