"""The model of `train.init_from` as the run has it, in a folder that TRL loads its models from."""

import posixpath
from pathlib import Path
from typing import Any

import torch

from jobs.contract.atomic import output_folder
from jobs.contract.data import Corpus
from jobs.contract.fingerprints import fingerprint
from jobs.contract.train import StartingWeights, TrainJob
from jobs.data.chat.preferences import Wording
from jobs.train.model.build import build_on_meta, is_plainly_causal
from jobs.train.model.first_weights import load_into, require_same_logits
from jobs.train.model.loading import load_tokenizer
from jobs.train.world import World


def start_folder(job: TrainJob, world: World) -> Path:
    """It is DPO's and GRPO's reference model too, so a later job finds it or makes it again."""
    assert job.first_weights
    source = posixpath.basename(posixpath.dirname(job.first_weights.reference))
    folder = Path(job.folder, "train", f"start-{fingerprint(job.identity, source)}")
    if world.leads and not folder.exists():
        with output_folder(folder) as written:
            _model(job, job.first_weights).save_pretrained(written)
            tokenizer_of(job.corpus).save_pretrained(written)
    return world.from_leader(folder)


def tokenizer_of(corpus: Corpus) -> Any:
    """It adds no token by itself, since the texts have theirs."""
    tokenizer = load_tokenizer(corpus.tokenizer_dir)
    tokenizer.backend_tokenizer.post_processor, tokenizer.chat_template = None, corpus.chat_template
    tokenizer.eos_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(corpus.eod_id)
    return tokenizer


def wording_of(corpus: Corpus, tokenizer: Any) -> Wording:
    start, end = (
        "" if each is None else tokenizer.convert_ids_to_tokens(each)
        for each in (corpus.start_id, corpus.eod_id)
    )
    return Wording(corpus.chat_template or "", corpus.tokenizer_dir, start, end)


@torch.no_grad()
def _model(job: TrainJob, weights: StartingWeights) -> Any:
    shape = job.recipe.model
    model = build_on_meta(shape, job.vocab_size, job.corpus.eod_id, "sdpa" * is_plainly_causal(shape))
    model.to_empty(device="cpu").tie_weights()
    for module in model.modules():
        if any(True for _ in module.buffers(recurse=False)):
            model._init_weights(module)
    load_into(model, model.modules(), weights, job.corpus.added_ids)
    require_same_logits(job, weights, lambda ids: model.eval()(ids, use_cache=False).logits)
    # The rows that pad a vocabulary of ours could be sampled, and have no text.
    model.resize_token_embeddings(job.vocab_size)
    model.generation_config.eos_token_id = _stop_tokens(job.corpus, model.config.eos_token_id)
    return model


def _stop_tokens(corpus: Corpus, own: int | list[int] | None) -> list[int]:
    of_turns = wording_of(corpus, tokenizer_of(corpus)).template.stop_ids() if corpus.chat_template else []
    return list(dict.fromkeys([*of_turns, corpus.eod_id, *([own] if isinstance(own, int) else own or [])]))
