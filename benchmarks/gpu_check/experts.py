"""The part `experts`: a mixture of experts on the tuned path, beside plain fp32 and beside a dense model."""

from typing import Any

from benchmarks.gpu_check.bench import BF16_TOLERANCE, SHORT_RUN, Bench, Ran, Result, largest_difference

_EXPERTS, _EXPERTS_A_TOKEN = 8, 2


def experts(bench: Bench) -> Result:
    """A small Mixtral. Its dense peer is a Llama that does as much arithmetic for each token."""
    mixtral, llama = _models(bench.gpu)
    short = SHORT_RUN | {"model": mixtral, "split": [8, 1, 1], "validation_batches": 1}
    plain = bench.run(bench.job("llama/180m", **short, precision="fp32", compile=False))
    tuned = bench.run(bench.job("llama/180m", **short, precision="bf16"))
    losses = largest_difference(
        tuned.losses + tuned.validation_losses, plain.losses + plain.validation_losses
    )
    balance = largest_difference(_aux_losses(tuned), _aux_losses(plain)) / max(_aux_losses(plain))
    rates = {"experts": _tokens_a_second(bench, mixtral), "dense": _tokens_a_second(bench, llama)}
    return {
        "bf16_against_fp32": losses,
        "aux_losses": [_aux_losses(tuned)[0], _aux_losses(tuned)[-1]],
        "relative_aux_loss_against_fp32": balance,
        "tokens_per_second": rates,
        "times_the_dense_models_speed": rates["experts"] / rates["dense"],
        "met": losses < BF16_TOLERANCE and balance < BF16_TOLERANCE,
    }


def _models(gpu: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    layers, hidden, heads, ffn, context = (8, 1024, 16, 2048, 1024) if gpu else (1, 32, 2, 64, 16)
    config = {
        "model_type": "mixtral",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2,
        "intermediate_size": ffn,
        "num_local_experts": _EXPERTS,
        "num_experts_per_tok": _EXPERTS_A_TOKEN,
    }
    dense = {"layers": layers, "hidden": hidden, "heads": heads, "kv_heads": heads // 2, "dropout": 0}
    return {"config": config, "context": context}, dense | {"ffn": ffn * _EXPERTS_A_TOKEN, "context": context}


def _aux_losses(ran: Ran) -> list[float]:
    return [step["aux_loss"] for step in ran.of("step")]


def _tokens_a_second(bench: Bench, model: dict[str, Any]) -> float:
    # Four runs have to fit the part's time, and the experts' logits aren't computed in chunks.
    size = {"max_steps": 2 * bench.warm_up, "micro_batch_size": 16} if bench.gpu else {}
    job = bench.job("llama/180m", model=model, **size)
    return job.recipe.tokens_per_step / bench.seconds_a_step(bench.run(job))
