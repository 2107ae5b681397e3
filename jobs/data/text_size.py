"""How many bytes of text some tokens stand for, which makes losses of different tokenizers comparable."""

import json
import re

import numpy as np
from tokenizers import Tokenizer


class TextSize:
    def __init__(self, definition: str) -> None:
        """`definition` is the text of a tokenizer.json."""
        self._tokenizer = Tokenizer.from_str(definition)
        self._decoder = json.dumps(json.loads(definition)["decoder"])
        self._added = self._tokenizer.get_added_tokens_decoder()

    def of(self, runs: list[np.ndarray]) -> int:
        """The UTF-8 size of the text that these tokens stand for. Special tokens stand for none."""
        if not re.search("ByteLevel|ByteFallback|Metaspace", self._decoder):
            return sum(len(self._tokenizer.decode(run.tolist()).encode()) for run in runs)
        # Decoding would miscount here: a window can begin or end inside a character, or with a space.
        counts = np.bincount(np.concatenate(runs))
        return sum(self._of_token(int(token)) * int(counts[token]) for token in np.flatnonzero(counts))

    def _of_token(self, token: int) -> int:
        piece = self._tokenizer.id_to_token(token) or ""
        if token in self._added:
            return 0 if self._added[token].special else len(piece.encode())
        if "ByteLevel" in self._decoder:
            return len(piece)
        return 1 if re.fullmatch("<0x[0-9A-F]{2}>", piece) else len(piece.replace("\u2581", " ").encode())
