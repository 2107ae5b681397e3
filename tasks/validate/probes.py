"""The two all_reduce probes: nccl-tests' `all_reduce_perf`, which is built if it is missing, and torch's.

This module chooses one, describes its job and its limits, and reads a group's result from its log.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from blocks.job import JobSpec
from blocks.mock.hardware import SIMULATED_FLOOR, SIMULATED_NVLINK_FLOOR
from blocks.platforms import Floor, domain_size, load_platform
from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import fingerprint
from jobs.contract.validation import Pair, ValidationSettings
from jobs.validate import nccl
from jobs.validate.inventory import Inventory
from jobs.validate.text import last_line
from tasks.provision.training_site import training_container, training_python
from tasks.runtime.run import Run
from tasks.validate.checks import Checks, Result, resources_of, script_job
from tasks.validate.pairing import Group, Rules

_GPU_MIB, _CPU_MIB = 1024, 4
_MARK = re.compile(r"probe\.sh (began|ended by itself) on (\S+)\n?")
_BUILD_DEADLINE = 1800


@dataclass(frozen=True)
class Probe:
    job: JobSpec
    rules: Rules
    ranks_per_node: int
    method: str
    """Nights can be compared only under one method. Empty on CPUs, whose speed is noise."""
    floor_across_domains: float = 0

    def run(self, checks: Checks, groups: Sequence[Group], name: str, deadline: float) -> list[Result]:
        return checks.on(groups, name, self.job, deadline, _began)

    def measure(self, result: Result, round_number: int) -> Pair:
        found = nccl.read(_MARK.sub("", result.log))
        outcome, detail = self._outcome(result, found)
        return Pair(
            nodes=result.nodes,
            round=round_number,
            result=outcome,
            bandwidth=found.busbw_at_largest if outcome == "pass" else None,
            detail=detail,
            on_sockets=tuple(node for node in result.nodes if found.networks.get(node) == "Socket"),
        )

    def _outcome(
        self, result: Result, found: nccl.NcclResult
    ) -> tuple[Literal["pass", "wrong", "error", "not_run"], str]:
        nodes, ranks = len(result.nodes), sum(found.hosts.values())
        if found.wrong:
            return "wrong", f"{found.wrong} wrong values"
        if result.not_run:
            return "not_run", result.not_run
        if not result.began:
            said = last_line(_MARK.sub("", result.log)) or f"the job {result.ending.message}"
            return "not_run", f"it wasn't launched on every node: {said}"
        if result.ended_early or found.verdict != "pass":
            return "error", result.ended_early or found.reason
        if ranks < nodes * self.ranks_per_node or len(found.hosts) != nodes:
            return (
                "error",
                f"it saw {ranks} of {nodes * self.ranks_per_node} ranks, on {len(found.hosts)} hosts",
            )
        if found.wrong is None:
            return "error", "it didn't check its values"
        if result.ending.kind != "done":
            return "error", f"the job {result.ending.message}"
        return "pass", ""


def _began(result: Result) -> bool:
    """A probe that fails at once on one node has run, though its partners may not have started yet."""
    marks = _MARK.findall(result.log)
    failed_by_itself = any(what != "began" for what, _ in marks)
    return (
        result.ending.kind == "done" or failed_by_itself or {node for _, node in marks} >= set(result.nodes)
    )


def choose_probe(
    checks: Checks, settings: ValidationSettings, nodes: dict[str, Inventory], gpus: int
) -> Probe:
    run = checks.run
    program = ""
    if settings.probe == "nccl-tests" or (settings.probe == "auto" and gpus and run.cluster.runs_mpi):
        program = _all_reduce_perf(checks, settings, nodes)
    real_gpus = resources_of(run).gpus_per_node
    ranks = gpus if program else real_gpus
    floor, across = _floors(run, ranks, simulated=run.cluster.simulated and bool(program))
    mib = settings.message_mib or floor.mib or (_GPU_MIB if ranks else _CPU_MIB)
    # On two nodes, trees report more than the wire carries. A published floor keeps its own algorithm.
    algorithm = floor.algorithm if floor.bandwidth else "Ring"
    env = {"NCCL_DEBUG": "INFO"} | ({"NCCL_ALGO": algorithm} if algorithm else {})
    if program:
        arguments = (program, *_sizes(mib), "-g", "1", "-c", "1")
        job = script_job("probe.sh", *arguments, env=env, mpi=True, tasks_per_node=max(real_gpus, 1))
    else:
        timeout = ("--timeout", f"{settings.nccl_timeout:g}")
        job = script_job(
            "probe.sh", training_python(run), "-m", "jobs.validate.probe", *_sizes(mib), *timeout, env=env
        )
    rules = Rules(
        floor=settings.min_bandwidth or (floor.bandwidth if mib >= floor.mib else 0),
        share_of_median=settings.min_share_of_median or (Rules.share_of_median if ranks else 0.1),
        group_size=settings.group_size,
        round_robin=settings.round_robin,
    )
    method = fingerprint(bool(program), ranks, mib, algorithm, settings.group_size) if ranks else ""
    across = settings.min_bandwidth_across or (across if mib >= floor.mib else 0)
    return Probe(job, rules, max(ranks, 1), method, across)


def _floors(run: Run, gpus: int, simulated: bool) -> tuple[Floor, float]:
    """The floor for two neighbours, and the least bandwidth between NVLink domains."""
    platform, has_domains = load_platform(run.cluster.platform), bool(domain_size(run.cluster))
    if simulated:
        within = SIMULATED_NVLINK_FLOOR if has_domains else SIMULATED_FLOOR
        return Floor(bandwidth=within, mib=_GPU_MIB), SIMULATED_FLOOR
    if gpus < platform.gpus_per_node:
        return Floor(), 0
    if platform.nodes_per_domain and not has_domains:
        return platform.floor.model_copy(update={"bandwidth": platform.floor_across_domains}), 0
    return platform.floor, platform.floor_across_domains


def _sizes(mib: int) -> Sequence[str]:
    """Return the options for sizes from about 1 KiB up, since wrong values can show at one middle
    size alone.
    """
    smallest = largest = mib * 2**20
    while smallest > 1024 and smallest % 8 == 0:
        smallest //= 2
    return "-b", str(smallest), "-e", str(largest), "-f", "2", "-n", "10"


def _all_reduce_perf(checks: Checks, settings: ValidationSettings, nodes: dict[str, Inventory]) -> str:
    """Return the path of all_reduce_perf, or nothing if the torch probe stands in."""
    try:
        return _find_or_build(checks, settings.nccl_tests_source, nodes)
    except BuildFailed as error:
        if settings.probe == "nccl-tests":
            advice = "Put all_reduce_perf on the nodes' PATH, or set validation.probe to torch."
            raise Mistake(f"{error}\n{advice}") from error
        checks.ctx.report.note(f"{error} The torch probe is used instead.")
        return ""


class BuildFailed(Mistake):
    """The program is missing, and couldn't be built."""


def _find_or_build(checks: Checks, source: str, nodes: dict[str, Inventory]) -> str:
    """The program, as the nodes can run it."""
    run = checks.run
    if run.cluster.simulated:
        return "all_reduce_perf"
    # NGC's images have both, and only the first spans nodes.
    for name in ("all_reduce_perf_mpi", "all_reduce_perf"):
        if all(name in node.tools for node in nodes.values()):
            return name
    builder, contents = next(iter(nodes.items()))
    # A binary fits the GPUs and libraries that it was built with.
    image = (training_container(run) or run.cluster.container).image
    setting = [image, *(contents.facts.get(key) for key in ("gpu", "nccl", "mpi"))]
    folder = f"{run.cluster.workdir}/tools/nccl-tests-{fingerprint(source, setting)}"
    program = f"{folder}/all_reduce_perf"
    if run.files.stat(program):
        return program

    def step(name: str, job: JobSpec) -> None:
        checks.ctx.report.progress(None, f"{name} of nccl-tests")
        [result] = checks.on([(builder,)], name, job, _BUILD_DEADLINE)
        if result.ending.kind != "done":
            why = result.not_run or result.ended_early or last_line(result.log)
            raise BuildFailed(
                f"The {name} of nccl-tests failed ({why}). Its log is in {checks.folder}/{name}."
            )

    local = f"{folder}/source.tar.gz" if "://" in source else run.cluster.locate(source)
    if "://" in source:
        step("download", script_job("download.sh", source, local, needs_internet=True))
    step("build", script_job("build.sh", local, program))
    return program
