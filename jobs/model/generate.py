"""Has a model continue a prompt."""

import torch

from jobs.contract.errors import Mistake
from jobs.contract.model import Generated, GenerateJob
from jobs.contract.program import main
from jobs.model.loading import input_device, load_tokenizer, loaded_for_scoring, prepare_process


def generate(job: GenerateJob) -> Generated:
    """Continue a prompt, until the end of a document, of the context or of `max_tokens`."""
    prepare_process()
    settings, tokenizer = job.settings, load_tokenizer(job.model)
    ids = tokenizer(settings.prompt, add_special_tokens=False).input_ids
    if not 0 < len(ids) < job.context:
        raise Mistake(f"The prompt has {len(ids):,} tokens, and the model takes 1 to {job.context - 1:,}.")
    sampling = (
        {"do_sample": True, "temperature": settings.temperature, "top_k": 40} if settings.temperature else {}
    )
    with loaded_for_scoring(job.model) as model, torch.no_grad():
        start = torch.tensor([ids], device=input_device(model))
        torch.manual_seed(settings.seed)
        written = model.generate(
            start,
            attention_mask=torch.ones_like(start),
            max_new_tokens=min(settings.max_tokens, job.context - len(ids)),
            pad_token_id=model.config.get_text_config().eos_token_id,
            **sampling,
        )
    # Decoded whole, since some tokenizers drop the space in front of a first word.
    whole, prompt = (tokenizer.decode(each, skip_special_tokens=True) for each in (written[0], ids))
    return Generated(text=whole.removeprefix(prompt))


if __name__ == "__main__":
    main(GenerateJob, generate)
