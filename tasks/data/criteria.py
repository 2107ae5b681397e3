"""What `data.curate` names outside the run file: benchmarks on the cluster, and filters on this machine."""

import re
from importlib.util import decode_source
from pathlib import Path

from jobs.contract.curate_settings import CurateSettings
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.filters import OWN_FILTER
from jobs.contract.records import Record
from jobs.contract.shards import SourceFile
from tasks.data.harness_tasks import check_task_names
from tasks.data.paths import find_files, missing
from tasks.runtime.run import Run

_KEY = "data.curate.decontaminate"
_LARGEST_FILTER = 1 << 20


class Criteria(Record):
    """Kept with the run, so that a controller or another machine needs no file of this one."""

    benchmarks: list[SourceFile] = []
    tasks: list[str] = []
    task_files: list[SourceFile] = []
    filter_files: dict[str, str] = {}
    """The text of each, by the path that its filter gives."""


def find_criteria(run: Run, settings: CurateSettings) -> Criteria:
    if run.dry:
        return Criteria(
            benchmarks=[SourceFile(location=run.cluster.locate(n)) for n in settings.decontaminate]
        )
    paths = {
        name: run.cluster.locate(name) for name in filter(None, [*settings.decontaminate, settings.task_dir])
    }
    found = find_files(run.files, list(paths.values()), run.cluster.workdir) if paths else {}
    tasks = [n for n in settings.decontaminate if paths[n] not in found and re.fullmatch(r"[\w-]+", n)]
    for name, path in paths.items():
        if name not in tasks and not found.get(path):
            key = "data.curate.task_dir" if name == settings.task_dir else _KEY
            raise Mistake(
                f"{key}: {f'{path} holds no files.' if path in found else missing(run.files, path)}",
                Cause.MISSING_INPUT,
            )
    if tasks and not settings.task_dir:
        check_task_names(tasks, set(), _KEY)
    own = filter(None, map(OWN_FILTER.fullmatch, settings.filters))
    return Criteria(
        benchmarks=[file for name in settings.decontaminate for file in found.get(paths[name], [])],
        tasks=tasks,
        task_files=found[paths[settings.task_dir]] if settings.task_dir and tasks else [],
        filter_files={named[1]: _filter_source(named[1], named[2]) for named in own},
    )


def _filter_source(path: str, function: str) -> str:
    """It is compiled here and never run, since it may import what only the cluster has."""
    try:
        if (file := Path(path).expanduser()).stat().st_size > _LARGEST_FILTER:
            raise Mistake(
                f"data.curate.filters: {path} is over 1 MiB. Have it read its data from the cluster."
            )
        source = decode_source(file.read_bytes())
        names = compile(source, path, "exec").co_names
    except OSError as error:
        raise Mistake(
            f"data.curate.filters: can't read {path}: {error.strerror}.", Cause.MISSING_INPUT
        ) from error
    except (SyntaxError, ValueError) as error:
        raise Mistake(f"data.curate.filters: {path} isn't Python: {error}") from error
    if function not in names:
        raise Mistake(f'data.curate.filters: {path} has no function "{function}".')
    return source
