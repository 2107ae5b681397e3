"""What the shards of chats, pairs and prompts share: reading whole records, and storing rows with a mask."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from jobs.contract.atomic import output_file
from jobs.contract.shards import Counts, Irregularities, ShardRequest, TokenizedShard, TokenizeRequest
from jobs.data.block_sums import summing
from jobs.data.curation.applying import curated_records
from jobs.data.digest import new_digest
from jobs.data.documents import Reader
from jobs.data.indexed import write_indexed
from jobs.data.input_checks import inputs_unchanged
from jobs.data.origins import keeping_origins
from jobs.data.progress import ByteProgress, note
from jobs.data.rows import DocumentBatch


@contextmanager
def summed_file(path: str) -> Iterator[Callable[[bytes], None]]:
    with summing(path) as sums, output_file(Path(path)) as file:

        def write(content: bytes) -> None:
            file.write(content)
            sums.add(content)

        yield write


class MaskedShard(ExitStack):
    """Its files appear when the block ends well."""

    def __init__(self, shard: ShardRequest, request: TokenizeRequest, as_text: Callable[[Any], str]) -> None:
        super().__init__()
        self.counts, self.irregular, self.digest, self._rows = Counts(), Irregularities(), new_digest(), 0
        self._shard = shard
        with ExitStack() as stack:
            enter = stack.enter_context
            self._writer = enter(write_indexed(shard.prefix, request.tokenizer.vocab_size, with_sums=True))
            self._write_mask = enter(summed_file(f"{shard.prefix}.mask"))
            enter(inputs_unchanged(shard.inputs))
            self._reader = Reader(shard.inputs, request.reading, enter(curated_records(as_text, shard.drops)))
            self._keep_origins = enter(keeping_origins(shard, self._reader))
            self.push(stack.pop_all())

    def batches(self) -> Iterator[DocumentBatch]:
        progress = ByteProgress(self._reader.size)
        for batch in self._reader.batches():
            yield batch
            progress.update(self._reader.position, self.counts.bytes)

    def add_row(
        self, tokens: np.ndarray, flags: bytes, lengths: Sequence[int], origins: Sequence[int]
    ) -> None:
        """`lengths` and `origins` are those of the documents in it."""
        self._writer.add(tokens, np.array(lengths))
        self._write_mask(flags)
        self._keep_origins(origins)
        self._rows += 1
        self.counts.documents += len(lengths)
        self.counts.tokens += len(tokens)

    def record(self, **more: Any) -> TokenizedShard:
        for problem in self._reader.bad.first:
            note(f"Skipped {problem}.")
        return TokenizedShard(
            key=self._shard.key,
            prefix=self._shard.prefix,
            counts=self.counts,
            irregular=self._reader.irregular.model_copy(
                update=self.irregular.model_dump(exclude_defaults=True)
            ),
            encoder="tokenizers",
            format_checked=True,
            digest=self.digest.hexdigest(),
            rows=self._rows,
            is_summed=True,
            **more,
        ).measured()
