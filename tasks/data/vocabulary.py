"""The job that stores a run's tokenizer, which all of its corpora share."""

from blocks.job import JobSpec
from jobs.contract.fingerprints import fingerprint
from jobs.contract.shards import StoredTokenizer, TokenizerRequest
from tasks.data.arrays import Inputs, job_needs
from tasks.data.identity import reading_identity, reading_of
from tasks.data.origins import origins, tokenizer_origin
from tasks.data.tokenizer import TokenizerSource
from tasks.lineage.base_model import base_model
from tasks.runtime.run import Run
from tasks.runtime.work import Work

_TRAINING_FILES = 4096


def tokenizer_work(
    run: Run, texts: dict[str, Inputs], source: TokenizerSource | None = None
) -> Work[StoredTokenizer]:
    """`texts` is by corpus, and is read only to train a tokenizer."""
    data, source = run.settings.data, source or tokenizer_origin(run).record
    corpora = data.by_corpus() if source.vocab_size else {}
    as_published, start_token = bool(run.settings.train.init_from or data.format == "chat"), _start_token(run)
    trained_on = [
        part for n, own in corpora.items() for part in (origins(run, n).source, reading_identity(own))
    ]
    more = ["as published"] * as_published + [f"starts with {start_token}"] * bool(start_token)
    folder = f"{run.data_dir}/tokenizers/{fingerprint(source.identity, data.eod_token, *trained_on, *more)}"
    inputs = [(name, file) for name in corpora for files in texts.get(name, {}).values() for file in files]
    inputs = inputs[:: len(inputs) // _TRAINING_FILES + 1]
    request = TokenizerRequest(
        folder=f"{folder}/files",
        files=source.files,
        digests=dict(zip(source.files, source.digests, strict=False)),
        hub_id=source.hub_id,
        vocab_size=source.vocab_size,
        eod_token=data.eod_token,
        start_token=start_token,
        inputs=[file for _, file in inputs],
        reading=reading_of(data),
        readings={file.path: reading_of(corpora[name]) for name, file in inputs if name},
        as_published=as_published,
    )
    preview = StoredTokenizer(
        folder=request.folder, digest="<digest>", vocab_size=source.vocab_size or 50257, eod_id=0
    )
    needs = job_needs(
        run, (file for n in corpora for file in origins(run, n).listing.record.files), [0], cores=4
    )
    return Work(
        JobSpec.module(
            "jobs.data.vocabulary", request, resources=needs.resources, needs_internet=bool(source.hub_id)
        ),
        folder,
        StoredTokenizer,
        lambda _: preview,
        inputs=lambda _: [file.path for file in request.inputs],
    )


def _start_token(run: Run) -> str:
    """A run of ours that had one passes it on with its weights."""
    data, base = run.settings.data, base_model(run)
    inherits = base and base.corpus and base.corpus.start_id is not None and data.format == "text"
    return data.start_token or ("auto" if inherits else "")
