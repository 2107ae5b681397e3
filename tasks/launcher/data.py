"""The `data` section that stands for a launcher's data preparation and training data."""

import posixpath
from typing import Any

from jobs.contract.data import GPT2, PILE_MIRROR, parse_shards
from tasks.launcher.conf import Conf

_DATA = "training.model.data"
_TOKENIZER = "training.model.tokenizer"


def prepares_the_pile(conf: Conf) -> bool:
    return conf.values.get("data_preparation.dataset") == "pile" and bool(
        conf.values.get("data_preparation.download_the_pile")
    )


def data_section(conf: Conf) -> tuple[dict[str, Any], list[float]]:
    """The section, and each shard's weight in the blend."""
    if conf.take(f"{_DATA}.data_impl", "mmap") == "mock":
        conf.skip(f"{_DATA}.data_prefix")
        conf.leave_out(_TOKENIZER, "Mock data takes GPT-2's tokenizer. train.model.vocab_size sets the size.")
        return {"source": "synthetic"}, []
    prefixes, weights = _blend(conf)
    if prepares_the_pile(conf):
        pile = _pile(conf)
        if len(weights) != len(parse_shards(pile["shards"])):
            conf.leave_out(
                f"{_DATA}.data_prefix", "It doesn't match file_numbers. Shards are blended by size."
            )
            weights = []
        return pile, weights
    files: str | list[str] = [f"{prefix}.bin" for prefix in prefixes]
    if not files:
        files = f"{conf.take('training.run.preprocessed_dir')}/*.bin"
    return {"source": files, "tokenizer": _tokenizer(conf)}, weights


def _blend(conf: Conf) -> tuple[list[str], list[float]]:
    key = f"{_DATA}.data_prefix"
    if conf.section(key):
        for part in ("validation", "test"):
            conf.leave_out(f"{key}.{part}", "Held-out data is a share of the training data: see train.split.")
        key += ".train"
    blend = conf.take(key, [])
    blend = [blend] if isinstance(blend, str) else blend
    try:
        weights = [float(weight) for weight in blend[::2]]
    except ValueError:
        return blend, []
    return blend[1::2], weights


def _pile(conf: Conf) -> dict[str, Any]:
    for key in ("dataset", "download_the_pile", "preprocess_data", "vocab_save_dir", "merges_save_dir"):
        conf.skip(f"data_preparation.{key}")
    mirror = conf.take("data_preparation.the_pile_url", PILE_MIRROR).rstrip("/")
    tokenizer = _tokenizer(conf)
    # The launcher fetches GPT-2's two files at this stage, so they aren't on the disk yet.
    if "/gpt2" in str(conf.values.get("data_preparation.download_vocab_url")):
        tokenizer = GPT2
        for key in ("download_vocab_url", "download_merges_url", "tokenizer_type", "tokenizer_library"):
            conf.skip(f"data_preparation.{key}")
    return {
        "source": "pile",
        "shards": str(conf.take("data_preparation.file_numbers", "0-29")),
        "mirror": "" if mirror == PILE_MIRROR else mirror,
        "tokenizer": tokenizer,
        "remove_archives": conf.take("data_preparation.rm_downloaded", False),
    }


def _tokenizer(conf: Conf) -> str:
    given = conf.section(_TOKENIZER)
    conf.skip(_TOKENIZER)
    if given.get("library") == "huggingface":
        return str(given.get("type"))
    if given.get("type") != "GPT2BPETokenizer":
        folder = posixpath.dirname(given.get("model") or given.get("vocab_file") or "tokenizer/")
        conf.leave_out(_TOKENIZER, f"Put the same tokenizer's tokenizer.json into {folder}.")
        return folder
    vocabulary, merges = given.get("vocab_file") or "", given.get("merge_file") or ""
    folder = posixpath.dirname(vocabulary)
    if (vocabulary, merges) == (f"{folder}/vocab.json", f"{folder}/merges.txt"):
        return folder
    if vocabulary:
        conf.leave_out(
            _TOKENIZER, f"Its files aren't one folder's vocab.json and merges.txt. {GPT2} is used."
        )
    return GPT2
