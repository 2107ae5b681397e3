"""The tokenize stage's job. Each array element turns one shard into Megatron's .bin and .idx."""

from jobs.contract import program
from jobs.contract.errors import Mistake
from jobs.contract.placement import Placement
from jobs.contract.shards import Counts, ShardRequest, TokenizedShard, TokenizeRequest
from jobs.data.chat_shards import tokenize_chats
from jobs.data.digest import digest_of
from jobs.data.indexed import read_index, read_tokens
from jobs.data.input_checks import inputs_unchanged
from jobs.data.pipeline import tokenize_shard
from jobs.data.record_shards import tokenize_records
from jobs.data.vocabulary import Vocabulary

_CHECKED_PLACES = 64
_CHECKED_TOKENS = 1 << 16


def tokenize_element(request: TokenizeRequest) -> TokenizedShard:
    """Tokenize the shard that this array element stands for."""
    placement = Placement()
    shard = request.shards[placement.element]
    if not shard.inputs:
        with inputs_unchanged(shard.own_files):
            return _inspect(shard, request.tokenizer.vocab_size)
    if request.reading.format == "chat":
        return tokenize_chats(shard, request)
    if request.reading.format != "text":
        return tokenize_records(shard, request)
    shard = shard.model_copy(update={"with_sums": True})
    return tokenize_shard(shard, Vocabulary.stored(request.tokenizer), request.reading, placement.cpus)


def _inspect(shard: ShardRequest, vocab_size: int) -> TokenizedShard:
    """Check files that came tokenized. An id beyond the vocabulary would stop training much later."""
    index = read_index(shard.prefix)
    tokens = read_tokens(shard.prefix)
    for start in range(0, len(tokens), max(_CHECKED_TOKENS, len(tokens) // _CHECKED_PLACES)):
        part = tokens[start : start + _CHECKED_TOKENS]
        if len(beyond := part[(part < 0) | (part.astype(int) >= vocab_size)]):
            raise Mistake(
                f"{shard.prefix}.bin holds the id {beyond[0]}, and the tokenizer has {vocab_size:,} tokens. "
                "Set data.tokenizer to the one that made the file."
            )
    counts = Counts(documents=index.documents, tokens=index.tokens)
    digest = digest_of(f"{shard.prefix}.bin")
    return TokenizedShard(key=shard.key, prefix=shard.prefix, counts=counts, digest=digest).measured()


if __name__ == "__main__":
    program.main(TokenizeRequest, tokenize_element)
