"""Checking a host's key against known_hosts, with the patterns and markers that paramiko's reader lacks."""

import base64
import hashlib
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import paramiko

from blocks.ssh.config import Target
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause


class KnownKey(NamedTuple):
    marker: str
    kind: str
    key: str
    file: str


def known_keys(target: Target) -> list[KnownKey]:
    found = []
    for file in target.known_hosts:
        with suppress(OSError):
            for line in Path(file).read_text(encoding="utf-8-sig", errors="replace").splitlines():
                words = line.split() if line.lstrip().startswith("@") else ["", *line.split()]
                if len(words) >= 4 and _names(words[1], target.key_name):
                    found.append(KnownKey(words[0], words[2], words[3], file))
    return found


def _names(patterns: str, host: str) -> bool:
    if patterns.startswith("|1|"):
        with suppress(ValueError, AssertionError):
            return paramiko.HostKeys.hash_host(host.lower(), patterns) == patterns
        return False
    matching = [
        pattern
        for pattern in patterns.split(",")
        if re.fullmatch(
            re.escape(pattern.removeprefix("!")).replace(r"\*", ".*").replace(r"\?", "."), host, re.IGNORECASE
        )
    ]
    return bool(matching) and not any(pattern.startswith("!") for pattern in matching)


def verify(target: Target, key: paramiko.PKey, known: list[KnownKey]) -> None:
    digest = base64.b64encode(hashlib.sha256(key.asbytes()).digest()).decode().rstrip("=")
    shown = f"{key.get_name()} SHA256:{digest}"
    markers = {entry.marker for entry in known if entry.key == key.get_base64()}
    if "@revoked" in markers:
        raise Mistake(
            f"The host key of {target.host} ({shown}) is revoked. Tell the cluster's admins.", Cause.HOST_KEY
        )
    if "" in markers:
        return
    if other := next((entry for entry in known if not entry.marker), None):
        raise Mistake(
            f"The host key of {target.host} has changed, to {shown}. Someone may be intercepting "
            "the connection.\nIf the cluster's admins confirm the new key, forget the old with: "
            + shlex.join(["ssh-keygen", "-R", target.key_name, "-f", other.file]),
            Cause.HOST_KEY,
        )
    line, file = f"{target.key_name} {key.get_name()} {key.get_base64()}", Path(target.known_hosts[0])
    if not target.accept_new_key:
        raise Mistake(
            f"The host key of {target.host} ({shown}) is unknown: it isn't in {file}.\n"
            "If the fingerprint is right, connect once with `ssh`, or set ssh.accept_new_host_key to true.",
            Cause.HOST_KEY,
        )
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with file.open("a+", encoding="utf-8", errors="replace") as hosts:
            hosts.seek(0)
            hosts.write(f"{line}\n" if hosts.read()[-1:] in ("", "\n") else f"\n{line}\n")
    except OSError as error:
        raise Mistake(f"Can't record the host key in {file}: {error.strerror}.", Cause.HOST_KEY) from error
