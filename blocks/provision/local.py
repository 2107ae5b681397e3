"""What provisioners need from the flow's own machine: templates, SSH keys and a place for state."""

import os
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import fingerprint

_USUAL_KEYS = ("id_ed25519", "id_ecdsa", "id_rsa")


def template(name: str) -> str:
    return files("data").joinpath("cloud", name).read_text(encoding="utf-8")


class _WithoutAnchors(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, style="|" if "\n" in data else None)


_WithoutAnchors.add_representer(str, _WithoutAnchors.represent_str)


def as_yaml(config: Any) -> str:
    return yaml.dump(config, Dumper=_WithoutAnchors, sort_keys=False, allow_unicode=True)


def state_folder(*names: str) -> Path:
    home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    folder = Path(home, "pretrain-flows", *names)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise Mistake(f"Can't make {folder}: {error.strerror}. Set XDG_STATE_HOME to another.") from error
    return folder


def known_hosts(cluster: str, machine: str) -> str:
    """Return the file that pins this machine's host key.

    `machine` is any id that its successor won't share.
    """
    return str(state_folder("known_hosts") / f"{cluster}-{fingerprint(machine)}")


def private_key(named: str) -> str:
    """The key that `ssh.key_file` names, or the user's usual one."""
    candidates = [Path(named).expanduser()] if named else [Path.home() / ".ssh" / key for key in _USUAL_KEYS]
    for path in candidates:
        if path.is_file():
            return str(path)
    raise Mistake(
        f"There is no SSH key at {candidates[0]}. Name yours in ssh.key_file, "
        "or make one with `ssh-keygen -t ed25519`."
    )


def public_key(named: str) -> str:
    """The public half as `type base64`. It comes from the key itself, since a .pub file may be stale."""
    from cryptography.hazmat.primitives import serialization
    from paramiko import PKey, SSHException
    from paramiko.pkey import UnknownKeyType

    path = private_key(named)
    try:
        key = PKey.from_path(path)
        return f"{key.get_name()} {key.get_base64()}"
    except (OSError, TypeError, ValueError, SSHException, UnknownKeyType):
        pass  # A key with a passphrase, which an agent may hold.
    try:
        line = Path(f"{path}.pub").read_text(encoding="utf-8-sig").strip()
        serialization.load_ssh_public_key(line.encode())
    except (OSError, ValueError) as error:
        raise Mistake(
            f"Can't read {path} as a private key, nor {path}.pub as a public one. "
            "ssh.key_file names the private key; one with a passphrase needs its .pub beside it."
        ) from error
    return " ".join(line.split()[:2])


def with_controller_python(script: str) -> str:
    """A node's set-up script, which now first sees to a Python for the controller."""
    shebang, _, rest = script.partition("\n") if script.startswith("#!") else ("", "", script)
    return f"{shebang}\n{template('controller-python.sh')}\n{rest}"
