"""Sessions on the user's open OpenSSH master connection, where MFA has already been answered."""

import shlex
import subprocess

from blocks.cluster import Unreachable
from blocks.ssh.settings import SshSettings
from blocks.ssh.streams import ANSWER_SECONDS, ProcessStream
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause


class MasterLink:
    def __init__(self, settings: SshSettings) -> None:
        self.name = settings.host
        given = {
            "-F": settings.config_file,
            "-S": settings.control_path,
            "-l": settings.user,
            "-p": settings.port,
        }
        self._ssh = ["ssh", *(word for flag, value in given.items() if value for word in (flag, str(value)))]
        self._has_connected = False

    def open_shell(self) -> ProcessStream:
        self._require_master()
        options = ("BatchMode=yes", "ControlMaster=no", "RemoteCommand=none", "ClearAllForwardings=yes")
        return ProcessStream(
            [*self._ssh, "-T", *(f"-o{each}" for each in options), self.name, "exec bash -l"]
        )

    def close(self) -> None:
        """The master is the user's, and stays open."""

    def _require_master(self) -> None:
        try:
            check = [*self._ssh, "-O", "check", self.name]
            answer = subprocess.run(
                check, stdin=subprocess.DEVNULL, capture_output=True, timeout=ANSWER_SECONDS
            )
        except subprocess.TimeoutExpired as error:
            raise Unreachable(f"The master connection to {self.name} doesn't answer.") from error
        except OSError as error:
            raise Mistake(f"ssh.control_master needs OpenSSH's `ssh`: {error.strerror}.") from error
        if b"No ControlPath" in answer.stderr:
            raise Mistake(f"Set ssh.control_path, or a ControlPath for {self.name} in the SSH config.")
        if answer.returncode:
            command = shlex.join([*self._ssh, "-fNM", self.name])
            message = f"No master connection to {self.name} is open. Open one with `{command}`."
            raise Unreachable(message) if self._has_connected else Mistake(message, Cause.LOGIN)
        self._has_connected = True
