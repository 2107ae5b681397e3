"""Jobs that run on the login node, detached from the flow, for sites whose compute nodes have no internet."""

import uuid

from blocks.cluster import Files, Unreachable
from blocks.job import JobRef, State, Status
from blocks.slurm.script import SCRIPT_FILE
from blocks.ssh.shell import Shell, quote

_PREFIX = "login-"
_SILENT_SECONDS = 180

# Prints the runner's state, its host, and the files that tell of each element, in that order:
# what a runner that has ended wrote is then in the list.
_LOOK = f"""
read -r host pid <runner
age=$(($(date +%s) - $(stat -c %Y runner || stat -c %Y started || date +%s)))
if [ ! -d started ]; then echo held
elif [ -e finished ] || [ "$age" -gt {_SILENT_SECONDS} -a "$host" != "$HOSTNAME" ]; then echo ended
elif [ "$host" = "$HOSTNAME" ] && ! grep -qs {SCRIPT_FILE} "/proc/$pid/cmdline"; then echo ended
else echo running; fi
echo "${{host:-$HOSTNAME}}"
ls; grep -sH . -- *.exit; true
"""


def new_id() -> str:
    return f"{_PREFIX}{uuid.uuid4().hex[:6]}"


def is_on_login_node(job: JobRef) -> bool:
    return job.id.startswith(_PREFIX)


class LoginNode:
    def __init__(self, shell: Shell, files: Files) -> None:
        self._shell, self._files = shell, files

    def release(self, job: JobRef) -> None:
        started = self._shell.script(
            f"cd {quote(job.folder)} && setsid -f bash {SCRIPT_FILE} </dev/null >>runner.out 2>&1"
        )
        if started.code:
            raise Unreachable(f"Couldn't start job {job.id} on the login node: {started.errors}")

    def cancel(self, job: JobRef) -> None:
        # By a file, because the next connection may land on another of the site's login nodes.
        self._files.write(f"{job.folder}/cancelled", b"")

    def poll(self, job: JobRef) -> dict[int, Status]:
        if self._files.stat(job.folder) is None:
            return dict.fromkeys(job.elements, Status(State.GONE))
        answer = self._shell.script(f"cd {quote(job.folder)} || exit\n{_LOOK}")
        if answer.code:
            raise Unreachable(f"Couldn't look at job {job.id} on the login node: {answer.errors}")
        runner, host, *lines = answer.output.splitlines()
        names = set(lines)
        codes = {
            name: int(code) for name, _, code in (line.partition(":") for line in lines) if code.isdigit()
        }

        def status(element: int) -> Status:
            if (code := codes.get(f"{element}.exit")) is not None:
                return Status(State.EXITED, nodes=(host,), exit_code=code)
            if runner == "running" and f"{element}.log" in names:
                return Status(State.RUNNING, nodes=(host,))
            if "cancelled" in names:
                return Status(State.CANCELLED)
            return (
                Status(State.GONE)
                if runner == "ended"
                else Status(State.WAITING, "for its turn on the login node")
            )

        return {element: status(element) for element in job.elements}
