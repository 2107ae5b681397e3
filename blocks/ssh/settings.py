"""How to reach a login node. Importing this costs no paramiko."""

from pathlib import Path
from typing import Self

from pydantic import Field, field_validator

from jobs.contract.settings import SecretReference, Settings

_PATHS = ("key_file", "known_hosts", "config_file", "control_path")


class SshSettings(Settings):
    """The way to the login node. What is left out comes from the SSH config file, as it does for `ssh`."""

    host: str = Field("", description="A host, or an alias in the SSH config. Empty: this is the login node.")
    port: int = Field(0, ge=0, le=65535, description="The port. 0: the SSH config's, or 22.")
    user: str = Field("", description="The user name.")
    key_file: str = Field("", description="The private key. Without one, the agent and usual keys are tried.")
    passphrase: SecretReference = Field("", description="Where the key's passphrase is. Empty: ask.")
    password: SecretReference = Field("", description="Where the login's password is. Empty: ask.")
    known_hosts: str = Field("", description="The file of trusted host keys. Empty: ~/.ssh/known_hosts.")
    accept_new_host_key: bool = Field(
        False, description="Trust and record an unknown host's key. A changed key is still refused."
    )
    config_file: str = Field("", description="The SSH config file. Empty: ~/.ssh/config.")
    proxy_jump: str = Field("", description="Hosts to go through, as [user@]host[:port], with commas.")
    proxy_command: str = Field("", description="A shell command that carries the connection. Takes %h %p %r.")
    control_master: bool = Field(
        False, description="Ride on an open OpenSSH master connection, for sites with MFA."
    )
    control_path: str = Field("", description="That connection's socket. Empty: the SSH config's.")

    @field_validator("host", "user", "proxy_jump")
    @classmethod
    def _is_a_plain_word(cls, value: str) -> str:
        # These reach a ProxyCommand's shell, and the command line of `ssh`.
        if value.startswith("-") or not all(c.isalnum() or c in "._-@:,[]+" for c in value):
            raise ValueError(f"{value!r} may hold only letters, digits and . _ - @ : + , [ ]")
        return value

    def relative_to(self, folder: Path) -> Self:
        paths = {name: getattr(self, name) for name in _PATHS}
        return self.model_copy(
            update={name: str(folder / Path(path).expanduser()) for name, path in paths.items() if path}
        )
