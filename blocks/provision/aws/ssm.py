"""Reach a node that has no public address, through Systems Manager's sessions."""

import base64
import json
import os
import shlex
from dataclasses import dataclass

from blocks.provision.fields import AwsSettings
from blocks.provision.tools import ask, tail
from jobs.contract.errors import Mistake, TransientError
from jobs.contract.failures import Cause

TOOLS = {
    "aws": "install the AWS CLI, version 2",
    "session-manager-plugin": "install the AWS CLI's Session Manager plugin",
}
_DONE = "pretrain-flows: the key is in place"
_AUTHORIZE = """\
set -eu
home=$(getent passwd "$user" | cut -d: -f6)
[ -n "$home" ] || { echo "There is no user $user."; exit 1; }
keys=$home/.ssh/authorized_keys
[ -e "$home/.ssh" ] || install -d -m 700 -o "$user" "$home/.ssh"
[ -e "$keys" ] || install -m 600 -o "$user" /dev/null "$keys"
grep -qF "$key" "$keys" || printf '\\n%s pretrain-flows\\n' "$key" >>"$keys"
"""


@dataclass(frozen=True)
class SsmSession:
    settings: AwsSettings
    target: str

    @property
    def proxy_command(self) -> str:
        return shlex.join(self._command("AWS-StartSSHSession", "portNumber=%p"))

    def authorize(self, user: str, key: str) -> None:
        """Add a public key to a user's authorized keys, unless it is there."""
        script = f"user={shlex.quote(user)} key={shlex.quote(key)}\n{_AUTHORIZE}echo {_DONE}\n"
        # Encoded, since the CLI and the agent each parse the command once more.
        remote = f'bash -c "echo {base64.b64encode(script.encode()).decode()} | base64 -d | bash 2>&1"'
        command = self._command("AmazonEKS-ExecuteNonInteractiveCommand", json.dumps({"command": [remote]}))
        # Without a terminal, the plugin quits at the end of its input and before the command has run.
        master, terminal = os.openpty()
        try:
            result = ask(command, stdin=terminal, timeout=120)
        finally:
            os.close(master)
            os.close(terminal)
        # The session's exit code says nothing of the command's.
        if _DONE not in result.stdout:
            said = tail(result.stdout + result.stderr)
            is_transient = not said or any(
                word in said for word in ("TargetNotConnected", "Throttl", "connect")
            )
            raise (TransientError if is_transient else Mistake)(
                f"Can't install your SSH key through SSM:\n{said}", Cause.SSM
            )

    def _command(self, document: str, parameters: str) -> list[str]:
        profile = ["--profile", self.settings.profile] if self.settings.profile else []
        options = ["--target", self.target, "--document-name", document, "--parameters", parameters]
        return ["aws", "ssm", "start-session", "--region", self.settings.region, *profile, *options]
