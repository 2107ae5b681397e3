"""Running Slurm's commands, and telling a scheduler that is away from one that says no."""

import re
from collections.abc import Sequence

from blocks.cluster import Unreachable
from blocks.job import FLOW_LOGINS
from blocks.ssh.shell import CommandResult, Shell, join
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause

WITHOUT_LOGINS = f"unset {' '.join(FLOW_LOGINS)};"
"""sbatch gives its variables to the job, and Slurm stores them."""
_AWAY = re.compile(
    r"timed out|unable to contact|connect failure|connection (refused|reset)|zero bytes|standby mode|munge"
    r"|temporarily (unavailable|unable|disabled)|transport endpoint|communication"
    r"|unexpected (missing|message)|protocol authentication|rate limit|i/o error",
    re.IGNORECASE,
)
# A user's own SQUEUE_PARTITION would hide jobs, and the SLURM_ variables of an allocation that
# the flow itself runs in would leak into its jobs.
_CLEAN_ENVIRONMENT = """
[ -z "$SLURM_JOB_ID" ] || unset TMPDIR CUDA_VISIBLE_DEVICES GPU_DEVICE_ORDINAL NVIDIA_VISIBLE_DEVICES
for name in $(compgen -e); do
  case $name in
    SLURM_CONF* | SLURM_JWT | SLURM_CLUSTERS | SLURM_HOME | SLURM_ROOT) ;;
    SQUEUE_* | SACCT_* | SINFO_* | SCANCEL_* | SLURM_* | SLURMD_* | SRUN_DEBUG) unset "$name" ;;
    SBATCH_ARRAY_INX | SBATCH_ERROR | SBATCH_WAIT) unset "$name" ;;
  esac
done
"""


def shell_setup(modules: Sequence[str]) -> str:
    """Runs once in each new shell."""
    loads = [
        f"{join(['module', 'add', name])} || PF_MISSING_MODULES+={join([f' {name}'])}" for name in modules
    ]
    return "\n".join([*loads, "command -v sbatch || module add slurm", _CLEAN_ENVIRONMENT])


class Commands:
    def __init__(self, shell: Shell) -> None:
        self.shell = shell

    def attempt(self, *command: str) -> CommandResult:
        """The result, even a refusal. Raises if Slurm is missing or didn't answer."""
        result = self.shell.script(f"{WITHOUT_LOGINS} {join(command)}")
        if result.code == 127:
            raise Mistake(
                f"{_program(command)} isn't on the PATH of a login shell on {self.shell.name}. "
                "Name Slurm's module in `modules`, or give the login node in `ssh`.",
                Cause.NO_SLURM,
            )
        if result.code and (128 < result.code < 255 or _AWAY.search(result.errors)):
            raise Unreachable(f"Slurm didn't answer {_program(command)}: {words_of(result)}.")
        return result

    def lines(self, *command: str, empty_if: str = "") -> list[str]:
        """A query that fails says nothing, so it raises `Unreachable`."""
        result = self.attempt(*command)
        if result.code and not (empty_if and empty_if in result.errors):
            raise Unreachable(f"{_program(command)} failed: {words_of(result)}.")
        return result.output.splitlines()

    def rows(self, *command: str, empty_if: str = "") -> list[list[str]]:
        """A query's lines, split on `|`."""
        lines = self.lines(*command, empty_if=empty_if)
        return [[field.strip() for field in line.split("|")] for line in lines if "|" in line]

    def optional_rows(self, *command: str) -> list[list[str]]:
        """Run an accounting command.

        It gives no rows where a site has accounting off, down or not installed.
        """
        result = self.shell.run(*command)
        return [] if result.code else [line.split("|") for line in result.output.splitlines() if "|" in line]

    def settings(self, *subject: str) -> dict[str, str]:
        """What `scontrol show` says of something, by key. Empty for what isn't there."""
        return dict(re.findall(r"(\w+) *= ?(\S*)", self.attempt("scontrol", "show", *subject).output))


def _program(command: Sequence[str]) -> str:
    """Variables may be set in front of it."""
    return next(word for word in command if "=" not in word)


def words_of(result: CommandResult) -> str:
    """A command's complaint, on one line and without Slurm's prefixes."""
    lines = (re.sub(r"^(\w+: )?(error|fatal): ", "", line).strip(" .") for line in result.errors.splitlines())
    return "; ".join(dict.fromkeys(filter(None, lines)))[-600:] or f"exit code {result.code}"
