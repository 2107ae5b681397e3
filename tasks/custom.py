"""A user's own command as a stage: `job` in a flow, and `custom_stages` in a run file."""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.resources import files as packaged
from typing import Any

from pydantic import BaseModel

from blocks.job import JobSpec
from blocks.parsing import parse_settings
from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import fingerprint
from jobs.contract.paths import StoredPath
from jobs.contract.records import Record
from jobs.contract.settings import refuse_bare_minutes
from jobs.contract.suggest import did_you_mean
from tasks.runtime.bundle import Bundle, read_bundle
from tasks.runtime.context import Context
from tasks.runtime.run import Run
from tasks.runtime.stage import stage
from tasks.runtime.work import Work
from tasks.settings import REFERENCE, CustomStage, JobSettings


class JobOutput(Record):
    """What a command of the user's left. `folder` was its `$PF_OUTPUT`."""

    folder: StoredPath

    def paths(self) -> list[str]:
        return [self.folder]


@stage(named_by="name", outputs=("folder",))
def job(
    ctx: Context,
    name: str,
    command: Sequence[str | os.PathLike[str] | float],
    *,
    files: Sequence[str | os.PathLike[str]] = (),
    inputs: Sequence[Any] = (),
    nodes: int = 1,
    resources: Mapping[str, Any] | None = None,
    image: str = "",
    env: Mapping[str, str] | None = None,
    internet: bool = False,
) -> JobOutput:
    """Run a command on the cluster, unless it has been run with the same files and inputs.

    Args:
        name: Its name in `status`, `logs` and the report.
        command: A list of arguments. `{python}` is the jobs' interpreter. It writes to `$PF_OUTPUT`.
        files: Files and folders of this machine, which are sent into its working folder.
        inputs: Other stages' results, and paths on the cluster. When one changes, the command runs again.
        nodes: The command runs once on each.
        resources: As in a run file. It gets GPUs only if `gpus_per_node` is given here.
        image: A container image, in place of the cluster's.
        env: Variables for the command.
        internet: It needs the internet, and runs where downloads do.
    """
    given = {"name": name, "run": _words(command), "files": _words(files), "nodes": nodes, "image": image}
    more = {"resources": resources, "env": env, "internet": internet}
    listed = inputs if isinstance(inputs, list | tuple) else [inputs]
    settings = parse_settings(JobSettings, given | more)
    refuse_bare_minutes("resources.time_limit", settings.resources.time_limit)
    return _run_command(ctx, settings, [_identity(ctx.run, each) for each in listed])


@stage(named_by="name", outputs=job.outputs)
def custom_stage(ctx: Context, name: str, upstream: list[Any]) -> JobOutput:
    """Run one of the run file's `custom_stages`."""
    custom = next(each for each in ctx.settings.custom_stages if each.name == name)
    known = {each: ctx.run.outputs[each] for each in ctx.settings.upstream_of(custom)}
    command = [word for written in custom.run for word in _filled(written, known, ctx.run.dry)]
    return _run_command(ctx, custom.model_copy(update={"run": command}), upstream)


def check_custom_stage(run: Run, custom: CustomStage, outputs: Mapping[str, Sequence[str]]) -> None:
    """`outputs` has the names that each stage before it gives."""
    where = f"custom_stages: {custom.name}"
    for name, output in custom.references():
        if name in outputs and output not in outputs[name]:
            hint = did_you_mean(output, outputs[name]) or f" It has {', '.join(outputs[name]) or 'none'}."
            raise Mistake(f'{where}: {name} has no output "{output}".{hint}')
        # Anything else in braces is the command's own text.
        if name not in outputs and any(output in each for each in outputs.values()):
            raise Mistake(f'{where}: no stage "{name}" comes before it.{did_you_mean(name, outputs)}')
    try:
        bundle_of(run, custom)
    except Mistake as error:
        raise Mistake(f"{where}: {error}") from error


def _words(values: Any) -> Any:
    """Anything but a list is left for the settings' own check to name."""
    if not isinstance(values, list | tuple):
        return values
    return [os.fspath(value) if isinstance(value, os.PathLike) else value for value in values]


def _filled(word: str, outputs: Mapping[str, Mapping[str, Any]], dry: bool) -> list[str]:
    """A list that is a whole argument becomes one for each item."""

    def value(found: re.Match[str]) -> Any:
        if found[1] not in outputs:
            return found[0]
        if found[2] not in outputs[found[1]] and not dry:
            raise Mistake(f'{found[1]} gave no output "{found[2]}" in this run.')
        return outputs[found[1]].get(found[2], f"<{found[1]}.{found[2]}>")

    def text(item: Any) -> str:
        return item if isinstance(item, str) else json.dumps(item)

    if (whole := REFERENCE.fullmatch(word)) and isinstance(items := value(whole), list):
        return [text(item) for item in items]
    return [REFERENCE.sub(lambda found: text(value(found)), word)]


def _identity(run: Run, value: Any) -> Any:
    """A result stands for itself, and a path for the sizes and times of what is there."""
    if isinstance(value, BaseModel | dict):
        return value
    if not isinstance(value, str | os.PathLike):
        raise Mistake(f"inputs: give other stages' results, or paths on the cluster, not {value!r:.60}.")
    path = run.cluster.locate(os.fspath(value))
    if (info := run.files.stat(path)) is None:
        raise Mistake(f"inputs: there is no {path} on the cluster.")
    found = run.files.walk(path) if info.is_folder else {"": info}
    return path, {name: (each.size, int(each.modified)) for name, each in found.items() if not each.is_folder}


def bundle_of(run: Run, settings: JobSettings) -> Bundle:
    """A custom stage's files are read once, so its job gets what was checked, however late it starts."""
    read = partial(read_bundle, settings.files, settings.files_from, run.secret_places(), run.cluster.workdir)
    return run.once(("files", settings.name), read) if isinstance(settings, CustomStage) else read()


def _run_command(ctx: Context, settings: JobSettings, inputs: list[Any]) -> JobOutput:
    run, bundle = ctx.run, bundle_of(ctx.run, settings)
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in bundle.contents.items()}
    key = fingerprint(settings.run, digests, inputs, settings.env, settings.image, settings.nodes)
    folder = f"{run.dir}/jobs/{settings.name}/{key}"
    record = JobOutput(folder=f"{folder}/output-").encode(f"{folder}/records/0.json", run.files.workdir)
    wrapper = {
        "command.sh": packaged("data").joinpath("custom", "command.sh").read_text(encoding="utf-8"),
        # The record is cut off in its last value. The wrapper appends the attempt's name, and closes it.
        "record.start": record.decode().rpartition('"')[0],
    }
    spec = JobSpec(
        ("sh", "command.sh", f"{folder}/output-", *settings.run),
        {**wrapper, **bundle.inputs()},
        nodes=settings.nodes,
        uses_gpus=settings.resources.gpus_per_node > 0,
        needs_internet=settings.internet,
        resources=settings.resources,
        env=settings.env,
    )
    if settings.image:
        spec = replace(spec, container=run.cluster.container.model_copy(update={"image": settings.image}))
    (output,) = ctx.execute(Work(spec, folder, JobOutput, lambda _: JobOutput(folder=f"{folder}/<output>")))
    ctx.outputs(folder=output.folder)
    ctx.report.asset(output.folder)
    return output
