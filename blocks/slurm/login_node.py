"""Jobs that run on the login node, detached from the flow, for sites whose compute nodes have no internet."""

import re
import uuid

from blocks.cluster import FileInfo, Files, Unreachable
from blocks.job import JobRef, State, Status
from blocks.slurm.commands import WITHOUT_LOGINS
from blocks.slurm.poll import read_exit_codes
from blocks.slurm.script import SCRIPT_FILE
from blocks.ssh.shell import Shell, join, quote
from jobs.contract.errors import PretrainError

_PREFIX = "login-"
_SILENT_SECONDS = 180

# A runner and its subshells have the job in their arguments, so they can be found with no disk.
_RUNNERS = f"""
for process in /proc/[0-9]*; do
  [ -O "$process" ] || continue
  for word in shell script id name folder; do
    IFS= read -rd '' $word || continue 2
  done <"$process/cmdline" || continue
  [ "$shell $script" != "bash {SCRIPT_FILE}" ] || printf '%s\\0' "${{process#/proc/}}" "$id" "$name" "$folder"
done 2>/dev/null
"""

# With logind's KillUserProcesses, all of a session's processes end with it, but not those in a scope of a
# lingering user's own.
_OWN_SCOPE = """
scope= doomed=
case $(busctl get-property org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager \\
  KillUserProcesses 2>/dev/null) in *true)
  scope="systemd-run --user --scope --quiet"
  { loginctl enable-linger && $scope true; } >/dev/null 2>&1 </dev/null || scope= doomed=yes
esac
"""


def ends_at_logout(shell: Shell) -> bool:
    return shell.script(f'{_OWN_SCOPE}\necho "$doomed"').output.strip() == "yes"


def new_id() -> str:
    return f"{_PREFIX}{uuid.uuid4().hex[:6]}"


def is_on_login_node(job: JobRef) -> bool:
    return job.id.startswith(_PREFIX)


class LoginNode:
    def __init__(self, shell: Shell, files: Files) -> None:
        self._shell, self._files = shell, files

    def release(self, job: JobRef) -> None:
        runner = join(["bash", SCRIPT_FILE, job.id, job.name, job.folder])
        started = self._shell.script(
            f"{WITHOUT_LOGINS} {_OWN_SCOPE}\n"
            f"cd {quote(job.folder)} && setsid -f $scope {runner} </dev/null >>runner.out 2>&1"
        )
        if started.code:
            raise Unreachable(f"Couldn't start job {job.id} on the login node: {started.errors}")

    def cancel(self, job: JobRef) -> None:
        try:
            # By a file, because the next connection may land on another of the site's login nodes.
            self._files.write(f"{job.folder}/cancelled", b"")
        except PretrainError:
            if not (processes := [pid for pid, runner in self._runners().items() if runner.id == job.id]):
                raise
            self._shell.run("kill", "-USR1", *processes)

    def live_jobs(self) -> list[JobRef]:
        """Return the jobs that run on the login node that this connection has landed on."""
        return list({job.id: job for job in self._runners().values()}.values())

    def poll(self, job: JobRef) -> dict[int, Status]:
        if not (names := self._files.list(job.folder)):
            return dict.fromkeys(job.elements, Status(State.GONE))
        runner, host = self._runner_state(job, names)
        if runner == "ended":
            names = self._files.list(job.folder)  # All that it wrote is there by now.
        codes = read_exit_codes(self._files, job.folder, (e for e in job.elements if f"{e}.exit" in names))

        def status(element: int) -> Status:
            if element in codes:
                return Status(State.EXITED, nodes=(host,), exit_code=codes[element])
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

    def _runner_state(self, job: JobRef, names: dict[str, FileInfo]) -> tuple[str, str]:
        """held, running or ended, and on which host."""
        if "started" not in names:
            return "held", ""
        noted = (self._files.read(f"{job.folder}/runner") or b"").decode(errors="replace")
        host, pid = noted.split() if re.fullmatch(r"\S+ \d+\n", noted) else ("", "0")
        answer = self._shell.script(
            f'echo "$HOSTNAME" "$(date +%s)"; ! grep -qs {SCRIPT_FILE} /proc/{pid}/cmdline || echo alive'
        )
        here, now, *alive = answer.output.split()
        if host == here:
            running = bool(alive)
        else:
            running = int(now) - names.get("runner", names["started"]).modified <= _SILENT_SECONDS
        return "running" if running and "finished" not in names else "ended", host or here

    def _runners(self) -> dict[str, JobRef]:
        """Return the jobs on this login node, by the process id of each one's runner."""
        words = self._shell.script(_RUNNERS).output.split("\0")[:-1]
        rows = (words[start : start + 4] for start in range(0, len(words), 4))
        return {
            pid: JobRef(id=job_id, name=name, folder=folder, elements=())
            for pid, job_id, name, folder in rows
            if job_id.startswith(_PREFIX)
        }
