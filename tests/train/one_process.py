"""Training as a textbook has it, which shares only the first weights and the data's order with the engine."""

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from jobs.train.data.sequences import open_sequences
from jobs.train.model.adapters import add_adapters, reset_adapters
from jobs.train.model.build import blocks_of, build_on_meta, initialize, scale_residual_outputs
from tests.train.samples import stored_tensors


def plain_losses(job):
    """Each step's loss and gradient norm."""
    return plain_training(job)[0]


def plain_training(job):
    """The same, and the trained model."""
    model, settings, recipe = _first_model(job), job.recipe.optimizer, job.recipe
    optimizers = _optimizers(model, settings)
    sequences, size, results = open_sequences(job, "train"), recipe.global_batch_size, []
    for step in range(recipe.max_steps):
        tokens = torch.from_numpy(np.stack([sequences[step * size + row] for row in range(size)]))
        logits = _logits(model, tokens[:, :-1], job.corpus.eod_id if recipe.document_masking else None)
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        (loss + recipe.z_loss * logits.logsumexp(-1).square().mean()).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = settings.rate(step + 1)
            optimizer.step()
        model.zero_grad()
        results.append((loss.item(), norm.item()))
    return np.array(results), model


def _optimizers(model, settings):
    in_blocks = [p for block in blocks_of(model).values() for p in block.parameters() if p.dim() == 2]
    hidden = in_blocks if settings.name == "muon" else []
    others = [p for p in model.parameters() if not any(p is each for each in hidden)]
    spared = None if settings.decay_embeddings else model.get_input_embeddings().weight
    groups = [
        {
            "params": [p for p in others if p.dim() > 1 and p is not spared],
            "weight_decay": settings.weight_decay,
        },
        {"params": [p for p in others if p.dim() < 2 or p is spared], "weight_decay": 0},
    ]
    adamw = torch.optim.AdamW(groups, betas=(settings.beta1, settings.beta2), eps=settings.epsilon)
    if not hidden:
        return [adamw]
    return [
        adamw,
        torch.optim.Muon(
            hidden,
            weight_decay=settings.weight_decay,
            momentum=settings.momentum,
            adjust_lr_fn="match_rms_adamw",
        ),
    ]


def _logits(model, ids, eod_id):
    """With `eod_id`, each document goes through the model by itself."""
    if eod_id is None:
        return model(ids, use_cache=False).logits
    rows = (row.tensor_split((row[:-1] == eod_id).nonzero().flatten() + 1) for row in ids)
    return torch.stack(
        [torch.cat([model(each[None], use_cache=False).logits[0] for each in row]) for row in rows]
    )


def _first_model(job):
    shape, cpu = job.recipe.model, torch.device("cpu")
    model = build_on_meta(shape, job.vocab_size, job.corpus.eod_id)
    if job.settings.lora.rank:
        add_adapters(model, job.settings.lora)
    blocks = blocks_of(model)
    inside = {module for block in blocks.values() for module in block.modules()}
    initialize(model, "", [m for m in model.modules() if m not in inside], cpu, job.settings.seed)
    for name, block in blocks.items():
        initialize(model, name, list(block.modules()), cpu, job.settings.seed)
        reset_adapters(block)
        if not shape.config:
            scale_residual_outputs(block, shape.layers)
    # A model built the usual way, with its own masks, buffers and tied weights.
    plain = transformers.AutoModelForCausalLM.from_config(model.config, attn_implementation="eager")
    if job.settings.lora.rank:
        add_adapters(plain, job.settings.lora)
    plain.load_state_dict(model.state_dict(), assign=bool(job.settings.lora.rank))
    return plain


def reference_error(folder):
    """How far plain transformers, on a checkpoint's config and weights, is from its reference logits."""
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    weights = {
        n.removeprefix("model."): t for n, t in stored_tensors(folder).items() if n.startswith("model.")
    }
    missing, unexpected = model.load_state_dict(weights, strict=False)
    assert (missing, unexpected) == (["lm_head.weight"] * model.config.tie_word_embeddings, [])
    reference = load_file(f"{folder}/reference.safetensors")
    return (model.eval()(reference["input_ids"]).logits - reference["logits"]).abs().max().item()
