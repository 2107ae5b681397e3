"""Proving who the user is: keys, the agent, and keyboard-interactive or password logins, in any mix."""

import getpass
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import paramiko

from blocks.secrets import resolve_secret
from blocks.ssh.config import Target
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause

_USUAL_KEYS = ("id_ed25519", "id_ecdsa", "id_rsa")
_KEY_TYPES = (paramiko.Ed25519Key, paramiko.ECDSAKey, paramiko.RSAKey)
_REFUSALS_BEFORE_HANG_UP = 3


class Authenticator:
    """Keeps unlocked keys, so that a reconnect doesn't ask for a passphrase again."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._unlocked: dict[str, paramiko.PKey] = {}
        self._obstacles: list[str] = []

    def authenticate(self, transport: paramiko.Transport) -> None:
        self._obstacles = []
        offered, refusals = self._offered(transport), 0
        with closing(_agent()) as agent:
            attempts = self._attempts(transport, agent, offered)
            while not transport.is_authenticated() and (attempt := next(attempts, None)):
                try:
                    # A login that needs a second factor answers the first with the methods that are left.
                    offered[:] = attempt()
                except paramiko.AuthenticationException:
                    refusals += 1
                    if not transport.is_active():
                        break
        if transport.is_authenticated():
            return
        if not transport.is_active() and refusals < _REFUSALS_BEFORE_HANG_UP:
            raise EOFError("it hung up during the login")
        advice = " ".join(self._obstacles) or "Check ssh.user and ssh.key_file, or add the key with ssh-add."
        raise Mistake(
            f"{self._target} refused the login. It takes: {', '.join(offered)}. {advice}", Cause.LOGIN
        )

    def _offered(self, transport: paramiko.Transport) -> list[str]:
        try:
            return transport.auth_none(self._target.user)
        except paramiko.BadAuthenticationType as refusal:
            return list(refusal.allowed_types)

    def _attempts(
        self, transport: paramiko.Transport, agent: paramiko.Agent, offered: list[str]
    ) -> Iterator[Callable[[], list[str]]]:
        user, keys = self._target.user, self._keys(agent)
        # Twice round, for sites that want the key second.
        for _ in range(2):
            while "publickey" in offered and (key := next(keys, None)):
                yield partial(transport.auth_publickey, user, key)
            if not {"keyboard-interactive", "password"} & set(offered):
                continue
            if not (self._target.settings.password or _has_terminal()):
                self._obstacles.append("With no terminal to ask on, set ssh.password or ssh.control_master.")
                return
            before = list(offered)
            if "keyboard-interactive" in offered:
                yield partial(transport.auth_interactive, user, self._answer)
            if "password" in offered:
                yield partial(transport.auth_password, user, self._password(f"{self._target}'s password: "))
            if offered == before:
                return

    def _keys(self, agent: paramiko.Agent) -> Iterator[paramiko.PKey]:
        """Named keys first, since a server hangs up after a few wrong ones. Locked ones go last."""
        target = self._target
        usual = [str(Path("~/.ssh", name).expanduser()) for name in _USUAL_KEYS]
        files = [file for file in target.key_files or usual if Path(file).exists()]
        if target.settings.key_file and not files:
            raise Mistake(
                f"There is no key file {target.settings.key_file}. Correct ssh.key_file.", Cause.LOGIN
            )
        locked = []
        for file in files:
            if key := self._load(file, ""):
                yield key
            else:
                locked.append(file)
        wanted = "".join(_read(f"{file}.pub") + _read(file) for file in locked)
        held = sorted(agent.get_keys(), key=lambda key: key.get_base64() not in wanted)
        yield from (key for key in held if target.use_agent or key.get_base64() in wanted)
        yield from filter(None, map(self._unlock, locked))

    def _unlock(self, file: str) -> paramiko.PKey | None:
        if reference := self._target.settings.passphrase:
            passphrase = resolve_secret(reference).get_secret_value()
        elif _has_terminal():
            passphrase = getpass.getpass(f"Passphrase for {file}: ")
        else:
            passphrase = ""
        if key := self._load(file, passphrase):
            return key
        trouble = "The passphrase doesn't open" if passphrase else "There is no passphrase for"
        self._obstacles.append(
            f"{trouble} {file}, or it isn't a private key. Set ssh.passphrase, or add the key with ssh-add."
        )
        return None

    def _load(self, file: str, passphrase: str) -> paramiko.PKey | None:
        for key_type in () if file in self._unlocked else _KEY_TYPES:
            with suppress(paramiko.SSHException, ValueError, IndexError, OSError):
                key = key_type.from_private_key_file(file, passphrase or None)
                self._unlocked[file] = key
                break
        if file in self._unlocked and Path(f"{file}-cert.pub").exists():
            with suppress(ValueError, OSError):  # The key alone may still do.
                self._unlocked[file].load_certificate(f"{file}-cert.pub")
        return self._unlocked.get(file)

    def _answer(self, title: str, instructions: str, prompts: list[tuple[str, bool]]) -> list[str]:
        if _has_terminal() and (title or instructions):
            print(f"{title}\n{instructions}".strip(), file=sys.stderr)
        return [
            self._password(prompt)
            if "password" in prompt.lower() or not _has_terminal()
            else getpass.getpass(prompt)
            for prompt, _ in prompts
        ]

    def _password(self, prompt: str) -> str:
        reference = self._target.settings.password
        return resolve_secret(reference).get_secret_value() if reference else getpass.getpass(prompt)


def _agent() -> paramiko.Agent:
    try:
        return paramiko.Agent()
    except paramiko.SSHException as error:
        raise Mistake(
            f"The SSH agent doesn't answer ({error}). Restart it, or unset SSH_AUTH_SOCK."
        ) from error


def _has_terminal() -> bool:
    return bool(sys.stdin) and sys.stdin.isatty()


def _read(file: str) -> str:
    with suppress(OSError):
        return Path(file).read_text(errors="replace")
    return ""
