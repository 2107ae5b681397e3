"""Logins that ask questions. sshd asks only through PAM, so paramiko's server stands in for it."""

import socket
import threading
from contextlib import closing

import paramiko
import pytest

from blocks.ssh import login
from blocks.ssh.config import resolve
from blocks.ssh.direct import DirectLink
from blocks.ssh.settings import SshSettings
from jobs.contract.errors import Mistake


class Server(paramiko.ServerInterface):
    """Demands each of its factors in turn."""

    def __init__(self, factors, questions):
        self.factors, self.questions = factors, questions

    def passed(self, right):
        if not right:
            return paramiko.AUTH_FAILED
        self.factors.pop(0)
        return paramiko.AUTH_PARTIALLY_SUCCESSFUL if self.factors else paramiko.AUTH_SUCCESSFUL

    def get_allowed_auths(self, username):
        return self.factors[0]

    def check_auth_publickey(self, username, key):
        return self.passed(True)

    def check_auth_password(self, username, password):
        return self.passed(password == "right")

    def check_auth_interactive(self, username, submethods):
        return paramiko.InteractiveQuery("", "", *((question, False) for question in self.questions))

    def check_auth_interactive_response(self, responses):
        return self.passed(responses == list(self.questions.values()))

    def check_channel_request(self, kind, chanid):
        return paramiko.OPEN_SUCCEEDED

    def check_channel_exec_request(self, channel, command):
        return True


@pytest.fixture
def log_in(home, request):
    key = paramiko.ECDSAKey.generate()
    key.write_private_key_file(str(home / ".ssh/id_ecdsa"))

    def attempt(factors, questions=None, **keys):
        server = Server(factors, questions or {})

        def serve():
            transport = paramiko.Transport(listener.accept()[0])
            request.addfinalizer(transport.close)
            transport.add_server_key(key)
            transport.start_server(server=server)

        with socket.create_server(("127.0.0.1", 0)) as listener:
            threading.Thread(target=serve, daemon=True).start()
            port = listener.getsockname()[1]
            settings = SshSettings(host="127.0.0.1", port=port, accept_new_host_key=True, **keys)
            with closing(DirectLink(resolve(settings))) as link:
                link.open_shell()
        return server.factors == []

    return attempt


@pytest.mark.parametrize("method", ["keyboard-interactive", "password"])
def test_a_stored_password(log_in, monkeypatch, method):
    with pytest.raises(Mistake, match=r"no terminal.*ssh.password"):
        log_in([method], {"Password: ": "right"})
    monkeypatch.setenv("WORD", "wrong")
    with pytest.raises(Mistake, match="refused the login"):
        log_in([method], {"Password: ": "right"}, password="env:WORD")
    monkeypatch.setenv("WORD", "right")
    assert log_in([method], {"Password: ": "right"}, password="env:WORD")


@pytest.mark.parametrize("order", [1, -1])
def test_a_key_and_a_code_that_is_typed(log_in, monkeypatch, order):
    monkeypatch.setattr(login, "_has_terminal", lambda: True)
    monkeypatch.setattr(login.getpass, "getpass", {"Code: ": "123456"}.get)
    monkeypatch.setenv("WORD", "right")
    questions = {"Password: ": "right", "Code: ": "123456"}
    assert log_in(["publickey", "keyboard-interactive"][::order], questions, password="env:WORD")
