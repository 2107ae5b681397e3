"""What takes the space in a workdir, and what of that is safe to remove. When in doubt, it stays."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from blocks.cluster import Connection, Files
from blocks.job import SETTINGS_FILE
from jobs.contract.mirror import MIRRORED
from jobs.contract.model import MANIFEST, ConvertedModel, Exported, Manifest
from jobs.contract.paths import load_settings
from jobs.contract.train import Checkpoint, TrainJob
from tasks.data.sources import Listing
from tasks.lineage.training_state import checkpoints_in
from tasks.reporting.state import RunState, StageState
from tasks.runs.listing import has_unreadable_runs, is_followed, stored_states
from tasks.runtime.ledger import Ledger, read_whole
from tasks.runtime.submission import NAME_PREFIX

_HASH = r"[0-9a-f]{12}"
_SET_ASIDE = re.compile(r"(damaged|rolled-back)-step-\d+-\w{6}|\.(unfinished|restoring)-\w{12}")
_OUR_DATA = re.compile(r"(ledger|records)/.*|\d{5}[/.-].*|\.\d{5}.*")
_FINISHED = ("done", "cached")


class Removable(BaseModel):
    path: str
    why: str
    bytes: int = 0
    replaced_by: Checkpoint | None = Field(None, exclude=True)
    """It may go only if this is whole, of which its files' sizes are no proof."""


def space_taken(files: Files, workdir: str, name: str) -> dict[str, int]:
    """Return the space that each folder takes, the largest first."""
    tops = [f"{workdir}/{name}"] if name else [workdir, f"{workdir}/data"]
    parts = [
        f"{top}/{part}"
        for top, own in files.list_many(tops).items()
        for part, info in own.items()
        if info.is_folder
    ]
    usage = files.usage([part for part in parts if part not in tops])
    return {path: usage[path].bytes for path in sorted(usage, key=lambda path: -usage[path].bytes)}


def removable(connection: Connection, workdir: str, name: str = "") -> list[Removable]:
    """Find what is safe to remove in the workdir, or in one run and the intermediates that it has read."""
    files = connection.files
    live = [job.folder for job in connection.scheduler.live_jobs(NAME_PREFIX)]
    runs = [
        _Run(files, f"{workdir}/{each}", state, live) for each, state in stored_states(files, workdir).items()
    ]
    chosen = [run for run in runs if not name or run.dir == f"{workdir}/{name}"]
    found = [each for run in chosen if not run.is_live for each in (*run.set_aside(), *run.superseded())]
    # A run that prepares data may be about to read any of it, and a damaged account names none.
    is_unsure = any(run.state is None or (run.is_live and not run.has_tokens) for run in runs)
    if not (is_unsure or has_unreadable_runs(files, workdir)):
        shared = list(_shared_data(files, workdir, runs, live))
        found += [each for each in shared if not name or any(run.reads(each.path) for run in chosen)]
    # Each has a hash in its name, which a path to it holds however that is written.
    theirs = "\n".join(text for run in runs for text in run.users_paths())
    found = [each for each in found if each.path.rpartition("/")[2] not in theirs]
    usage = files.usage([each.path for each in found])
    return [each.model_copy(update={"bytes": usage[each.path].bytes}) for each in found if each.path in usage]


def remove(files: Files, doomed: list[Removable]) -> None:
    """Records first, so that nothing that is half removed passes for done."""
    files.remove_many([f"{each.path}/records" for each in doomed])
    files.remove_many([each.path for each in doomed])


@dataclass
class _Run:
    files: Files
    dir: str
    state: RunState | None
    live_folders: list[str] = field(repr=False)

    @cached_property
    def is_live(self) -> bool:
        """Whether the run may have a job, including one that is another user's and so isn't listed."""
        pointers = self.files.list_many([f"{self.dir}/live", f"{self.dir}/aside"])
        is_open = self.state is None or self.state.status == "running"
        has_job = any(folder.startswith(f"{self.dir}/") for folder in self.live_folders)
        return has_job or is_followed(self.state) or (is_open and any(pointers.values()))

    @property
    def has_tokens(self) -> bool:
        return self._stage("tokenize").status in _FINISHED or self._stage("train").status in (
            "running",
            *_FINISHED,
        )

    def reads(self, folder: str) -> bool:
        return any(f"{path}/".startswith(f"{folder}/") for path in self._data)

    def users_paths(self) -> Iterator[str]:
        """What its settings name, which may lie in a folder of ours."""
        yield from _texts(self.state.settings if self.state else {})
        names = [name for name in self.files.list(f"{self.dir}/sources") if name.startswith("text-")]
        for listing in read_whole(
            self.files, [f"{self.dir}/sources/{name}" for name in names], Listing
        ).values():
            yield from (file.location for file in listing.files)

    def set_aside(self) -> Iterator[Removable]:
        # With no whole checkpoint, a damaged one is all that might be rescued.
        for name in self.files.list(f"{self.dir}/checkpoints") if self._kept else ():
            if found := _SET_ASIDE.fullmatch(name):
                why = f"a checkpoint that is {found[1] or 'unfinished'}".replace("-", " ")
                yield Removable(
                    path=f"{self.dir}/checkpoints/{name}",
                    why=why,
                    replaced_by=[*self._kept.values()][-1] if found[1] else None,
                )

    def superseded(self) -> Iterator[Removable]:
        if self.state is None or self.state.status != "done":
            return
        outputs = [text for stage in self.state.stages.values() for text in _texts(stage.outputs)]
        listed = self.files.list_many([f"{self.dir}/convert", f"{self.dir}/export"])
        for folder in (f"{top}/{name}" for top, names in listed.items() for name in names):
            if not any(text.startswith(f"{folder}/") for text in outputs):
                step = self._step_of(folder)
                if step is not None and (source := self._kept.get(self._checkpoint_of(folder))):
                    why = f"superseded, and step {step:,} can give it again"
                    yield Removable(path=folder, why=why, replaced_by=source)

    def _checkpoint_of(self, folder: str) -> str:
        """The id of the checkpoint that a model or an export was made from, as its job was told."""
        attempt = Ledger(self.files, f"{folder}/ledger").latest()
        content = self.files.read(f"{attempt.job.folder}/{SETTINGS_FILE}") if attempt else None
        with suppress(ValueError, KeyError):
            job = json.loads(content or b"")
            if "checkpoint" in job:
                return str(job["checkpoint"]["id"])
            return self._checkpoint_of(f"{self.dir}/convert/{job['model']['fingerprint']}")
        return ""

    def _step_of(self, folder: str) -> int | None:
        """Return the step of a model or an export, if its folder holds nothing but what its record lists."""
        content = self.files.read(path := f"{folder}/records/0.json")
        record: ConvertedModel | Exported | None = None
        if record := ConvertedModel.if_whole(content, path, self.files.workdir):
            step = record.step
        elif record := Exported.if_whole(content, path, self.files.workdir):
            manifest = Manifest.if_whole(self.files.read(f"{record.path}/{MANIFEST}"), record.path)
            step = manifest.step if manifest else -1
        else:
            return None
        found = {
            f"{folder}/{name}": info for name, info in self.files.walk(folder).items() if not info.is_folder
        }
        own, written = record.sizes(), found[path].modified
        # Its owner may have added a file or edited the card.
        is_untouched = all(
            (each in own and info.modified <= written + 1)
            or each.startswith((f"{folder}/ledger/", f"{folder}/records/"))
            for each, info in found.items()
        )
        return step if is_untouched else None

    def _stage(self, name: str) -> StageState:
        return self.state.stages.get(name, StageState()) if self.state else StageState()

    @cached_property
    def _kept(self) -> dict[str, Checkpoint]:
        kept = checkpoints_in(self.files, self.dir)
        found = self.files.stat_many([path for each in kept for path in each.sizes()])
        return {
            each.id: each
            for each in kept
            if all(path in found and size in (None, found[path].size) for path, size in each.sizes().items())
        }

    @cached_property
    def _data(self) -> list[str]:
        """The shared paths that its stages and its last training job name."""
        stages = self.state.stages.values() if self.state else ()
        paths = [text for stage in stages for text in (*stage.ledgers, *_texts(stage.outputs))]
        last = Ledger(self.files, f"{self.dir}/train/ledger").latest()
        for folder in [last.job.folder if last else "", f"{self.dir}/{MIRRORED}"]:
            with suppress(ValidationError):
                path = f"{folder}/{SETTINGS_FILE}"
                content = self.files.read(path) if folder else None
                paths += load_settings(TrainJob, content or b"", path).corpus.prefixes
        return paths


def _shared_data(files: Files, workdir: str, runs: list[_Run], live: list[str]) -> Iterator[Removable]:
    data = f"{workdir}/data"
    if any(folder.startswith(f"{data}/") for folder in live):
        return
    for folder in _hashed(files, [f"{data}/downloads", f"{data}/texts", f"{data}/matches"]):
        if all(run.has_tokens for run in runs if run.reads(folder)) and _holds_only_ours(files, folder):
            yield Removable(path=folder, why="an intermediate, which no unfinished work needs")
    for folder in _hashed(files, _hashed(files, [f"{data}/tokens"])):
        if not any(run.reads(folder) for run in runs) and _holds_only_ours(files, folder):
            yield Removable(path=folder, why="tokens that no run uses")
    for folder in _hashed(
        files, [f"{data}/{kind}" for kind in ("benchmarks", "signatures", "drops", "classifiers", "scores")]
    ):
        if not any(run.reads(folder) for run in runs) and _holds_only_ours(files, folder):
            yield Removable(path=folder, why="curation that no run uses")


def _hashed(files: Files, tops: list[str]) -> list[str]:
    listed = files.list_many(tops)
    return [
        f"{top}/{name}"
        for top in tops
        for name in sorted(listed[top])
        if re.fullmatch(f"{_HASH}(-checked|-{_HASH})?", name)
    ]


def _holds_only_ours(files: Files, folder: str) -> bool:
    return all(info.is_folder or _OUR_DATA.fullmatch(name) for name, info in files.walk(folder).items())


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)
