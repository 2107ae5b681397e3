"""The programs that tokenize_speed compares ours with: `PEER SHARD TOKENIZER_JSON PREFIX`.

Each uses its library's fastest documented call, and writes the same two files.
"""

import io
import itertools
import sys
from pathlib import Path

import numpy as np
import orjson

from jobs.data.indexed import write_indexed

_GPT2_VOCABULARY, _EOD = 50257, 50256


def with_tokenizers(shard: str, definition: str, prefix: str) -> None:
    import zstandard
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(definition)
    tokenizer.encode_special_tokens = True
    with io.BufferedReader(zstandard.open(shard)) as lines, write_indexed(prefix, _GPT2_VOCABULARY) as writer:
        while texts := [orjson.loads(line)["text"] for line in itertools.islice(lines, 1000)]:
            encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            rows = [np.array([*encoding.ids, _EOD], np.uint16) for encoding in encodings]
            writer.add(np.concatenate(rows), np.array([len(row) for row in rows]))


def with_gigatoken(shard: str, definition: str, prefix: str) -> None:
    import gigatoken

    without_special_tokens = orjson.loads(Path(definition).read_bytes()) | {"added_tokens": []}
    tokenizer = gigatoken.Tokenizer.from_json(orjson.dumps(without_special_tokens))
    layout = tokenizer.encode_files(gigatoken.JsonlFileSource([shard])).layout
    offsets = layout.offsets.data
    with write_indexed(prefix, _GPT2_VOCABULARY) as writer:
        writer.add(np.insert(layout.content.data.astype(np.uint16), offsets[1:], _EOD), np.diff(offsets) + 1)


if __name__ == "__main__":
    {"tokenizers": with_tokenizers, "gigatoken": with_gigatoken}[sys.argv[1]](*sys.argv[2:])
