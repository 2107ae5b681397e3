"""From the `ssh` settings and the user's SSH config file to everything that one connection needs."""

import getpass
import glob
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import paramiko

from blocks.ssh.settings import SshSettings
from jobs.contract.errors import Mistake

_DIRECTIVE = re.compile(r"\s*(\w+)[\s=]+(.*)")
_HOP = re.compile(r"(?:ssh://)?(?:(.+)@)?\[?(.+?)\]?(?::(\d+))?")
_DEEPEST = 8


@dataclass(frozen=True)
class Target:
    settings: SshSettings
    host: str
    port: int
    user: str
    key_files: tuple[str, ...]
    use_agent: bool
    key_name: str
    """What known_hosts calls it."""
    known_hosts: tuple[str, ...]
    accept_new_key: bool
    proxy_command: str
    jump: "Target | None"

    def __str__(self) -> str:
        return f"{self.user}@{self.host}" + ("" if self.port == 22 else f":{self.port}")


def resolve(settings: SshSettings, depth: int = 0) -> Target:
    if depth > _DEEPEST:
        raise Mistake(
            f"The jumps to {settings.host} go round in a circle. Check ProxyJump in the SSH config."
        )
    if "@" in settings.host:
        user, _, alias = settings.host.rpartition("@")
        settings = settings.model_copy(update={"host": alias, "user": settings.user or user})
    config = _look_up(settings)
    host, port = config["hostname"], int(config.get("port", 22))
    user = config.get("user") or getpass.getuser()
    command, hops = settings.proxy_command, settings.proxy_jump
    if command:
        tokens = {"%h": host, "%p": str(port), "%r": user, "%%": "%"}
        command = re.sub("%[hpr%]", lambda token: tokens[token[0]], command)
    elif not hops:
        # Of the two, OpenSSH takes the one that it meets first.
        first = next((key for key in config if key in ("proxycommand", "proxyjump")), "")
        command, hops = (config[key] or "" if key == first else "" for key in ("proxycommand", "proxyjump"))
    known_hosts = config.get("userknownhostsfile", "~/.ssh/known_hosts /etc/ssh/ssh_known_hosts").split()
    return Target(
        settings,
        host,
        port,
        user,
        key_files=_expanded([settings.key_file] if settings.key_file else config.get("identityfile", [])),
        use_agent=config.get("identitiesonly", "no").lower() != "yes",
        key_name=config.get("hostkeyalias") or (host if port == 22 else f"[{host}]:{port}"),
        known_hosts=_expanded([settings.known_hosts] if settings.known_hosts else known_hosts),
        accept_new_key=settings.accept_new_host_key
        or config.get("stricthostkeychecking", "").lower() in ("accept-new", "no", "off"),
        proxy_command=command,
        jump=_last_hop(settings, hops, depth) if hops and hops != "none" else None,
    )


def _expanded(paths: list[str] | str) -> tuple[str, ...]:
    return tuple(str(Path(path).expanduser()) for path in paths)


def _last_hop(settings: SshSettings, hops: str, depth: int) -> Target:
    earlier, _, last = hops.rpartition(",")
    match = _HOP.fullmatch(last.strip())
    if not match:
        raise Mistake(f"{hops!r} is not a list of hosts to jump through.")
    user, host, port = match.groups()
    shared = {"host": host, "user": user or "", "port": int(port or 0), "proxy_jump": earlier}
    hop = settings.model_copy(update=shared | {"proxy_command": "", "password": ""})
    # The cluster file's key serves the jump host too, unless the SSH config gives that its own.
    if "identityfile" in _look_up(hop):
        hop = hop.model_copy(update={"key_file": ""})
    return resolve(hop, depth + 1)


def _look_up(settings: SshSettings) -> paramiko.SSHConfigDict:
    path = Path(settings.config_file or "~/.ssh/config").expanduser()
    # The first value wins in an SSH config, so these beat the file's and reach its %p and %r.
    given = [f"{key} {value}" for key, value in (("Port", settings.port), ("User", settings.user)) if value]
    try:
        lines = list(_with_includes(path, "Host *")) if settings.config_file or path.exists() else []
        return paramiko.SSHConfig.from_text("\n".join(["Host *", *given, *lines])).lookup(settings.host)
    except (OSError, ValueError, paramiko.SSHException) as error:
        raise Mistake(f"Can't read the SSH config {path}: {error}") from error


def _with_includes(path: Path, section: str, depth: int = 0) -> Iterator[str]:
    """The file's lines with each `Include` followed, which paramiko doesn't do."""
    for line in path.read_text(encoding="utf-8-sig", errors="replace").splitlines():
        directive = _DIRECTIVE.match(line)
        key = directive[1].lower() if directive else ""
        if key in ("host", "match"):
            section = line
        if not directive or key != "include":
            yield line
        elif depth < _DEEPEST:
            for pattern in shlex.split(directive[2], comments=True):
                for name in sorted(glob.glob(str(Path("~/.ssh").expanduser() / Path(pattern).expanduser()))):
                    yield from _with_includes(Path(name), section, depth + 1)
                    yield section
