"""Makes a published model ready to be evaluated like one of ours."""

from pathlib import Path

import torch
from transformers import AutoConfig

from jobs.contract.errors import Mistake
from jobs.contract.model import BaselineJob, ConvertedModel
from jobs.contract.program import main
from jobs.contract.records import measure
from jobs.hub_download import download_model
from jobs.train.model.loading import prepare_process, skeleton

_VOCABULARIES = ("tokenizer.json", "vocab.json", "tokenizer.model", "spiece.model")
_BESIDE_THEM = ("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


def prepare(job: BaselineJob) -> ConvertedModel:
    """Download the model if it is on the hub, and refuse one whose scores would mean nothing."""
    prepare_process()
    folder, name = Path(job.folder or job.output), job.folder or job.hub_id
    if job.hub_id:
        download_model(job.hub_id, job.commit, folder, "evaluate", (*_VOCABULARIES, *_BESIDE_THEM))
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        dtype = config.dtype or torch.float32
        model = skeleton(config, torch.float32)
    except ValueError as error:
        raise Mistake(f"transformers can't load {name} as a causal model: {error}".splitlines()[0]) from error
    # transformers also builds BERT as a causal model, which would then see the tokens that it predicts.
    if not getattr(config, "is_decoder", True) and "MaskedLM" in "".join(config.architectures or ()):
        raise Mistake(f"{name} is a {config.architectures[0]}, and only a causal model can be scored.")
    # Without these files transformers makes an empty tokenizer, and says nothing.
    if not any((folder / each).exists() for each in _VOCABULARIES):
        raise Mistake(f"{name} has no tokenizer. Save the model's own into its folder.")
    files = sorted(path.name for path in folder.iterdir() if path.is_file())
    return ConvertedModel(
        path=str(folder),
        fingerprint=job.fingerprint,
        step=0,
        model_type=config.model_type,
        dtype=str(dtype).removeprefix("torch."),
        parameters=model.num_parameters(),
        logit_error=0,
        files=files,
        file_sizes=measure(folder, files),
    )


if __name__ == "__main__":
    main(BaselineJob, prepare)
