"""Finding `all_reduce_perf`, or building it once for all of a workdir's runs."""

from blocks.job import JobSpec
from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import fingerprint
from jobs.validate.inventory import Inventory
from jobs.validate.text import last_line
from tasks.provision.training_site import training_container
from tasks.validate.checks import Checks, script_job

_DEADLINE = 1800


class NotBuilt(Mistake):
    """The program is missing, and couldn't be built."""


def find_or_build(checks: Checks, source: str, nodes: dict[str, Inventory]) -> str:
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
        [result] = checks.on([(builder,)], name, job, _DEADLINE)
        if result.ending.kind != "done":
            why = result.not_run or result.broke_off or last_line(result.log)
            raise NotBuilt(f"The {name} of nccl-tests failed ({why}). Its log is in {checks.folder}/{name}.")

    local = f"{folder}/source.tar.gz" if "://" in source else run.cluster.locate(source)
    if "://" in source:
        step("download", script_job("download.sh", source, local, needs_internet=True))
    step("build", script_job("build.sh", local, program))
    return program
