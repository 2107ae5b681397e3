"""Tokenize JSON, CSV, Parquet, Arrow, WARC or text files, also compressed, into Megatron's .bin and .idx."""

import argparse
import os
import sys

# No linear algebra is done here, and starting OpenBLAS's threads costs more than loading numpy.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# pydantic would read every installed package's metadata in search of them.
os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
from pydantic import ValidationError

from jobs.contract import program
from jobs.contract.data import ReadingSettings
from jobs.contract.errors import Mistake
from jobs.contract.placement import Placement
from jobs.contract.shards import Input, ShardRequest, TokenizedShard
from jobs.data.pipeline import tokenize_shard
from jobs.data.vocabulary import Vocabulary

_OPTIONS = {name: field for name, field in ReadingSettings.model_fields.items() if name != "format"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m jobs.corpus.tokenize", description=__doc__)
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="Files, taken in this order.")
    parser.add_argument("--tokenizer", required=True, help="A folder, a tokenizer.json or a hub id.")
    parser.add_argument("--output-prefix", required=True, metavar="P", help="Writes P.bin and P.idx.")
    parser.add_argument("--eod-token", default="", help="The token that ends each document.")
    parser.add_argument("--start-token", default="", help="The token that begins each document, or auto.")
    for name, field in _OPTIONS.items():
        flag = "--" + name.replace("_", "-")
        action = "store_true" if field.annotation is bool else "store"
        parser.add_argument(flag, action=action, default=field.default, help=field.description)
    return parser


def _by_hand() -> TokenizedShard:
    try:
        options = _parser().parse_args()
    except SystemExit as stop:
        # argparse's 2 is the exit code that means faulty nodes.
        sys.exit(1 if stop.code else 0)
    try:
        reading = ReadingSettings(**{name: getattr(options, name) for name in _OPTIONS})
    except ValidationError as error:
        first = error.errors()[0]
        raise Mistake(f"--{str(first['loc'][0]).replace('_', '-')}: {first['msg']}.") from error
    outputs = {os.path.realpath(options.output_prefix + ending) for ending in (".bin", ".idx")}
    for path in options.inputs:
        if os.path.isdir(path):
            raise Mistake(f"{path} is a folder. Name its files.")
        if os.path.realpath(path) in outputs:
            raise Mistake(f"{path} would be overwritten. Choose another --output-prefix.")
    shard = ShardRequest(
        inputs=[Input(path=path, label=path) for path in options.inputs], prefix=options.output_prefix
    )
    return tokenize_shard(
        shard,
        Vocabulary.named(options.tokenizer, options.eod_token, options.start_token),
        reading,
        Placement().cpus,
    )


if __name__ == "__main__":
    program.run(_by_hand)
