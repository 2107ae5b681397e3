"""The digest of a shard's tokens, which tells whether two shards are the same data."""

import xxhash

from jobs.contract import program
from jobs.contract.placement import Placement
from jobs.contract.shards import DigestRequest, TokenDigest
from jobs.data.archives import CHUNK
from jobs.data.input_checks import inputs_unchanged

new_digest = xxhash.xxh3_128
"""Of a `.bin`'s bytes. It keeps up with any disk, and need only tell accidents apart."""


def digest_of(path: str) -> str:
    digest = new_digest()
    with open(path, "rb") as file:
        while chunk := file.read(CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


def digest_shard(request: DigestRequest) -> TokenDigest:
    """Hash the `.bin` that this array element stands for."""
    file = request.shards[Placement().element]
    with inputs_unchanged([file]):
        return TokenDigest(digest=digest_of(file.path))


if __name__ == "__main__":
    program.main(DigestRequest, digest_shard)
