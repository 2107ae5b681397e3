"""A few megabytes in the Pile's format, made from the standard library's documentation and sources."""

import sysconfig
from collections.abc import Iterator
from pathlib import Path

import orjson
import zstandard

from jobs.contract import program
from jobs.contract.atomic import output_file
from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import fingerprint
from jobs.contract.placement import Placement
from jobs.contract.shards import Input, SampleRequest, ShardFiles

_SOURCE_CHARACTERS = 2_400_000
_DOCUMENT_CHARACTERS = 2000


def _texts() -> Iterator[tuple[str, str]]:
    from pydoc_data.topics import topics

    for name in sorted(topics):
        yield topics[name], "Python docs"
    size = 0
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        text = path.read_text("utf-8", "replace")
        yield text, "Python source"
        if (size := size + len(text)) > _SOURCE_CHARACTERS:
            return


def _documents() -> list[tuple[str, str]]:
    """Short and well mixed, so that any part that is held out resembles the rest."""
    found = {}
    for text, subset in _texts():
        start = 0
        while start < len(text):
            end = text.find("\n\n", start + _DOCUMENT_CHARACTERS)
            end = len(text) if end < 0 else end
            if document := text[start:end].strip("\n"):
                found[document] = subset
            start = end
    return sorted(found.items(), key=fingerprint)


def make_shard(request: SampleRequest) -> ShardFiles:
    """Write this element's share of the sample."""
    element = Placement().element
    path = Path(request.paths[element])
    try:
        documents = _documents()[element :: request.parts]
    except ImportError as error:
        raise Mistake("This Python has no documentation to make the sample from. Set data.source.") from error
    lines = (
        orjson.dumps({"text": text, "meta": {"pile_set_name": subset}}) + b"\n" for text, subset in documents
    )
    with output_file(path) as file:
        file.write(zstandard.ZstdCompressor(write_checksum=True).compress(b"".join(lines)))
    return ShardFiles.measured([Input(path=str(path), label=path.name)])


if __name__ == "__main__":
    program.main(SampleRequest, make_shard)
