"""Write down, beside a shard's tokens, which record each document was and the hash of each source file."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from jobs.contract.atomic import output_file, write_atomically
from jobs.contract.origins import ORIGINS, SOURCES, HashedFile, ShardSources
from jobs.contract.placement import WORKDIR
from jobs.contract.shards import Input, ShardRequest
from jobs.data.archives import CHUNK
from jobs.data.documents import Reader


def hashed(file: Input) -> HashedFile:
    digest = hashlib.sha256()
    with open(file.path, "rb", buffering=0) as stream:
        while chunk := stream.read(CHUNK):
            digest.update(chunk)
        return HashedFile(file=file.label, bytes=stream.tell(), sha256=digest.hexdigest())


@contextmanager
def keeping_origins(shard: ShardRequest, reader: Reader) -> Iterator[Callable[[Sequence[int]], object]]:
    """Give a function that takes the documents' origins, in the order in which they are stored."""
    if not shard.sources:
        yield lambda origins: None
        return
    # Beside the tokenizing, which then finds the file in the page cache or leaves it there.
    with ThreadPoolExecutor(1) as thread, output_file(Path(shard.prefix + ORIGINS)) as index:
        files = thread.submit(_hashes, shard)
        yield lambda origins: index.write(np.array(origins, "<u8").data)
        counts = shard.drops.model_dump(include={"removed", "redacted"}) if shard.drops else {}
        sources, path = (
            ShardSources(files=files.result(), members=reader.members, **counts),
            shard.prefix + SOURCES,
        )
        write_atomically(Path(path), sources.encode(path, os.environ.get(WORKDIR, "")))


def _hashes(shard: ShardRequest) -> list[HashedFile]:
    extracted = {file.archive.file: file.archive for file in shard.inputs if file.archive}
    return [
        extracted.get(file.label)
        or (hashed(file) if os.path.exists(file.path) else HashedFile(file=file.label))
        for file in shard.sources
    ]
