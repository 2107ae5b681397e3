"""The training image: built on a node, once for each content, and shared by every run in the workdir."""

from dataclasses import replace

from blocks.containers import is_file
from blocks.job import Container, JobSpec, Resources
from blocks.provision.local import template
from blocks.slurm.settings import SlurmSettings
from jobs.contract.fingerprints import fingerprint
from jobs.contract.records import Record
from tasks.runtime.context import Context
from tasks.runtime.run import Run
from tasks.runtime.work import Work

_SCRIPT = "build-image.sh"


class Image(Record):
    path: str

    def paths(self) -> list[str]:
        return [self.path]


def with_image(cluster: SlurmSettings) -> SlurmSettings:
    """The image's path follows from its content, so jobs can be told of it before it is built."""
    if not cluster.build_image.base:
        return cluster
    container = cluster.container.model_copy(update={"image": _image(cluster).path})
    return cluster.model_copy(update={"container": container})


def training_image(run: Run) -> str:
    """`train.image`, with what `build_image` adds to the cluster's own. A stock one would lack EFA."""
    if (extended := for_training(run)) and (
        run.selected("provision") or run.files.stat(_image(extended).path)
    ):
        return _image(extended).path
    return run.settings.train.image


def for_training(run: Run) -> SlurmSettings | None:
    """The cluster with `train.image` as the base to build on, if that is to be built on too."""
    cluster, image = run.cluster, run.settings.train.image
    if not (isinstance(cluster, SlurmSettings) and cluster.build_image.base and image) or is_file(image):
        return None
    base = image.removeprefix("docker://").replace("#", "/")
    return cluster.model_copy(update={"build_image": cluster.build_image.model_copy(update={"base": base})})


def build_image(ctx: Context, cluster: SlurmSettings) -> None:
    image = _image(cluster)
    options = [f"--build-arg={name}={value}" for name, value in _arguments(cluster).items()]
    job = JobSpec(
        command=("bash", _SCRIPT, image.path, f"pretrain-flows:{_content(cluster)}", *options),
        inputs={
            _SCRIPT: template(_SCRIPT),
            "Dockerfile": _dockerfile(cluster),
            "record.json": image.encode().decode(),
        },
        container=Container(),
        needs_internet=True,
        # Compressing tens of gigabytes takes every core that there is.
        resources=Resources(exclusive=True),
    )
    work = Work(job, _folder(cluster), Image, lambda element: image)
    if cluster.ngc_key and not ctx.run.dry and not ctx.run.files.stat(image.path):
        work = replace(work, job=replace(job, secrets={"NGC_API_KEY": ctx.run.secret(cluster.ngc_key)}))
    ctx.execute(work)
    ctx.outputs(image=image.path)


def _arguments(cluster: SlurmSettings) -> dict[str, str]:
    return {name.upper(): value for name, value in cluster.build_image.model_dump(exclude={"steps"}).items()}


def _dockerfile(cluster: SlurmSettings) -> str:
    return template("Dockerfile") + "".join(f"\n{step}\n" for step in cluster.build_image.steps)


def _content(cluster: SlurmSettings) -> str:
    return fingerprint(_dockerfile(cluster), _arguments(cluster))


def _folder(cluster: SlurmSettings) -> str:
    return f"{cluster.workdir}/data/images/{_content(cluster)}"


def _image(cluster: SlurmSettings) -> Image:
    return Image(path=f"{_folder(cluster)}/image.sqsh")
