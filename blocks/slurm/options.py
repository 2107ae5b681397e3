"""From a job to the options of sbatch and srun. Each option is one word."""

import math
import re

from blocks.job import JobSpec, Resources
from blocks.platforms import segment_size
from blocks.slurm.nodes import reservation_name
from blocks.slurm.parse import fold
from jobs.contract.errors import Mistake

_SBATCH_OURS = (
    "--array --chdir --clusters --error --hold --job-name --output --requeue --test-only --wait --wrap "
    "--nodelist --nodes -a -D -M -e -H -J -N -o -w -W"
)
_SRUN_OURS = "--chdir --error --output -D -e -o"


def is_array(job: JobSpec) -> bool:
    return len(job.elements) > 1 and not job.pinned


def slurm_log(folder: str, index: int | str) -> str:
    """Takes only what Slurm itself says of an array element, so no program's output can pass for that."""
    return f"{folder}/slurm-{index}.out"


def pinned_nodes(job: JobSpec) -> list[str]:
    return [node for element in job.elements for node in job.pinned.get(element, ())]


def is_pinned_by_exclusion(job: JobSpec, domain: int) -> bool:
    """Whether the job gets its nodes by excluding all others, which the scheduler then puts in `excluded`.

    Slurm's block topology refuses a `--nodelist` that spans blocks where one would do, and before 25.11 also
    one beside `--segment`.
    """
    return bool(domain) and len(pinned_nodes(job)) > 1


def sbatch_options(job: JobSpec, domain: int = 0) -> list[str]:
    """`domain` is how many nodes share an NVLink domain."""
    resources, pinned = job.resources, pinned_nodes(job)
    by_exclusion = is_pinned_by_exclusion(job, domain)
    limit = f"%{resources.max_parallel}" if resources.max_parallel else ""
    extra = _extra("sbatch_args", resources.sbatch_args, _SBATCH_OURS)
    if domain and (pinned or job.nodes == 1):
        # The user's size is for training, and wouldn't divide these.
        extra = [option for option in extra if not option.startswith("--segment=")]
    # sbatch keeps only the last --exclude, so the user's would bring back the nodes that failed.
    exclusions = {
        option: match[1] for option in extra if (match := re.fullmatch("(?:--exclude=|-x)(.+)", option))
    }
    valued = {
        "job-name": job.name,
        "chdir": job.folder,
        "output": slurm_log(job.folder.replace("%", "%%"), "%a" if is_array(job) else 0),
        "open-mode": "append",
        "array": f"0-{len(job.elements) - 1}{limit}" if is_array(job) else "",
        "nodes": len(pinned) or job.nodes,
        "nodelist": "" if by_exclusion else ",".join(pinned),
        "exclude": fold(job.excluded) * by_exclusion
        if pinned
        else ",".join([*job.excluded, *exclusions.values()]),
        "segment": int(by_exclusion)
        if pinned
        else domain and job.nodes > 1 and segment_size(job.nodes, domain),
        "ntasks-per-node": job.tasks_per_node,
        "cpus-per-task": _cpus_per_task(job),
        # An exclusive node's memory would otherwise stay at the site's default for one core.
        "mem": resources.memory or ("0" if resources.exclusive and not _sets_memory(resources) else ""),
        "time": _clock(resources.time_limit),
        **{key: getattr(resources, key) for key in ("partition", "account", "qos", "constraint")},
        "reservation": reservation_name(job.reserved) if job.reserved else resources.reservation,
    }
    flags = {
        "hold": True,
        "no-requeue": True,
        "exclusive": resources.exclusive,
        "no-kill": is_shared(job) or job.outlives_nodes,
    }
    for key, value in valued.items():
        _refuse_unprintable(key, str(value))
    return [
        *(f"--{key}={value}" for key, value in valued.items() if value),
        *(f"--{flag}" for flag, wanted in flags.items() if wanted),
        *_gpu_options(job),
        *(option for option in extra if option not in exclusions),
        # Last, since sbatch keeps only the last --dependency.
        *([f"--dependency=afternotok:{job.after.id}", "--kill-on-invalid-dep=yes"] if job.after else []),
    ]


def is_shared(job: JobSpec) -> bool:
    """Whether the job's elements are steps of one allocation, which must outlive the failure of a node."""
    return len(job.elements) > 1 and bool(job.pinned)


def srun_options(job: JobSpec, mpi: str) -> list[str]:
    cpus = _cpus_per_task(job)
    return [
        f"--ntasks-per-node={job.tasks_per_node}",
        # From Slurm 22.05 on, srun doesn't take this over from sbatch.
        *([f"--cpus-per-task={cpus}"] if cpus else []),
        *([f"--mpi={mpi}"] if job.mpi else []),
        *(["--no-kill", "--kill-on-bad-exit=0"] if job.outlives_nodes else ["--kill-on-bad-exit=1"]),
        # A site's WaitTime would end the other ranks soon after the first is done.
        "--wait=0",
        "--export=ALL",
        *_gpu_options(job),
        *_extra("srun_args", job.resources.srun_args, _SRUN_OURS),
    ]


def _cpus_per_task(job: JobSpec) -> int:
    return job.resources.cpus and max(1, job.resources.cpus // job.tasks_per_node)


def _sets_memory(resources: Resources) -> bool:
    return any(word.startswith(("--mem=", "--mem-per", "--mem ")) for word in resources.sbatch_args)


def _clock(seconds: float) -> str:
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    return f"{hours // 24}-{hours % 24:02d}:{minutes:02d}:00" if seconds else ""


def _gpu_options(job: JobSpec) -> list[str]:
    kind, request = job.resources.gpu_type, job.resources.gpu_request
    _refuse_unprintable("gpu_type", kind)
    count = f"{kind}:{job.gpus}" if kind else job.gpus
    if not job.gpus or request == "none":
        return []
    return [f"--gres=gpu:{count}" if request == "gres" else f"--gpus-per-node={count}"]


def _extra(setting: str, words: list[str], ours: str) -> list[str]:
    """Takes `--key=value`, `--key value`, or the two as separate items."""
    options: list[str] = []
    for word in words:
        _refuse_unprintable(setting, word)
        if spaced := re.fullmatch(r"(--?[\w-]+) +(.+)", word):
            options.append(_with_value(spaced[1], spaced[2]))
        elif re.match(r"--?[A-Za-z]", word):
            options.append(word)
        elif options and re.fullmatch(r"--[\w-]+|-\w", options[-1]):
            options[-1] = _with_value(options[-1], word)
        else:
            raise Mistake(f"{setting} has {word!r}, which isn't an option. Write each as --key=value.")
    for option in options:
        name = option.partition("=")[0] if option.startswith("--") else option[:2]
        if name in ours.split():
            raise Mistake(f"{setting} can't have {name}: the flow needs that to find and follow its jobs.")
    return options


def _with_value(option: str, value: str) -> str:
    return f"{option}={value}" if option.startswith("--") else f"{option}{value}"


def _refuse_unprintable(setting: str, value: str) -> None:
    if not value.isprintable():
        raise Mistake(f"{setting} is {value!r}. Slurm can't take a line break or a control character there.")
