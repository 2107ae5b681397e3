"""Submitting, releasing and cancelling Slurm jobs."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from blocks import containers
from blocks.cluster import Files, Unreachable
from blocks.job import JobRef, JobSpec, Status
from blocks.platforms import domain_size
from blocks.secrets import resolve_secret
from blocks.slurm import login_node, options, script
from blocks.slurm.commands import Commands, words_of
from blocks.slurm.fields import SlurmFields
from blocks.slurm.limits import Limits
from blocks.slurm.login_node import LoginNode, is_on_login_node
from blocks.slurm.nodes import node_rows
from blocks.slurm.poll import GROUPS_FILE, Poller
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause

_QUEUE_FULL = re.compile(r"(Max|Grp)Submit|queue (is )?full", re.IGNORECASE)
_ALREADY = re.compile(r"already (finished|complet)|Invalid job id", re.IGNORECASE)
_FIXES = {
    r"segment|topology": "Jobs keep to NVLink domains by --segment, which needs Slurm 24.05 and "
    "topology/block. Set `nodes_per_domain` to the size of its blocks, or to 0 to do without.",
    r"QOSMin": "Give this stage a `partition` or `qos` that takes jobs without GPUs, under `resources`.",
    r"time limit|MaxWall": "Change `time_limit`, or choose another partition or `qos`.",
    r"account": "Correct `account`: `sacctmgr show assoc user=$USER` lists yours.",
    r"qos": "Correct `qos`, or ask for less in the stage's `resources`.",
    r"partition": "Correct `partition`: `sinfo -s` lists them.",
    r"reservation": "Correct `reservation`: `scontrol show reservation` lists them.",
    r"feature": "Correct `constraint`: `sinfo -o %f` lists the nodes' features.",
    r"gres|generic resource": "Set `gpu_request` to gpus-per-node, gres or none, and check `gpu_type`.",
    r"node configuration|count|memory|processors": "Ask for no more nodes, `gpus_per_node`, `cpus` or "
    "`memory` than the partition has: `sinfo -o '%P %D %G %c %m'` shows that.",
    r"option": "Correct `sbatch_args`.",
}


def fix_for_refusal(why: str) -> str:
    return next((fix for words, fix in _FIXES.items() if re.search(words, why, re.IGNORECASE)), "")


class SlurmScheduler:
    def __init__(self, cluster: SlurmFields, commands: Commands, files: Files) -> None:
        self._cluster, self.commands, self._files = cluster, commands, files
        self._limits, self._poller = Limits(commands), Poller(commands)
        self._login_node = LoginNode(commands.shell, files)

    def room(self, job: JobSpec) -> int:
        return len(job.elements) if self._cluster.runs_on_login_node(job) else self._limits.room(job)

    def submit(self, job: JobSpec) -> str:
        job = self._without_unknown_exclusions(job)
        if options.is_pinned_by_exclusion(job, domain_size(self._cluster)):
            others = {row.name for row in node_rows(self.commands)}.difference(options.pinned_nodes(job))
            job = replace(job, excluded=tuple(sorted(others)))
        path = f"{job.folder}/{script.SCRIPT_FILE}"
        self._files.write(path, script.render(self._cluster, job).encode())
        if options.is_shared(job):
            self._files.write(f"{job.folder}/{GROUPS_FILE}", json.dumps(job.pinned).encode())
        secrets = {name: secret.get_secret_value() for name, secret in job.secrets.items()}
        secrets |= self._log_in_to_ngc(job)
        job_id = login_node.new_id() if self._cluster.runs_on_login_node(job) else self._sbatch(job, path)
        # Only now, so that no secret is left where no job leads to it. The job is still held.
        if secrets:
            text = script.secrets_text(secrets)
            self._files.write(f"{job.folder}/{script.SECRETS_FILE}", text.encode(), private=True)
        return job_id

    def release(self, job: JobRef) -> None:
        if is_on_login_node(job):
            self._login_node.release(job)
        elif job.id in self._named(job):
            result = self.commands.attempt("scontrol", "release", job.id)
            # It also complains of a job that runs already, or is released but can't run.
            if result.code and self._named(job).get(job.id) == "JobHeldUser":
                raise Mistake(f"Slurm wouldn't release job {job.id}: {words_of(result)}.")

    def cancel_namesakes(self, job: JobRef) -> None:
        query = ("squeue", "--noheader", "--all", "--me", f"--name={job.name}", "--format=%F|%Z")
        rows = (line.partition("|") for line in self.commands.lines(*query))
        others = {job_id: folder for job_id, _, folder in rows if folder and job_id != job.id}
        for other in others:
            self._scancel(other)
        for rival in self._on_login_node():
            if rival.name == job.name and rival.id != job.id:
                self._login_node.cancel(rival)
        for folder in others.values():
            self._remove_secrets(folder)

    def live_jobs(self, prefix: str) -> list[JobRef]:
        # Slurm knows an array's indexes, and not the elements that they stand for.
        lines = self.commands.lines("squeue", "--noheader", "--all", "--me", "--format=%F|%j|%Z")
        rows = dict.fromkeys(tuple(line.split("|", 2)) for line in lines if line.count("|") >= 2)
        queued = [JobRef(id=job_id, name=name, folder=folder, elements=()) for job_id, name, folder in rows]
        return [job for job in queued + self._login_node.live_jobs() if job.name.startswith(prefix)]

    def poll(self, jobs: Sequence[JobRef]) -> dict[str, dict[int, Status]]:
        statuses = self._poller.poll([job for job in jobs if not is_on_login_node(job)])
        return statuses | {job.id: self._login_node.poll(job) for job in jobs if is_on_login_node(job)}

    def cancel(self, job: JobRef) -> None:
        if is_on_login_node(job):
            self._login_node.cancel(job)
        elif job.id in self._named(job):
            self._scancel(job.id)

    def clean_up(self, job: JobRef) -> None:
        self._remove_secrets(job.folder)

    def all_jobs(self) -> list[str]:
        return [row[0] for row in self.commands.rows("squeue", "--noheader", "--all", "--format=%i|")]

    def _on_login_node(self) -> list[JobRef]:
        return self._login_node.live_jobs() if self._cluster.internet == "login" else []

    def _remove_secrets(self, folder: str) -> None:
        self._files.remove(f"{folder}/{script.SECRETS_FILE}")

    def _named(self, job: JobRef) -> dict[str, str]:
        """The live jobs of this name, and why each waits. An id alone may by now belong to another job."""
        query = ("squeue", "--noheader", "--all", f"--name={job.name}", "--format=%F|%r")
        return {row[0]: row[1] for row in self.commands.rows(*query)}

    def _scancel(self, job_id: str) -> None:
        result = self.commands.attempt("scancel", job_id)
        if result.code and not all(_ALREADY.search(line) for line in result.errors.splitlines()):
            raise Mistake(f"Slurm wouldn't cancel job {job_id}: {words_of(result)}.")

    def _sbatch(self, job: JobSpec, path: str) -> str:
        # The script has the same options, but a user's SBATCH_ variables would win over those.
        asked = options.sbatch_options(job, domain_size(self._cluster))
        result = self.commands.attempt("sbatch", "--parsable", *asked, path)
        if result.code == 0:
            if ids := re.findall(
                r"^(?:Submitted batch job )?(\d+)(?:;\S+)?\s*$", result.output, re.MULTILINE
            ):
                return ids[-1]
            raise Unreachable(f"sbatch gave no job id, but: {result.output.strip()[-200:]!r}.")
        why = words_of(result)
        if _QUEUE_FULL.search(why):
            self._limits.refused(job)
            raise Unreachable(f"Slurm takes no more of your jobs for now: {why}.", Cause.QUEUE_FULL)
        raise Mistake(f"Slurm refused the job: {why}.\n{fix_for_refusal(why)}".strip(), Cause.REFUSED)

    def _without_unknown_exclusions(self, job: JobSpec) -> JobSpec:
        """Slurm refuses to exclude a node that has since left the cluster."""
        if not job.excluded:
            return job
        known = {row.name for row in node_rows(self.commands)}
        return replace(job, excluded=tuple(name for name in job.excluded if name in known))

    def _log_in_to_ngc(self, job: JobSpec) -> dict[str, str]:
        """The variables by which the container's runtime finds the key. For enroot it is put in a file."""
        container = script.container_of(self._cluster, job)
        if not (self._cluster.ngc_key and containers.is_from_ngc(container)):
            return {}
        key = resolve_secret(self._cluster.ngc_key).get_secret_value()
        if len(key.split()) != 1:
            raise Mistake(f"The NGC key in {self._cluster.ngc_key} must be one word.")
        if container.runtime == "apptainer":
            return {"APPTAINER_DOCKER_USERNAME": containers.NGC_USER, "APPTAINER_DOCKER_PASSWORD": key}
        usual = 'printf %s "${ENROOT_CONFIG_PATH:-${XDG_CONFIG_HOME:-$HOME/.config}/enroot}"'
        folder = self._cluster.env.get("ENROOT_CONFIG_PATH") or self.commands.shell.script(usual).output
        path = f"{folder}/.credentials"
        before = (self._files.read(path) or b"").decode(errors="surrogateescape")
        if (after := containers.with_ngc_login(before, key)) != before:
            self._files.write(path, after.encode(errors="surrogateescape"), private=True)
        # A site's enroot.conf may name another folder, as both of AWS's do. The variable wins over that.
        return {"ENROOT_CONFIG_PATH": folder}
