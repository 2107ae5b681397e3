"""The SSH config as people write it, read by OpenSSH itself."""

import pytest

from blocks.ssh.config import resolve
from blocks.ssh.settings import SshSettings
from jobs.contract.errors import Mistake

LAB = "Host lab\n  HostName 127.0.0.1\n  User ada\n  Port 2222\n"


def resolved(home, text, **keys):
    (home / ".ssh/config").write_text(text)
    return resolve(SshSettings(host="lab", **keys))


@pytest.mark.parametrize(
    "text",
    [
        LAB + "Match final all\n  ServerAliveInterval 30\n",
        LAB.replace("2222", "2222 # not the usual one").replace("ada", "ada # my account"),
        LAB.replace("Host lab", "Match host=lab"),
        LAB.replace("Host lab", 'Match originalhost lab exec "true"'),
        LAB.replace("\n", "\r\n").replace("Port ", "port="),
    ],
)
def test_an_ordinary_config_gives_its_host(home, text):
    target = resolved(home, text)
    assert (str(target), target.key_files, target.jump) == ("ada@127.0.0.1:2222", (), None)
    assert target.known_hosts[0] == f"{home}/.ssh/known_hosts"


def test_the_cluster_file_wins_and_reaches_the_tokens(home):
    more = "  ProxyCommand nc %h %p 100%%\n  IdentityFile %d/.ssh/%r@%n\n  StrictHostKeyChecking no\n"
    target = resolved(home, LAB + more, user="bob", port=22)
    assert (target.proxy_command, target.key_files) == ("nc 127.0.0.1 22 100%", (f"{home}/.ssh/bob@lab",))
    assert target.accept_new_key


def test_a_bad_line_is_named(home):
    with pytest.raises(Mistake, match=r"line 5: Bad configuration option: prot"):
        resolved(home, LAB + "  Prot 1\n")
