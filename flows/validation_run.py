"""Validation as a run of its own: by hand, or every night."""

from typing import Literal, Self

from pydantic import Field, model_validator

from blocks.secrets import resolve_secret
from blocks.settings import ClusterSettings
from jobs.contract.errors import PretrainError
from jobs.contract.settings import Settings
from jobs.contract.validation import Health, ValidationSettings
from tasks.provision.stage import locate
from tasks.reporting.notify import send_notification
from tasks.reporting.report import Report
from tasks.runs.opening import dry_run, new_report, open_run
from tasks.settings import RunSettings, StageResources
from tasks.validate.stage import validate
from tasks.validate.views import title

_PING_SECONDS = 10
_DEFAULT_NAME = "validation"


class ValidationRun(Settings):
    """The keys of a run file that a validation alone has a use for."""

    name: str = Field(_DEFAULT_NAME, min_length=1, description="The folder that keeps its logs and history.")
    validation: ValidationSettings = Field(ValidationSettings(), description="The checks of the nodes.")
    resources: dict[Literal["validate"], StageResources] = Field({}, description="Over the cluster's own.")
    notify: str = Field("", description="A Prefect notification block, such as slack-webhook/NAME.")
    cluster_name: str = Field(
        "", description="Keeps apart the clusters that share the default name. Empty: its block's or file's."
    )

    @model_validator(mode="after")
    def _name_suits_a_run(self) -> Self:
        RunSettings._is_a_folder_name(self.name)
        return self

    def of_cluster(self, name: str) -> Self:
        """A validation that was given a name is told apart by that."""
        is_unnamed = self.name == _DEFAULT_NAME and not self.cluster_name
        return self.model_copy(update={"cluster_name": name}) if is_unnamed else self

    @property
    def title(self) -> str:
        """The validation's name in Prefect and in notifications."""
        return title(self.name, self.cluster_name)

    def as_run(self) -> RunSettings:
        mine = {name: getattr(self, name) for name in ValidationRun.model_fields if name != "cluster_name"}
        return RunSettings(**mine, stages=["validate"])


def check_offline(settings: ValidationRun, cluster: ClusterSettings) -> None:
    dry_run(settings.as_run(), cluster, [validate])


def show_validation(settings: ValidationRun, cluster: ClusterSettings) -> None:
    """A dry run: tell the displays of the jobs up to the first round of all_reduce."""
    validate(dry_run(settings.as_run(), cluster, [validate], new_report(settings.as_run())))


def run_validation(settings: ValidationRun, cluster: ClusterSettings, block: str = "") -> Health:
    """Raises `Unfit`, which holds the findings, if the validation itself failed.

    `block` is the name under which the cluster is saved, if it is.
    """
    report = new_report(settings.as_run(), title=settings.title)
    name = settings.cluster_name or block
    place = f"{cluster.kind}, in {cluster.workdir}" if cluster.workdir else cluster.kind
    report.of("validate").headline("cluster", f"{name} ({place})" if name else place)
    try:
        with open_run(settings.as_run(), locate(cluster), [validate], report) as run:
            run.cluster_name = settings.cluster_name
            health = validate(run)
    except Exception as error:
        # A run tells of its own failure, once it is open. One that can't reach its cluster never is.
        if settings.notify and not report.state.error:
            send_notification(settings.notify, f"{settings.title}: failed", str(error), report)
        raise
    if settings.validation.heartbeat:
        _ping(settings.validation.heartbeat, report)
    return health


def _ping(heartbeat: str, report: Report) -> None:
    import httpx

    try:
        url = heartbeat if heartbeat.startswith("http") else resolve_secret(heartbeat).get_secret_value()
        httpx.get(url, timeout=_PING_SECONDS, follow_redirects=True).raise_for_status()
    except (httpx.HTTPError, httpx.InvalidURL, PretrainError) as error:
        # The URL is a secret, and httpx's messages hold it.
        why = error if isinstance(error, PretrainError) else type(error).__name__
        report.note(f"The heartbeat wasn't sent ({why}).")
