"""Where jobs get their packages, on a real Slurm with the real pip and Apptainer, and an index of our own."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import certifi
import pytest

from blocks.job import PYTHON, Container, JobSpec
from blocks.slurm.settings import SlurmSettings
from flows.pipeline import all_stages
from jobs.contract.errors import Mistake
from jobs.contract.records import Record
from jobs.contract.train import OLDEST_TORCH
from tasks.reporting.report import Display
from tasks.runs import mirror
from tasks.runs.opening import dry_run, new_report, open_run
from tasks.runtime import job_code, packages
from tasks.runtime.stage import context_of, stage
from tasks.runtime.work import Work
from tasks.settings import RunSettings

ROOT = Path(__file__).parents[3]
PROGRAM = """
import json, os, pathlib, sys, lacked, torch
facts = dict(python=sys.executable, torch=torch.VERSION, lacked=lacked.__file__, text=os.environ.get("TEXT"),
             contained=os.path.exists("/only-in-the-image"))
path = pathlib.Path(os.environ["PF_RECORDS"], "0.json")
path.parent.mkdir(exist_ok=True)
path.write_text(json.dumps(dict(facts=facts)))
"""


class Seen(Record):
    facts: dict = {}


@stage()
def convert(ctx):
    work = Work(JobSpec((PYTHON, "-c", PROGRAM)), f"{ctx.run.dir}/work", Seen, lambda _: Seen())
    return ctx.execute(work)[0].facts


def facts_of(cluster, name="first"):
    with open_run(RunSettings(name=name, stages=["convert"]), cluster) as run:
        return convert(run)


def write_wheel(folder, name, version, needs=()):
    folder.mkdir(parents=True, exist_ok=True)
    info, path = f"{name}-{version}.dist-info", folder / f"{name}-{version}-py3-none-any.whl"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}.py", f"VERSION = {version!r}")
        wheel.writestr(f"{info}/METADATA", "\n".join(lines + [f"Requires-Dist: {need}" for need in needs]))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        wheel.writestr(f"{info}/RECORD", "")
    return path


@pytest.fixture
def pip_env(tmp_path, monkeypatch):
    """The jobs need `lacked`, which needs torch, and the index has a newer torch than any image."""
    lists = {"groups": {"base": ["lacked>=1", "torch>=2.8"]}, "extras": {}}
    monkeypatch.setattr(job_code, "package_lists", lambda: lists)
    write_wheel(tmp_path / "index", "lacked", "1.0", ["torch>=2"])
    write_wheel(tmp_path / "index", "torch", "2.99")
    return {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path / "index")}


def test_the_jobs_ranges_are_the_projects():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lists = job_code.package_lists()
    assert set(job_code.requirements()) <= set(project["dependencies"])
    assert all(needs == project["optional-dependencies"][name] for name, needs in lists["extras"].items())
    kinds = RunSettings(data={"format": "chat"}), RunSettings(data={"curate": {}}, train={"engine": "script"})
    named = {group for each in all_stages() for settings in kinds for group in each.packages(settings).groups}
    # `quality` is asked for once the data has been looked at, and no stage needs `gpus`.
    assert named | set(mirror.PACKAGES.groups) == set(lists["groups"]) - {"base", "quality", "gpus"}
    assert lists["groups"]["torch"][0].startswith(f"torch>={OLDEST_TORCH},")


@pytest.mark.slurm
@pytest.mark.parametrize("internet", ["compute", "login"])
def test_one_venv_is_built_for_all_runs(slurm, pip_env, internet):
    cluster = slurm.settings(python="", env=pip_env, internet=internet)
    with ThreadPoolExecutor() as pool:
        # Settings that differ give each flow a connection of its own.
        flows = [pool.submit(facts_of, cluster.model_copy(update={"cpus": n + 1}), "both") for n in range(2)]
        first, second = (flow.result() for flow in flows)
    (venv,) = Path(cluster.workdir).glob("environments/*/venv-*")
    assert first == second == facts_of(cluster, "later")
    assert (first["python"], first["torch"]) == (f"{venv}/bin/python", "2.99")
    (ledger,) = Path(cluster.workdir).glob("environments/*/ledger")
    (entry,) = (json.loads(path.read_text()) for path in ledger.glob("000?.json"))
    assert entry["job"]["id"].startswith("login-") == (internet == "login")


@pytest.mark.slurm
def test_a_named_interpreter_is_checked_and_not_changed(slurm, pip_env, tmp_path):
    cluster = slurm.settings(env={"PYTHONPATH": str(tmp_path / "site")})
    with pytest.raises(Mistake, match=r"lacks lacked>=1\.\n.*pip install 'lacked>=1'"):
        facts_of(cluster)
    for wheel in (tmp_path / "index").iterdir():
        shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    assert facts_of(cluster)["python"] == sys.executable


@pytest.fixture
def image(slurm, tmp_path):
    """Makes a .sif with a torch of this version, which takes its Python from the host's /usr."""
    apptainer = shutil.which("apptainer", path=f"{ROOT}/.tools/apptainer/bin:{os.environ['PATH']}")
    if not apptainer:
        pytest.skip("Needs Apptainer: run .ci/install-slurm where micromamba is installed.")
    tools = str(Path(apptainer).parent)
    # The tests run as root, for whom Apptainer asks for every capability. Users have none, so ask for none.
    env = {"PATH": f"{tools}:/usr/bin:/usr/sbin", "HOME": str(tmp_path), "APPTAINER_NO_PRIVS": "1"}

    def build(torch):
        root, path = tmp_path / torch, tmp_path / f"{torch}.sif"
        for folder in ("usr", "tmp", "etc/ssl/certs", "only-in-the-image"):
            (root / folder).mkdir(parents=True)
        for folder in ("bin", "lib", "lib64"):
            (root / folder).symlink_to(f"usr/{folder}")
        shutil.unpack_archive(write_wheel(tmp_path / "own", "torch", torch), root / "site", "zip")
        (pip,) = Path("/usr/share/python-wheels").glob("pip-*.whl")
        shutil.unpack_archive(pip, root / "site", "zip")
        # Debian's pip reads them as it starts.
        shutil.copy(certifi.where(), root / "etc/ssl/certs/ca-certificates.crt")
        subprocess.run([apptainer, "-q", "build", path, root], env=env, check=True)
        tried = subprocess.run([apptainer, "exec", "-B", "/usr", path, "true"], env=env, capture_output=True)
        if tried.returncode:
            pytest.skip(f"Apptainer can't start a container on this machine: {tried.stderr.decode()[-300:]}")
        return {
            "image": str(path),
            "runtime": "apptainer",
            "mounts": ["/usr:/usr:ro", str(tmp_path / "index")],
        }

    profile = slurm.folder / "home/.bash_profile"
    profile.write_text(f"export PATH=$PATH:{tools} APPTAINER_NO_PRIVS=1")
    yield build
    profile.unlink()


@pytest.mark.slurm
def test_a_stage_runs_in_apptainer_with_what_it_lacked_and_its_own_torch(slurm, pip_env, image):
    text = "$(touch ran) 'a' \"b\"\n$HOME"
    env = pip_env | {"PYTHONPATH": "/site", "TEXT": text}
    facts = facts_of(slurm.settings(container=image("2.8.0a0+nv25.6"), python="/usr/bin/python3", env=env))
    assert (facts["contained"], facts["torch"], facts["text"]) == (True, "2.8.0a0+nv25.6", text)
    assert [path.name for path in Path(facts["lacked"]).parent.glob("*.py")] == ["lacked.py"]

    with pytest.raises(Mistake, match=r"has torch 2\.5\.0, and the jobs need torch>=2\.8"):
        facts_of(slurm.settings(container=image("2.5.0"), python="/usr/bin/python3", env=env))


@pytest.mark.parametrize(
    ("engine", "stage_name", "module", "image", "has", "lacks"),
    [
        ("torch", "download", "jobs.data.download", "", "transformers", "onnx"),
        ("torch", "train", "jobs.train.engines.torch.pretrain", "/own.sqsh", "transformers", "datasets"),
        ("nemo2", "train", "jobs.train.engines.nemo.v2", "", "pydantic", "transformers"),
        ("nemo1", "convert", "jobs.train.engines.nemo.v1_pack", "/own.sqsh", "pydantic", "torch"),
    ],
)
def test_a_container_is_given_only_what_is_needed(engine, stage_name, module, image, has, lacks):
    settings = RunSettings(stages=["download", "train", "convert"])
    settings.train.engine = engine
    cluster = SlurmSettings(workdir="/w", container={"image": "/site.sqsh"})
    run, display, shown = dry_run(settings, cluster, (), new_report(settings)), Display(), []
    run.packages |= {each.name: each.packages(settings) for each in all_stages() if run.selected(each.name)}
    display.show = lambda _, text: shown.append(text)
    run.report.displays.append(display)
    job = JobSpec((PYTHON, "-m", module), container=Container(image=image) if image else None)
    assert (
        packages.prepare(context_of(run, stage_name), job, run.ledger("/l"))
        .python_path[1]
        .endswith("/<packages>")
    )
    (script,) = shown
    assert f"'{has}>" in script
    assert f"'{lacks}>" not in script
