"""What `data.curate` names outside the run file: files on the cluster, and functions on this machine."""

import re
from importlib.util import decode_source
from pathlib import Path

from jobs.contract.curate_settings import CurateSettings
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.fingerprints import fingerprint
from jobs.contract.records import Record
from jobs.contract.shards import SourceFile
from jobs.contract.tokenizer_files import is_hub_id
from tasks.data.harness_tasks import check_task_names
from tasks.data.paths import find_files, missing
from tasks.runtime.run import Run

_SECTION = "data.curate"
_LARGEST_FILTER = 1 << 20
_FILE_ENDINGS = r"txt|csv|tsv|list|hosts|gz|zst|xz|bz2|json|jsonl|bin|ftz"
_DOMAIN = re.compile(rf"(https?://)?[*.]*[\w-]+(\.[\w-]+)*\.(?!({_FILE_ENDINGS})$)[\w-]+/?|\.\w+")


class Criteria(Record):
    """Kept with the run, so that a controller or another machine needs no file of this one."""

    benchmarks: list[SourceFile] = []
    tasks: list[str] = []
    task_files: list[SourceFile] = []
    filter_files: dict[str, str] = {}
    """The text of each, by the path that its filter or its entry of `redact` gives."""
    domains: list[str] = []
    domain_files: list[SourceFile] = []
    good: list[SourceFile] = []
    model_files: list[SourceFile] = []
    """Those of `quality.model`, unless that is a hub id."""

    @property
    def has_fasttext_model(self) -> bool:
        return len(self.model_files) == 1


def criteria_name(settings: CurateSettings) -> str:
    """The same for settings that name the same things."""
    quality = settings.quality and [settings.quality.good, settings.quality.model]
    more = [
        [each[0] for each in settings.own_functions if each[0] in settings.redact],
        settings.block_domains,
        quality,
    ]
    named = [settings.filters, settings.decontaminate, settings.task_dir, *more * any(more)]
    return f"criteria-{fingerprint(*named)}"


def find_criteria(run: Run, settings: CurateSettings) -> Criteria:
    good, model = (settings.quality.good, settings.quality.model) if settings.quality else ([], "")
    domains = [each for each in settings.block_domains if _DOMAIN.fullmatch(each)]
    names = {
        "decontaminate": settings.decontaminate,
        "task_dir": [settings.task_dir] * bool(settings.task_dir),
        "block_domains": [each for each in settings.block_domains if each not in domains],
        "quality.good": good,
        "quality.model": [model] * bool(model),
    }
    found = _find(run, [name for own in names.values() for name in own])
    tasks = [name for name in settings.decontaminate if name not in found and re.fullmatch(r"[\w-]+", name)]
    is_on_hub = model not in found and is_hub_id(model) and not re.search(rf"\.({_FILE_ENDINGS})$", model)
    for key, own in names.items():
        for name in (
            each for each in own if not (found.get(each) or each in tasks or (each == model and is_on_hub))
        ):
            path = run.cluster.locate(name)
            problem = f"{path} holds no files." if name in found else missing(run.files, path)
            raise Mistake(f"{_SECTION}.{key}: {problem}", Cause.MISSING_INPUT)
    if tasks and not settings.task_dir:
        check_task_names(tasks, set(), f"{_SECTION}.decontaminate")
    files = {key: [file for name in own for file in found.get(name, [])] for key, own in names.items()}
    if files["quality.model"][1:] and all(each.name != "config.json" for each in files["quality.model"]):
        raise Mistake(
            f"{_SECTION}.quality.model: {model} is neither one fastText file nor a folder with a config.json."
        )
    return Criteria(
        benchmarks=files["decontaminate"],
        tasks=tasks,
        task_files=files["task_dir"] if tasks else [],
        filter_files={} if run.dry else _function_sources(settings),
        domains=domains,
        domain_files=files["block_domains"],
        good=files["quality.good"],
        model_files=files["quality.model"],
    )


def _find(run: Run, names: list[str]) -> dict[str, list[SourceFile]]:
    """By name, without those that match nothing. A dry run takes each for one file."""
    paths = {name: run.cluster.locate(name) for name in names}
    if run.dry or not names:
        return {name: [SourceFile(location=path)] for name, path in paths.items()}
    found = find_files(run.files, list(paths.values()), run.cluster.workdir)
    return {name: found[path] for name, path in paths.items() if path in found}


def _function_sources(settings: CurateSettings) -> dict[str, str]:
    return {
        each[1]: _source(
            f"{_SECTION}.{'filters' if each[0] in settings.filters else 'redact'}", each[1], each[2]
        )
        for each in settings.own_functions
    }


def _source(key: str, path: str, function: str) -> str:
    """It is compiled here and never run, since it may import what only the cluster has."""
    try:
        if (file := Path(path).expanduser()).stat().st_size > _LARGEST_FILTER:
            raise Mistake(f"{key}: {path} is over 1 MiB. Have it read its data from the cluster.")
        source = decode_source(file.read_bytes())
        names = compile(source, path, "exec").co_names
    except OSError as error:
        raise Mistake(f"{key}: can't read {path}: {error.strerror}.", Cause.MISSING_INPUT) from error
    except (SyntaxError, ValueError) as error:
        raise Mistake(f"{key}: {path} isn't Python: {error}") from error
    if function not in names:
        raise Mistake(f'{key}: {path} has no function "{function}".')
    return source
