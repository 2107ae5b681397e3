"""One SSH connection made by paramiko, which is made again when it has dropped."""

import logging
import socket
import threading
import time
from contextlib import suppress

import paramiko

from blocks.cluster import Unreachable
from blocks.ssh import host_keys
from blocks.ssh.config import Target
from blocks.ssh.login import Authenticator
from blocks.ssh.streams import ANSWER_SECONDS, ProxyStream, close_quietly
from jobs.contract.errors import Mistake

_CONNECT_SECONDS = 60
_LOGIN_SECONDS = 300
_KEEP_ALIVE_SECONDS = 30
_PAUSES = (0.3, 1.0, 2.0)
_BROKEN = (OSError, EOFError, paramiko.SSHException)

# paramiko logs a traceback for each failure that it also raises.
_LOG = logging.getLogger("pretrain_flows_ssh")
_LOG.addHandler(logging.NullHandler())
_LOG.propagate = False


class DirectLink:
    def __init__(self, target: Target) -> None:
        self.name = target.host
        self._target, self._login = target, Authenticator(target)
        self._jump = DirectLink(target.jump) if target.jump else None
        self._transport: paramiko.Transport | None = None
        self._has_connected = False
        self._lock = threading.RLock()

    def open_shell(self) -> paramiko.Channel:
        """A bash that reads its commands from the channel. Connects first if need be."""
        # Held throughout, or one thread's failure would close the connection that another has just made.
        with self._lock:
            channel = self._channel("session")
            channel.settimeout(ANSWER_SECONDS)
            try:
                channel.exec_command("exec bash -l")
            except _BROKEN as error:
                self.close()
                raise Unreachable(f"{self.name} wouldn't start a shell ({error}).") from error
            return channel

    def close(self) -> None:
        """Drop the connection. The next `open_shell` makes another."""
        self._drop()
        if self._jump:
            self._jump.close()

    def _drop(self) -> None:
        transport, self._transport = self._transport, None
        if transport:
            transport.close()
            close_quietly(transport.sock)  # type: ignore[arg-type]

    def _channel(self, kind: str, to: tuple[str, int] | None = None) -> paramiko.Channel:
        with self._lock:
            if (transport := self._transport) and transport.is_active():
                # A connection that died in silence still looks active.
                with suppress(*_BROKEN):
                    return transport.open_channel(kind, to, ("127.0.0.1", 0), timeout=_KEEP_ALIVE_SECONDS)
            self.close()
            try:
                return self._connect().open_channel(kind, to, ("127.0.0.1", 0), timeout=_CONNECT_SECONDS)
            except BaseException as error:
                carrier = failed.sock if (failed := self._transport) else None
                said = carrier.last_words() if isinstance(carrier, ProxyStream) else ""
                self.close()
                if isinstance(error, _BROKEN):
                    raise self._explained(error, said, to) from error
                raise

    def _explained(self, error: Exception, said: str, to: tuple[str, int] | None) -> Exception:
        if isinstance(error, socket.gaierror) and not self._has_connected:
            return Mistake(f'Can\'t find the host "{self.name}". Check ssh.host, and your network or VPN.')
        where = f"{to[0]} through {self._target}" if to else self._target
        cause = said or getattr(error, "strerror", "") or str(error) or "it hung up"
        return Unreachable(f"Can't connect to {where}: {cause.rstrip('.')}.")

    def _connect(self) -> paramiko.Transport:
        known = host_keys.known_keys(self._target)
        transport = self._greet_patiently({entry.kind for entry in known if not entry.marker})
        host_keys.verify(self._target, transport.get_remote_server_key(), known)
        self._login.authenticate(transport)
        transport.set_keepalive(_KEEP_ALIVE_SECONDS)
        self._has_connected = True
        return transport

    def _greet_patiently(self, kinds: set[str]) -> paramiko.Transport:
        """An sshd with many logins under way hangs up on some at random."""
        for pause in _PAUSES:
            began = time.monotonic()
            try:
                return self._greet(kinds)
            except _BROKEN:
                if self._transport is None or time.monotonic() - began > _KEEP_ALIVE_SECONDS:
                    raise
                self._drop()
                time.sleep(pause)
        return self._greet(kinds)

    def _greet(self, kinds: set[str]) -> paramiko.Transport:
        transport = self._transport = paramiko.Transport(self._carrier())
        transport.set_log_channel(_LOG.name)
        transport.banner_timeout = _CONNECT_SECONDS
        transport.auth_timeout = _LOGIN_SECONDS
        # A host has keys of several kinds, so ask for one that can be checked.
        options = transport.get_security_options()
        options.key_types = sorted(
            options.key_types,
            key=lambda kind: ("ssh-rsa" if kind.startswith("rsa-") else kind) not in kinds,
        )
        transport.start_client(timeout=_CONNECT_SECONDS)
        return transport

    def _carrier(self) -> socket.socket | paramiko.Channel:
        address = (self._target.host, self._target.port)
        if self._target.proxy_command:
            return ProxyStream(self._target.proxy_command)
        if self._jump:
            return self._jump._channel("direct-tcpip", address)
        carrier = socket.create_connection(address, timeout=_KEEP_ALIVE_SECONDS)
        carrier.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return carrier
