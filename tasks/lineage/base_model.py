"""What `train.init_from` names. It is looked up once for a run, so a hub's later commits change nothing."""

import json
import posixpath
import re
from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import quote

from jobs.contract.data import Corpus
from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import UNFINGERPRINTED, fingerprint
from jobs.contract.recipe import PRETRAINED, Recipe
from jobs.contract.records import Record
from jobs.contract.remote import request_headers
from jobs.contract.tokenizer_files import is_hub_id
from jobs.contract.train import Checkpoint, is_checkpoint_name
from tasks.lineage.past import base_recipe, past_of, visible
from tasks.lineage.training_state import checkpoint_folders, named_checkpoint, run_folder_of, training_job
from tasks.runtime.job_variables import environment
from tasks.runtime.run import Run

_LARGEST_CONFIG = 4 << 20
_GENERATION = "generation_config.json"
_WEIGHTS = re.compile(r"model.*\.safetensors|pytorch_model.*\.bin")


class Base(Record):
    """A published model has a `config`, and a run of ours a `checkpoint`."""

    config: dict[str, Any] = {}
    hub_id: str = ""
    commit: str = ""
    folder: str = ""
    versions: dict[str, tuple[int, int]] = {}
    """The size and time of each of the folder's weights."""
    checkpoint: Checkpoint | None = None
    recipe: Recipe | None = None
    corpus: Corpus | None = None
    generation: Annotated[dict[str, Any] | None, UNFINGERPRINTED] = None
    """Its generation_config.json, with its stop tokens and sampling settings. Release 0.1.0 kept none."""

    @property
    def tokenizer(self) -> str:
        """The base model's tokenizer, as `data.tokenizer` would name it."""
        return self.corpus.tokenizer_dir if self.corpus else self.folder or f"{self.hub_id}@{self.commit}"


def base_model(run: Run) -> Base | None:
    """None also in a dry run, which looks nothing up."""
    return (
        run.once("base model", lambda: _recall(run)) if run.settings.train.init_from and not run.dry else None
    )


def base_model_to_plan(run: Run) -> Base | None:
    """The same, which a dry run has too if it is a folder or a run on this machine."""

    def look() -> Base | None:
        with suppress(Mistake):
            return _recall(seen, asks_hub=False) if (seen := visible(run)) else None
        return None

    return run.once("base model", look) if run.settings.train.init_from and run.dry else base_model(run)


def training_context(run: Run) -> int:
    """The length of the run's sequences."""
    settings, base = run.settings.train, base_model_to_plan(run)
    if given := settings.model.model_dump()["context"]:
        return int(given)
    if past_of(run).parent:
        return base_recipe(run).model.context
    if base and base.recipe:
        return base.recipe.model.context
    usual, config = base_recipe(run).model.context, base.config if base else {}
    return min(usual, config.get("max_position_embeddings") or config.get("n_positions") or usual)


def keep_base_model(run: Run) -> None:
    """Store what `init_from` names. Only a stage calls this, so a run that is refused leaves no trace."""
    if base := base_model(run):
        run.once(
            "base model kept", lambda: run.write(base_model_path(run.dir, run.settings.train.init_from), base)
        )


def base_model_path(folder: str, init_from: str) -> str:
    return f"{folder}/sources/model-{fingerprint(init_from)}.json"


def kept_base_model(run: Run, folder: str, init_from: str) -> Base | None:
    """What the run in `folder` found under that name."""
    path = base_model_path(folder, init_from)
    return Base.if_whole(run.files.read(path), path) if init_from else None


def _recall(run: Run, asks_hub: bool = True) -> Base:
    source = run.settings.train.init_from
    kept = kept_base_model(run, run.dir, source)
    # Until the run has saved, what is on the cluster must be looked at again.
    if kept and (kept.hub_id or checkpoint_folders(run)):
        return kept
    # A fork has the weights in its checkpoint, so the model that its parent started from may be gone.
    inherited = kept_base_model(run, parent.folder, source) if (parent := past_of(run).parent) else None
    return inherited or _look_up(run, source, asks_hub)


def reward_bases(run: Run) -> dict[str, Base]:
    """The runs in `train.trl.reward`. As with `init_from`, a run that has saved keeps those that it had."""

    def find(source: str) -> Base:
        if (kept := kept_base_model(run, run.dir, source)) and checkpoint_folders(run):
            return kept
        with suppress(Mistake):
            if (
                found := _look_up(run, source, asks_hub=False)
            ).checkpoint and found.checkpoint.is_reward_model:
                return found
        raise Mistake(
            f'train.trl.reward: "{source}" is neither FILE.py:FUNCTION, nor answer, nor a checkpoint of a '
            f"run of method reward in {run.cluster.workdir}."
        )

    names = [] if run.dry else run.settings.train.trl.reward_runs
    return run.once("reward bases", lambda: {name: find(name) for name in names})


def published_model(run: Run, source: str) -> Base:
    """A Hugging Face folder on the cluster, or a hub id at today's commit."""
    path = run.cluster.locate(source)
    try:
        if (config := run.files.read(f"{path}/config.json", 0, _LARGEST_CONFIG)) is not None:
            return _of_folder(run, path, config)
        if is_hub_id(source) and not run.files.stat(path):
            return _of_hub(run, source)
    except Mistake as error:
        raise Mistake(str(error).removeprefix("train.init_from: "), error.cause) from error
    raise Mistake(f"There is no Hugging Face folder with a config.json at {path} on the cluster.")


def _look_up(run: Run, source: str, asks_hub: bool) -> Base:
    name, _, step = source.rpartition("@")
    name, step = (name, step) if name and step.isdecimal() else (source, "")
    path = run.cluster.locate(name)
    if is_checkpoint_name(posixpath.basename(path)):
        return _of_run(run, path, "")
    if (config := run.files.read(f"{path}/config.json", 0, _LARGEST_CONFIG)) is not None:
        return _of_folder(run, path, config)
    if run.files.stat(f"{(own := path if '/' in name else f'{run.cluster.workdir}/{name}')}/train/ledger"):
        return _of_run(run, own, step)
    if asks_hub and is_hub_id(source) and not run.files.stat(path):
        return _of_hub(run, source)
    raise Mistake(f"train.init_from: {path} is neither a folder with a config.json, nor a run's.")


def _of_run(run: Run, folder: str, step: str) -> Base:
    if run_folder_of(folder) == run.dir:
        raise Mistake("train.init_from names this run. Give the new one another name.")
    checkpoint = named_checkpoint(run, folder, step, "train.init_from")
    if checkpoint.is_from_script:
        return _of_folder(run, checkpoint.path, run.files.read(f"{checkpoint.path}/config.json") or b"")
    job = training_job(run, checkpoint)
    if not job.corpus.tokenizer_dir:
        raise Mistake(f"train.init_from: {folder} was trained on synthetic data, and has no tokenizer.")
    # What its own base had is passed on.
    earlier = kept_base_model(run, run_folder_of(checkpoint.path), job.settings.init_from)
    return Base(
        checkpoint=checkpoint,
        recipe=job.recipe,
        corpus=job.corpus,
        generation=_generation(run, earlier) if earlier else {},
    )


def _of_folder(run: Run, folder: str, config: bytes) -> Base:
    listed = run.files.list(folder).items()
    if not (versions := {n: (info.size, int(info.modified)) for n, info in listed if _WEIGHTS.fullmatch(n)}):
        raise Mistake(f"train.init_from: {folder} has no model.safetensors.")
    base = Base(config=_parse(config, folder), folder=folder, versions=versions)
    return base.model_copy(update={"generation": _generation(run, base)})


def generation_settings(run: Run) -> dict[str, Any]:
    """Those of the run's base model, if it has one."""
    return _generation(run, base) if (base := base_model(run)) else {}


def _generation(run: Run, base: Base) -> dict[str, Any]:
    if base.generation is not None or not (base.folder or base.hub_id):
        return base.generation or {}
    if base.folder:
        content = run.files.read(f"{base.folder}/{_GENERATION}", 0, _LARGEST_CONFIG)
    else:
        _, answer = _ask_hub(run, base.hub_id, base.commit, _GENERATION)
        if not answer.is_success and answer.status_code != 404:
            raise Mistake(f"train.init_from: the hub answered {answer.status_code} for its {_GENERATION}.")
        content = answer.content if answer.is_success else None
    try:
        return dict(json.loads(content or b"{}"))
    except (ValueError, TypeError, RecursionError) as error:
        raise Mistake(f"train.init_from: its {_GENERATION} is no JSON object: {error}") from error


def _ask_hub(run: Run, name: str, revision: str, file: str) -> tuple[Any, Any]:
    """Its answers to HEAD and to GET."""
    import httpx

    variables = environment(run)
    hub = variables.get("HF_ENDPOINT") or "https://huggingface.co"
    address = f"{hub}/{name}/resolve/{quote(revision or 'main', safe='')}/{file}"
    try:
        with httpx.Client(follow_redirects=True, timeout=60) as client:
            # Mirrors of the hub name the commit only in answer to HEAD.
            seen, answer = (
                client.request(verb, address, headers=request_headers(address, variables))
                for verb in ("HEAD", "GET")
            )
    except httpx.HTTPError as error:
        raise Mistake(
            f"train.init_from: this machine can't reach the hub for {name} ({type(error).__name__}). "
            "Try again, or put the model in a folder on the cluster."
        ) from error
    return seen, answer


def _of_hub(run: Run, source: str) -> Base:
    name, _, revision = source.partition("@")
    seen, answer = _ask_hub(run, name, revision, "config.json")
    if not answer.is_success:
        raise Mistake(
            f'train.init_from: "{source}" is no run or folder here, and the hub answered '
            f"{answer.status_code} for it. "
            "Check its name; a private or gated one needs HF_TOKEN in `secrets`."
        )
    commits = (hop.headers.get("x-repo-commit") for hop in (*seen.history, seen))
    commit = next(filter(None, commits), revision or "main")
    base = Base(config=_parse(answer.content, name), hub_id=name, commit=commit)
    return base.model_copy(update={"generation": _generation(run, base)})


def _parse(content: bytes, where: str) -> dict[str, Any]:
    try:
        config = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise Mistake(f"train.init_from: the config.json of {where} isn't JSON: {error}") from error
    if not (isinstance(config, dict) and config.get("model_type") and config.get("vocab_size")):
        raise Mistake(
            f"train.init_from: the config.json of {where} lacks the model_type or vocab_size of a text model."
        )
    if config.get("quantization_config"):
        raise Mistake(f"train.init_from: {where} is quantized. Start from the model's unquantized weights.")
    return {key: value for key, value in config.items() if not key.startswith("_")} | {PRETRAINED: True}
