"""From the `ssh` settings and the user's SSH config file to everything that one connection needs."""

import getpass
import os
import re
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

from blocks.ssh.settings import SshSettings
from jobs.contract.errors import Mistake

_HOP = re.compile(r"(?:ssh://)?(?:(.+)@)?\[?(.+?)\]?(?::(\d+))?")
_DEEPEST = 8
_SECONDS = 60
"""A `Match exec` may run anything."""
_USUAL_HOSTS = ["~/.ssh/known_hosts", "/etc/ssh/ssh_known_hosts"]
_Options = dict[str, list[str]]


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
        raise _circle(settings)
    if "@" in settings.host:
        user, _, alias = settings.host.rpartition("@")
        settings = settings.model_copy(update={"host": alias, "user": settings.user or user})
    options = _configured(settings)
    config = {key: values[0] for key, values in options.items()}
    host, port = config.get("hostname", settings.host), settings.port or int(config.get("port", 22))
    user = settings.user or config.get("user") or getpass.getuser()
    tokens = {"h": host, "p": str(port), "r": user, "n": settings.host, "k": config.get("hostkeyalias", host)}
    command, hops = settings.proxy_command, settings.proxy_jump
    if not (command or hops):
        command, hops = config.get("proxycommand", ""), config.get("proxyjump", "")
    keys = [_with_tokens(path, tokens) for path in options.get("identityfile", [])]
    known_hosts = config.get("userknownhostsfile", "").split() or _USUAL_HOSTS
    return Target(
        settings,
        host,
        port,
        user,
        key_files=_expanded([settings.key_file] if settings.key_file else keys),
        use_agent=config.get("identitiesonly") != "yes",
        key_name=config.get("hostkeyalias") or (host if port == 22 else f"[{host}]:{port}"),
        known_hosts=_expanded([settings.known_hosts] if settings.known_hosts else known_hosts),
        accept_new_key=settings.accept_new_host_key
        or config.get("stricthostkeychecking") in ("accept-new", "false"),
        proxy_command=_with_tokens(command, tokens),
        jump=_last_hop(settings, hops, depth) if hops and hops != "none" and not command else None,
    )


def _circle(settings: SshSettings) -> Mistake:
    return Mistake(f"The jumps to {settings.host} go round in a circle. Check ProxyJump in the SSH config.")


def _with_tokens(text: str, tokens: dict[str, str]) -> str:
    """`ssh -G` leaves these in a ProxyCommand and an IdentityFile."""
    if "%" not in text:
        return text
    known = tokens | {"%": "%", "d": str(Path.home()), "u": getpass.getuser(), "l": socket.gethostname()}
    return re.sub("%(.)", lambda token: known.get(token[1], token[0]), text)


def _expanded(paths: list[str]) -> tuple[str, ...]:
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
    if "identityfile" in _configured(hop):
        hop = hop.model_copy(update={"key_file": ""})
    return resolve(hop, depth + 1)


def _configured(settings: SshSettings) -> _Options:
    """What the config file changes for this host, as OpenSSH itself reads it."""
    path = Path(settings.config_file or "~/.ssh/config").expanduser()
    if str(path) == os.devnull or not (settings.config_file or path.exists()):
        return {}
    options, defaults = _ask_ssh(settings, path), _ask_ssh(settings, Path(os.devnull))
    return {key: values for key, values in options.items() if values != defaults.get(key)}


def _ask_ssh(settings: SshSettings, path: Path) -> _Options:
    given = {"-F": path, "-l": settings.user, "-p": settings.port}
    flags = [word for flag, value in given.items() if value for word in (flag, str(value))]
    try:
        done = subprocess.run(
            ["ssh", "-G", *flags, "--", settings.host],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="surrogateescape",
            timeout=_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        advice = f"Install OpenSSH's client, or set ssh.config_file to {os.devnull}."
        raise Mistake(f"`ssh -G` couldn't read {path}: {error}. {advice}") from error
    if "jumphost loop" in done.stderr:
        raise _circle(settings)
    if done.returncode:
        raise Mistake(f"Can't read the SSH config {path}: {' '.join(done.stderr.split())[:500]}")
    options: _Options = {}
    for key, _, value in (line.partition(" ") for line in done.stdout.splitlines()):
        options.setdefault(key, []).append(value)
    return options
