"""How much one submission may hold, by the site's limits."""

import re
import threading
from functools import cached_property
from itertools import accumulate

from blocks.job import JobSpec
from blocks.slurm.commands import Commands
from blocks.slurm.nodes import in_partition, node_rows


class Limits:
    def __init__(self, commands: Commands) -> None:
        self._commands = commands
        self._below_refusal: list[int] = []
        self._lock = threading.Lock()

    def room(self, job: JobSpec) -> int:
        if len(job.elements) == 1:
            return 1
        limits = self._pinned_limits(job) if job.pinned else self._array_limits(job)
        with self._lock:
            # Kept for a job that it cuts short, so that another stage's small array doesn't use it up.
            if not job.pinned and any(limit < len(job.elements) for limit in self._below_refusal):
                limits, self._below_refusal = limits + self._below_refusal, []
        return max(1, min([len(job.elements), *limits]))

    def refused(self, job: JobSpec) -> None:
        """A limit that can't be read, such as a parent account's, is found by halving."""
        with self._lock:
            self._below_refusal = [len(job.elements) // 2]

    @cached_property
    def _config(self) -> dict[str, str]:
        return self._commands.settings("config")

    @cached_property
    def _user(self) -> str:
        return self._commands.shell.run("id", "-un").output.strip()

    def _pinned_limits(self, job: JobSpec) -> list[int]:
        members = in_partition(node_rows(self._commands), job.resources.partition)
        most = _numbers([node.most_nodes for node in members[:1]])
        totals = list(accumulate(job.node_count(element) for element in job.elements))
        fitting = [sum(total <= limit for total in totals) for limit in most]
        return fitting + ([job.resources.max_parallel] if job.resources.max_parallel else [])

    def _array_limits(self, job: JobSpec) -> list[int]:
        tasks = re.findall(r"max_array_tasks=(\d+)", self._config.get("SchedulerParameters", ""))
        limits = _numbers([self._config.get("MaxArraySize", ""), *tasks])
        if submit_limits := self._submit_limits(job):
            queued = self._commands.rows("squeue", "--noheader", "--all", "--array", "--me", "--format=%i|")
            limits.append(min(submit_limits) - len(queued))
        return limits

    def _submit_limits(self, job: JobSpec) -> list[int]:
        """Return the submit limits of the user's associations and QoS, and of the partition's QoS.

        The lowest may not apply.
        """
        if not re.search("limits|safe|all", self._config.get("AccountingStorageEnforce", "")):
            return []
        resources, show = job.resources, ("sacctmgr", "--noheader", "--parsable2", "show")
        columns = "format=Account,DefaultQOS,MaxSubmitJobs,GrpSubmitJobs"
        associations = [
            row
            for row in self._commands.optional_rows(*show, "assoc", f"user={self._user}", columns)
            if resources.account in ("", row[0])
        ]
        names = {resources.qos} if resources.qos else {row[1] or "normal" for row in associations}
        for partition in filter(None, resources.partition.split(",")):
            names.add(self._commands.settings("partition", partition).get("QoS", ""))
        columns = "format=Name,MaxSubmitJobsPerUser,MaxSubmitJobsPerAccount,GrpSubmitJobs"
        qualities = [
            row[1:] for row in self._commands.optional_rows(*show, "qos", columns) if row[0] in names
        ]
        return _numbers([field for row in [*(row[2:] for row in associations), *qualities] for field in row])


def _numbers(fields: list[str]) -> list[int]:
    return [int(field) for field in fields if field.isdigit()]
