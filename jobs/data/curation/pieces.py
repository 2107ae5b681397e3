"""Documents in amounts whose arrays stay in a core's cache, however long one of them is."""

from collections.abc import Iterator

from jobs.data.rows import DocumentBatch

_HANDFUL_BYTES = 1 << 19
_HANDFUL_DOCUMENTS = 2048
_PIECE_BYTES = 4 << 20
_OVERLAP_BYTES = 4096
_EXCERPT_CHARACTERS = 160


def handfuls(batches: Iterator[DocumentBatch]) -> Iterator[list[bytes]]:
    """A document that needs to be cut into pieces comes alone."""
    texts: list[bytes] = []
    size = 0
    for text in (text for batch in batches for text in batch.texts):
        if texts and (size + len(text) > _HANDFUL_BYTES or len(texts) == _HANDFUL_DOCUMENTS):
            yield texts
            texts, size = [], 0
        texts.append(text)
        size += len(text)
    if texts:
        yield texts


def pieces_of(handful: list[bytes]) -> Iterator[list[bytes]]:
    """The handful itself, or its one long document in pieces that overlap, so that no n-gram is lost."""
    if len(text := handful[0]) <= _PIECE_BYTES:
        yield handful
        return
    for start in range(0, len(text), _PIECE_BYTES):
        yield [text[start : start + _PIECE_BYTES + _OVERLAP_BYTES].decode(errors="ignore").encode()]


def excerpt(text: bytes) -> str:
    return " ".join(text[: 8 * _EXCERPT_CHARACTERS].decode(errors="ignore").split())[:_EXCERPT_CHARACTERS]
