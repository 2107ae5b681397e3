"""Where training runs: its image, its interpreter and its network. Validation and `check` try the same."""

from blocks.job import PYTHON, Container
from blocks.platforms import load_platform
from tasks.provision.image import training_image
from tasks.runtime.run import Run


def training_container(run: Run) -> Container | None:
    """None where it is the cluster's."""
    if not run.settings.train.image:
        return None
    return run.cluster.container.model_copy(update={"image": training_image(run)})


def training_python(run: Run) -> str:
    """Return the interpreter for a program that needs only torch. An engine's own is taken as it is."""
    train = run.settings.train
    if run.cluster.simulated or not (train.image or train.python):
        return PYTHON
    return train.python or run.cluster.python or "python3"


def network_fix(run: Run) -> str:
    """What to do if NCCL falls back to sockets. Empty where they are expected or allowed."""
    if run.settings.train.allow_sockets:
        return ""
    if fix := load_platform(run.cluster.platform).network_fix:
        return fix
    devices = ", ".join([*getattr(run.cluster, "devices", ()), *getattr(run.cluster, "resource_claims", ())])
    return devices and f"The training image needs the libraries and the NCCL plugin for {devices}."
