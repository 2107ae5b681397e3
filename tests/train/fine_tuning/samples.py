"""Small published models, and what is asked of them."""

from tasks.settings import RunSettings
from tests.train.samples import events_in

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def publish(folder, model_type, **sizes):
    """With a tokenizer of bytes, and more rows than that has tokens."""
    import torch
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    bytewise = Tokenizer(
        models.BPE({c: n for n, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    bytewise.pre_tokenizer, bytewise.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    bytewise.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    special = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "chat_template": CHATML}
    transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, **special).save_pretrained(folder)
    usual = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    usual |= {"intermediate_size": 128, "vocab_size": 262, "bos_token_id": 256, "eos_token_id": 257}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, initializer_range=0.1, **usual | sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def tune(study, base, data=None, stages="download,tokenize,train,convert", name="gpt", **train):
    from flows.pipeline import run_pipeline

    usual = {"init_from": base, "nodes": 1, "global_batch_size": 2, "validation_batches": 1}
    settings = RunSettings(
        name=name, stages=stages, data={"source": str(study.text)} | (data or {}), train=usual | train
    )
    return run_pipeline(settings, study.cluster).stages


def load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype="float32").eval().requires_grad_(False)


def logits_apart(one, other):
    import torch

    ids = torch.arange(10, 250, 20)[None]
    return (one(ids).logits - other(ids).logits).abs().max().item()


def steps_of(study, name="gpt"):
    return events_in(
        "".join(log.read_text() for log in sorted(study.workdir.glob(f"{name}/train/ledger/*/0*.log"))),
        "step",
    )
