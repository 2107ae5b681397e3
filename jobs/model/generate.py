"""Has a model continue a prompt."""

import torch

from jobs.contract.errors import Mistake
from jobs.contract.model import Generated, GenerateJob
from jobs.contract.program import main
from jobs.train.model.loading import (
    input_device,
    load_tokenizer,
    loaded_for_scoring,
    prepare_process,
    usable_context,
)


def generate(job: GenerateJob) -> Generated:
    """Continue a prompt, until the end of a document, of the context or of `max_tokens`."""
    prepare_process()
    settings, tokenizer = job.settings, load_tokenizer(job.model)
    if job.chat:
        asked = [{"role": "user", "content": settings.prompt}]
        ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
    else:
        ids = tokenizer(settings.prompt).input_ids
    context = usable_context(job.model, job.context)
    if not 0 < len(ids) < context:
        raise Mistake(f"The prompt has {len(ids):,} tokens, and the model takes 1 to {context - 1:,}.")
    sampling = (
        {"do_sample": True, "temperature": settings.temperature, "top_k": 40}
        if settings.temperature
        else {"do_sample": False}
    )
    with loaded_for_scoring(job.model) as model, torch.no_grad():
        start = torch.tensor([ids], device=input_device(model))
        torch.manual_seed(settings.seed)
        written = model.generate(
            start,
            attention_mask=torch.ones_like(start),
            max_new_tokens=min(settings.max_tokens, context - len(ids)),
            pad_token_id=tokenizer.eos_token_id,
            **sampling,
        )
    # Decoded whole, since some tokenizers drop the space in front of a first word.
    whole, prompt = (tokenizer.decode(each, skip_special_tokens=True) for each in (written[0], ids))
    return Generated(text=whole.removeprefix(prompt))


if __name__ == "__main__":
    main(GenerateJob, generate)
