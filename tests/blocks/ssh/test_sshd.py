"""Against a real sshd."""

import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest

from blocks.cluster import Unreachable
from blocks.job import State
from jobs.contract.errors import Mistake
from tests.blocks.contract.driver import Driver, shell_job
from tests.conftest import wait_for

pytestmark = pytest.mark.slurm


def connect(slurm, **ssh):
    return closing(slurm.settings(ssh=ssh).connect())


def works(slurm, **ssh):
    with connect(slurm, **ssh) as connection:
        return bool(connection.nodes.list() and connection.files.stat("/"))


def new_key(path, *options):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", *options, "-f", path], check=True)
    return Path(f"{path}.pub").read_text()


@contextmanager
def running(*command):
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.fixture
def sockets():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


@pytest.fixture
def config(slurm, home):
    """`lab` is the login node, and `inner` the same again, by way of `lab`."""
    ssh = slurm.ssh
    (home / ".ssh/config").write_text(
        f"Include hosts.d/*\nHost *\n  HostName 127.0.0.1\n  Port 2222\n  User root\n"
        f"  IdentityFile {ssh['key_file']}\n  UserKnownHostsFile {ssh['known_hosts']}\n"
    )
    (home / ".ssh/hosts.d").mkdir()
    (home / ".ssh/hosts.d/lab").write_text(
        f"Host inner\r\n  ProxyJump lab\r\nHost lab\r\n  ProxyCommand {ssh['proxy_command']}\r\n"
        "Host circle\r\n  ProxyJump circle\r\n"
    )


@pytest.mark.usefixtures("config")
def test_aliases_includes_and_jumps(slurm):
    assert works(slurm, host="lab")
    assert works(slurm, host="root@inner")
    assert works(slurm, host="127.0.0.1", proxy_jump="lab,root@127.0.0.1:2222")
    with pytest.raises(Mistake, match="circle"):
        connect(slurm, host="circle")
    with pytest.raises(Unreachable, match="through root@127"):
        connect(slurm, host="inner", port=9)


def test_host_keys_are_checked(slurm, home):
    hosts = home / ".ssh/known hosts"
    ssh = slurm.ssh | {"known_hosts": str(hosts)}
    with pytest.raises(Mistake, match=r"(?s)SHA256:.* is unknown.*accept_new_host_key"):
        connect(slurm, **ssh)
    hosts.write_text("# a note\n@cert-authority *.example.com ssh-ed25519 AAAA\nnonsense")
    assert works(slurm, **ssh, accept_new_host_key=True)
    assert works(slurm, **ssh)
    real = hosts.read_text().splitlines()[-1]

    hosts.write_text(f"{real}\n")
    subprocess.run(["ssh-keygen", "-H", "-f", hosts], check=True, capture_output=True)
    assert "127.0.0.1" not in hosts.read_text()
    assert works(slurm, **ssh)

    hosts.write_text(f"{real}\n@revoked * {real.split(' ', 1)[1]}\n")
    with pytest.raises(Mistake, match="revoked"):
        connect(slurm, **ssh)

    hosts.write_text(f"[127.0.0.1]:2222 {new_key(home / 'other')}")
    with pytest.raises(Mistake, match="has changed") as raised:
        connect(slurm, **ssh, accept_new_host_key=True)
    subprocess.run(str(raised.value).rpartition("with: ")[2], shell=True, check=True, capture_output=True)
    assert works(slurm, **ssh, accept_new_host_key=True)


def test_keys_passphrases_and_the_agent(slurm, home, sockets, monkeypatch):
    def login(**keys):
        return works(slurm, **slurm.ssh | keys)

    new_key(home / "stranger")
    with pytest.raises(Mistake, match=r"root@127.0.0.1:2222 refused the login.*ssh.key_file"):
        login(key_file=str(home / "stranger"))
    with pytest.raises(Mistake, match="no key file /nowhere"):
        login(key_file="/nowhere")

    locked = str(home / "locked")
    with (slurm.folder / "ssh/authorized_keys").open("a") as authorized:
        authorized.write(new_key(locked, "-a", "1", "-N", "open sesame"))
        authorized.write(new_key(home / ".ssh/id_rsa", "-t", "rsa", "-b", "2048"))
    with pytest.raises(Mistake, match=r"no passphrase.*ssh.passphrase"):
        login(key_file=locked)
    monkeypatch.setenv("PHRASE", "wrong")
    with pytest.raises(Mistake, match="passphrase doesn't open"):
        login(key_file=locked, passphrase="env:PHRASE")
    monkeypatch.setenv("PHRASE", "open sesame")
    assert login(key_file=locked, passphrase="env:PHRASE")

    assert login(key_file=""), "by ~/.ssh/id_rsa"
    (home / ".ssh/id_rsa").unlink()
    with running("ssh-agent", "-D", "-a", sockets / "agent"):
        wait_for((sockets / "agent").exists)
        monkeypatch.setenv("SSH_AUTH_SOCK", str(sockets / "agent"))
        subprocess.run(["ssh-add", "-q", home / "stranger", slurm.ssh["key_file"]], check=True)
        assert login(key_file="")


def test_a_proxy_command_that_fails_is_quoted(slurm):
    with pytest.raises(Unreachable, match="your token has expired"):
        connect(slurm, **slurm.ssh | {"proxy_command": "echo your token has expired >&2"})


def test_a_server_that_hangs_up_on_the_first_try(slurm, home):
    once = f"mkdir {home}/tried || exec {slurm.ssh['proxy_command']}"
    assert works(slurm, **slurm.ssh | {"proxy_command": once})


def test_riding_on_a_master_connection(slurm, sockets):
    ssh, path = slurm.ssh, sockets / "master"
    # No key, known host or proxy of its own: only the master can carry it.
    riding = {
        "host": "127.0.0.1",
        "config_file": "/dev/null",
        "control_master": True,
        "control_path": str(path),
    }
    with pytest.raises(Mistake, match=r"Open one with `ssh .* -fNM 127.0.0.1`"):
        connect(slurm, **riding)
    master = ["ssh", "-F", "/dev/null", "-NM", "-S", path, "-i", ssh["key_file"], "-p", "2222"]
    master += [f"-oUserKnownHostsFile={ssh['known_hosts']}", f"-oProxyCommand={ssh['proxy_command']}"]
    with running(*master, "root@127.0.0.1"):
        wait_for(path.exists)
        driver = Driver(slurm.settings(ssh=riding))
        job = driver.run(shell_job("echo rode"))
    with pytest.raises(Unreachable):
        driver.poll(job)
    with running(*master, "root@127.0.0.1"), closing(driver):
        wait_for(path.exists)
        assert driver.log(job) == "rode\n"


def test_banners_modules_and_a_users_own_slurm_variables(slurm, request):
    home, programs = slurm.folder / "home", slurm.folder / "home/bin"
    programs.mkdir()
    for name in ("bash", "rm", "id"):
        (programs / name).symlink_to(shutil.which(name))
    (home / ".bashrc").write_text("echo 'Welcome | to | the lab'; echo noise >&2")
    (home / ".bash_profile").write_text(
        f"echo 12345; PATH={programs}; export SQUEUE_PARTITION=small SBATCH_PARTITION=small SLURM_NNODES=5\n"
        "module() { echo hi; case $2 in slurm) PATH=/usr/bin;; cuda) export LOADED=yes;; *) false;; esac; }"
    )
    request.addfinalizer(lambda: [(home / name).unlink() for name in (".bashrc", ".bash_profile")])
    with closing(Driver(slurm.settings(partition="gpu", modules=["cuda"]))) as driver:
        job = driver.submit(shell_job('echo "$SLURM_JOB_PARTITION $LOADED"'))
        assert driver.poll(job)[0].state is State.WAITING
        driver.scheduler.release(job)
        driver.finish(job)
        assert driver.log(job) == "gpu yes\n"
    with pytest.raises(Mistake, match="`module add nope` fails"):
        slurm.settings(modules=["nope"]).connect()
    (home / ".bash_profile").write_text(f"PATH={programs}")
    with connect(slurm, **slurm.ssh) as connection, pytest.raises(Mistake, match="sinfo isn't on the PATH"):
        connection.nodes.list()


def test_many_threads_much_output_and_a_connection_that_drops(slurm):
    sshd = psutil.Process(slurm.pid("sshd"))
    others = set(sshd.children())
    with connect(slurm, **slurm.ssh) as connection, ThreadPoolExecutor(16) as pool:
        shell = connection.scheduler.commands.shell

        def both(number):
            return connection.files.stat("/") and int(shell.run("echo", str(number)).output)

        assert list(pool.map(both, range(300))) == list(range(300))
        loud = shell.script("seq 500000 >&2; seq 500000; exit 3")
        assert (loud.code, len(loud.errors.split()), len(loud.output.split())) == (3, 500000, 500000)

        (session,) = set(sshd.children()) - others
        with pytest.raises(Unreachable):
            shell.script(f"echo half of it; kill -9 {session.pid}; sleep 5")
        assert both(7) == 7
