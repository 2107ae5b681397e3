"""Which documents of a batch go for their domain, their language or a filter."""

from collections import Counter
from typing import NamedTuple

from jobs.contract.curation import ScanRequest
from jobs.contract.filters import LANGUAGE, Document, build_filters
from jobs.data.curation.domains import Blocklist
from jobs.data.rows import Addressed, DocumentBatch

BLOCKED_RULE = "blocked domain"


class Screened(NamedTuple):
    texts: list[bytes]
    """As the filters leave them."""
    removed: dict[int, tuple[str, str]]
    """By place, the reason and the rule."""
    languages: Counter[tuple[str, bool]]
    """By a wanted language, and by whether another filter removed the document."""
    addressed: int


class Screening:
    def __init__(self, request: ScanRequest) -> None:
        self._filters = (
            build_filters(names, request.filter_files) if (names := request.settings.filters) else None
        )
        blocks = request.domains or request.domain_files
        self._blocklist = Blocklist(request.domains, request.domain_files) if blocks else None

    def __call__(self, batch: DocumentBatch) -> Screened:
        urls = [each.url for each in batch.subsets if isinstance(each, Addressed)]
        blocked = self._blocklist(urls) if self._blocklist and urls else []
        removed = {
            place: ("filtered", BLOCKED_RULE) for place, is_blocked in enumerate(blocked) if is_blocked
        }
        texts, languages = list(batch.texts), Counter[tuple[str, bool]]()
        if self._filters:
            documents = {place: Document(text) for place, text in enumerate(texts) if place not in removed}
            for (place, document), rule in zip(
                documents.items(), self._filters([*documents.values()]), strict=True
            ):
                if document.language:
                    languages[document.language, bool(rule)] += 1
                if rule:
                    removed[place] = (LANGUAGE if rule.startswith(f"{LANGUAGE}: ") else "filtered", rule)
                else:
                    texts[place] = document.text
        return Screened(texts, removed, languages, sum(map(bool, urls)))
