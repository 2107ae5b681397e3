"""What the volume knows of a submission. It outlasts the objects, which anyone may delete."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from functools import cached_property

from blocks.cluster import Files
from blocks.kubernetes.manifests import STATE_FOLDER
from blocks.kubernetes.pod_spec import Object
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.rounds import OVER

MANIFESTS = "manifests.json"
RELEASED = "released"
CANCELLED = "cancelled"
CLEANED = "cleaned"


def parse_manifests(content: bytes | None) -> list[Object]:
    """None at all if the file is missing or damaged."""
    try:
        return list(json.loads(content or b"[]"))
    except ValueError:
        return []


class JobFolder:
    """Reads each kind of file once, for all elements, when first asked: take a new one to look again."""

    def __init__(self, files: Files, folder: str) -> None:
        self._files, self._folder = files, folder

    def path(self, name: str) -> str:
        return f"{self._folder}/{STATE_FOLDER}/{name}"

    def manifests(self) -> list[Object]:
        return parse_manifests(self._files.read(self.path(MANIFESTS)))

    def write(self, name: str, text: str = "") -> None:
        self._files.write(self.path(name), text.encode())

    def mark(self, name: str) -> None:
        """Leave a marker, unless the folder is gone."""
        if not self.has(MANIFESTS) or self.has(name):
            return
        try:
            self.write(name)
        except Mistake as error:
            if error.cause != Cause.DISK_FULL:
                raise
            if not self.has(RELEASED):
                self.discard_manifests()  # That needs no room, and keeps it from being released too.

    def discard_manifests(self) -> None:
        self._files.remove(self.path(MANIFESTS))

    def has(self, *names: str) -> bool:
        """Whether any of these is there."""
        return not self._names.isdisjoint(names)

    def first_trouble(self, element: int) -> tuple[str, str]:
        """What the element's wrappers noted first, and on which node."""
        what, space, node = self._firsts.get(f"{element}.first", "").strip().partition(" ")
        # A note that was cut still says that something went wrong.
        return (what, node) if space or not self.has(f"{element}.first") else ("stopped", "")

    def nodes(self, element: int) -> tuple[str, ...]:
        """Return the element's nodes in rank order."""
        claims = self._claims_of_troubled if self.has(f"{element}.first") else self._claims
        return tuple(node for name in self._claim_names(element) for node in claims.get(name, "").split()[:1])

    def claims(self, element: int) -> int:
        return len(self._ranks.get(element, []))

    def own_exit_code(self) -> int | None:
        """Return the exit code of a job that outlives its nodes, once it is over."""
        text = (self._files.read(f"{self._folder}/{OVER}") or b"").strip()
        return int(text) if text.isdigit() else None

    def finished(self, element: int) -> bool:
        """Whether every node that took part has left an exit code."""
        return 0 < len(self._ranks.get(element, [])) == self._exits[element]

    def _claim_names(self, element: int) -> list[str]:
        return [f"{element}.{rank}.claim" for rank in sorted(self._ranks.get(element, []))]

    def _texts(self, names: Iterable[str]) -> dict[str, str]:
        contents = self._files.read_many([self.path(name) for name in names])
        return {path.rpartition("/")[2]: text.decode(errors="replace") for path, text in contents.items()}

    @cached_property
    def _firsts(self) -> dict[str, str]:
        return self._texts(name for name in self._names if name.endswith(".first"))

    @cached_property
    def _claims(self) -> dict[str, str]:
        return self._texts(name for name in self._names if name.endswith(".claim"))

    @cached_property
    def _claims_of_troubled(self) -> dict[str, str]:
        """Read only the claims of failed elements, so that one failure in a large array keeps polls cheap."""
        troubled = (element for element in self._ranks if self.has(f"{element}.first"))
        return self._texts(name for element in troubled for name in self._claim_names(element))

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
