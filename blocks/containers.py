"""What Slurm's container runtimes must be told. Pure functions from a container's settings to arguments."""

from collections.abc import Iterable, Sequence

from blocks.job import Container
from jobs.contract.errors import Mistake

NGC_REGISTRY = "nvcr.io"
NGC_USER = "$oauthtoken"


def is_file(image: str) -> bool:
    return image.startswith("/")


def is_from_ngc(container: Container) -> bool:
    return container.image.removeprefix("docker://").replace("#", "/").startswith(f"{NGC_REGISTRY}/")


def pyxis_options(container: Container, mounts: Sequence[str], folder: str) -> list[str]:
    """Return the options that have srun start the container."""
    return [
        f"--container-image={_enroot_image(container.image)}",
        f"--container-mounts={','.join(_mounts(container, mounts))}",
        f"--container-workdir={folder}",
        # A ~/.local in the home folder would shadow the image's own packages.
        "--no-container-mount-home",
    ]


def enroot_command(container: Container, mounts: Sequence[str], variables: Iterable[str]) -> list[str]:
    """Starts a Pyxis image where there is no srun. Only the named variables get in."""
    if not is_file(container.image):
        raise Mistake(
            "On the login node, a Pyxis container needs its image as a file. Make one with "
            f"`enroot import docker://{_enroot_image(container.image)}`, and name it in container.image."
        )
    options = [("--mount", mount) for mount in _mounts(container, mounts)] + [("--env", v) for v in variables]
    return ["enroot", "start", *(word for option in options for word in option), container.image]


def apptainer_command(container: Container, mounts: Sequence[str], folder: str, gpus: bool) -> list[str]:
    image = _image(container.image)
    if not is_file(image) and "://" not in image:
        image = f"docker://{image.replace('#', '/')}"
    binds = (word for mount in _mounts(container, mounts) for word in ("--bind", mount))
    # Without --no-eval, Apptainer runs any $(...) that it finds in a variable.
    options = ["--no-eval", "--no-home", *(["--nv"] if gpus else []), *binds, "--pwd", folder]
    return ["apptainer", "exec", *options, image]


def with_ngc_login(credentials: str, key: str) -> str:
    """The text of enroot's credentials file, with this key for NGC and its other lines kept."""
    hosts = (NGC_REGISTRY, "authn.nvidia.com")
    ours = [["machine", host] for host in hosts]
    kept = [line for line in credentials.splitlines() if line.split()[:2] not in ours]
    return "\n".join([*kept, *(f"machine {host} login {NGC_USER} password {key}" for host in hosts), ""])


def _image(image: str) -> str:
    if image.startswith("-") or (
        image.endswith((".sqsh", ".sif")) and not is_file(image) and "://" not in image
    ):
        raise Mistake(f"container.image is {image!r}. Give an image's name, or a file's absolute path.")
    return image


def _enroot_image(image: str) -> str:
    """enroot wants a # between the registry and the rest."""
    image = _image(image).removeprefix("docker://")
    registry, slash, rest = image.partition("/")
    named = slash and "#" not in image and ("." in registry or ":" in registry) and "://" not in image
    return f"{registry}#{rest}" if named else image


def _mounts(container: Container, more: Sequence[str]) -> list[str]:
    """Each as SOURCE:TARGET[:FLAGS], parents first. `more` are plain paths, which the user's may replace."""
    # Both runtimes split on commas, and enroot writes an fstab, which splits on spaces.
    separators = ',:"\\' + (" " if container.runtime == "pyxis" else "")
    by_target = {}
    for parts in [[path] for path in more] + [mount.split(":", 2) for mount in container.mounts]:
        source, target, *flags = parts if len(parts) > 1 else parts * 2
        for path in (source, target):
            if not path.startswith("/") or not path.isprintable() or set(path) & set(separators):
                raise Mistake(
                    f"{container.runtime} can't mount {path!r}. The workdir and container.mounts must be "
                    f"absolute paths with none of {separators!r}."
                )
        by_target[target] = ":".join([source, target, *flags])
    return [by_target[target] for target in sorted(by_target)]
