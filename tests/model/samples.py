"""Small corpora, models and checkpoints in the form that training leaves them."""

import argparse
import inspect
import json
import uuid
import warnings

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM

from jobs.contract.architectures import config_keys
from jobs.contract.data import Corpus
from jobs.contract.model import ConvertJob, ConvertSettings
from jobs.contract.recipe import ModelShape, Recipe
from jobs.contract.train import REFERENCE_FILE, Checkpoint, TrainedModel, checkpoint_folder
from jobs.data.indexed import write_indexed

VOCABULARY, PADDED, CONTEXT = 500, 512, 64
END = "<|endoftext|>"
TEXT = inspect.getsource(argparse) + "Größe, 犬も歩けば 🙂\n" * 300
_SHAPE = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
}
_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 96}
_OLMO3 = ModelShape(
    architecture="olmo3", layers=4, hidden=64, kv_heads=4, ffn=96, context=CONTEXT, rotary_base=500
).model_copy(update={"sliding_window": 8, "yarn_factor": 4, "yarn_context": 16})


def _scaled(kind, **keys):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **keys}}


_CONFIGS = {
    "gpt": ("gpt_bigcode", {"multi_query": False, "activation_function": "gelu_pytorch_tanh"}),
    "llama": ("llama", {"num_key_value_heads": 2, "intermediate_size": 96, "rope_theta": 500000.0}),
    "gpt_improved": (
        "stablelm",
        {
            "num_key_value_heads": 4,
            "intermediate_size": 80,
            "partial_rotary_factor": 0.5,
            "tie_word_embeddings": True,
        },
    ),
    "mixtral": ("mixtral", {"num_key_value_heads": 2, "intermediate_size": 32, "num_local_experts": 3}),
    "llama3": (
        "llama",
        _GROUPED
        | _scaled("llama3", original_max_position_embeddings=16, low_freq_factor=1.0, high_freq_factor=4.0),
    ),
    "llama_linear": ("llama", _GROUPED | _scaled("linear")),
    "mistral": ("mistral", _GROUPED | {"rope_theta": 1e6, "sliding_window": None}),
    "qwen2": ("qwen2", _GROUPED | _scaled("yarn", original_max_position_embeddings=16)),
    "qwen3": ("qwen3", _GROUPED | {"head_dim": 32, "rope_theta": 1e6, "tie_word_embeddings": True}),
    "qwen3_moe": (
        "qwen3_moe",
        _GROUPED
        | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": True},
    ),
    "gemma3": (
        "gemma3_text",
        _GROUPED
        | {"head_dim": 16, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
        | {
            "rope_theta": 3e5,
            "rope_local_base_freq": 300.0,
            "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        },
    ),
    "neox": ("gpt_neox", {"intermediate_size": 96, "rotary_emb_base": 500, "rotary_pct": 0.5}),
    "phi3": ("phi3", _GROUPED | {"rope_theta": 500.0, "pad_token_id": 0}),
    "olmo2": ("olmo2", _GROUPED | {"rope_theta": 500.0, "pad_token_id": 0}),
    "olmo3": ("olmo3", {key: value for key, value in config_keys(_OLMO3).items() if key != "model_type"}),
}
ARCHITECTURES = list(_CONFIGS)


def make_corpus(folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=[END], initial_alphabet=alphabet)
    tokenizer.train_from_iterator([TEXT], trainer)
    (folder / "tokenizer").mkdir()
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END}
    (folder / "tokenizer/tokenizer_config.json").write_text(json.dumps(config))
    shards = np.array_split(np.array(tokenizer.encode(TEXT + END).ids), 2)
    prefixes = [str(folder / f"{number:02d}") for number in range(len(shards))]
    for prefix, tokens in zip(prefixes, shards, strict=True):
        with write_indexed(prefix, VOCABULARY) as writer:
            writer.add(tokens, np.array([len(tokens)]))
    return Corpus(
        fingerprint="corpus",
        prefixes=prefixes,
        shard_tokens=[len(tokens) for tokens in shards],
        documents=2,
        tokens=sum(map(len, shards)),
        tokenizer_dir=str(folder / "tokenizer"),
        vocab_size=VOCABULARY,
        eod_id=0,
    )


def make_model(architecture, seed=0):
    """Every tensor is far from its first value, norms and biases too, so that no mix-up goes unseen."""
    kind, options = _CONFIGS[architecture]
    config = AutoConfig.for_model(kind, vocab_size=PADDED, bos_token_id=0, eos_token_id=0, **_SHAPE | options)
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.15 * torch.randn_like(parameter)
    return model


def weights_of(model):
    return {f"model.{name}": parameter.data for name, parameter in model.named_parameters()}


def save_checkpoint(model, run_folder, step=10, weights=None, precision="fp32", **fields):
    """`weights` are stored in place of the model's own, which still give the reference outputs."""
    path = checkpoint_folder(f"{run_folder}/checkpoints", step)
    with warnings.catch_warnings(action="ignore"):
        dcp.save(weights or weights_of(model), checkpoint_id=path, no_dist=True)
    model.config.save_pretrained(path)
    ids = torch.randint(VOCABULARY, (2, 16), generator=torch.Generator().manual_seed(0))
    reference = {"input_ids": ids, "logits": model(ids).logits}
    save_file(reference, f"{path}/{REFERENCE_FILE}", {"precision": precision})
    checkpoint = Checkpoint(path=path, id=uuid.uuid4().hex, step=step, recent_losses=[3.5], **fields)
    with open(f"{path}/checkpoint.json", "wb") as record:
        record.write(checkpoint.encode())
    return checkpoint


def trained_at(checkpoint):
    shape = ModelShape(context=CONTEXT, vocab_size=VOCABULARY)
    recipe = Recipe(
        model=shape, global_batch_size=2, micro_batch_size=2, max_steps=10, split=[0.9, 0.05, 0.05]
    )
    return TrainedModel.at(checkpoint, recipe)


def convert_job(checkpoint, corpus, folder, **settings):
    return ConvertJob(
        output=f"{folder}/model",
        settings=ConvertSettings(**settings),
        checkpoint=checkpoint,
        trained=trained_at(checkpoint),
        corpus=corpus,
    )


def greedy(model, prompt, count, banned=()):
    ids = torch.tensor([prompt])
    with torch.no_grad():
        for _ in range(count):
            logits = model(ids).logits[:, -1:]
            logits[..., list(banned)] = -torch.inf
            ids = torch.cat([ids, logits.argmax(-1)], dim=1)
    return ids[0, len(prompt) :].tolist()
