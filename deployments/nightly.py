"""Nightly validation: the schedules file, and a deployment for each of its clusters."""

import re
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from zoneinfo import available_timezones

from pydantic import Field, field_validator, model_validator

from blocks.kinds import load_cluster, names_block
from blocks.local_paths import with_secrets_beside
from blocks.parsing import parse_settings, read_settings
from flows.validation_run import ValidationRun, check_offline
from jobs.contract.errors import Mistake
from jobs.contract.settings import Settings
from jobs.contract.suggest import did_you_mean
from tasks.reporting.notify import load_notifier

if TYPE_CHECKING:
    from prefect.deployments.runner import RunnerDeployment


class Schedule(ValidationRun):
    """One cluster's validation, and when it runs."""

    name: str = Field("", description="Names its deployment and its folder. Empty: nightly-<the cluster>.")
    cluster: str = Field(description="A cluster file, a saved block (slurm-cluster/NAME) or mock.")
    cron: str = Field("0 2 * * *", description="When it runs.")
    timezone: str = Field("UTC", description="The time zone of `cron`, such as Europe/Paris.")

    @field_validator("timezone")
    @classmethod
    def _is_known(cls, zone: str) -> str:
        if zone != "UTC" and zone not in (zones := available_timezones()):
            raise ValueError(f'there is no time zone "{zone}".{did_you_mean(zone, zones)}')
        return zone

    @field_validator("name")
    @classmethod
    def _suits_prefect(cls, name: str) -> str:
        if re.search(r"[%&><]", name):
            raise ValueError("a deployment's name can't hold %, &, < or >")
        return name

    @model_validator(mode="after")
    def _named(self) -> Self:
        self.name = self.name or "nightly-" + re.sub(r"[^\w-]+", "-", Path(self.cluster).stem)
        return self


class Schedules(Settings):
    """The schedules file."""

    schedules: list[Schedule] = Field([Schedule(cluster="mock")], description="One for each cluster.")

    @field_validator("schedules")
    @classmethod
    def _named_apart(cls, schedules: list[Schedule]) -> list[Schedule]:
        for name, count in Counter(schedule.name for schedule in schedules).most_common(1):
            if count > 1:
                raise ValueError(f'{count} of them are called "{name}"; give each a `name` of its own')
        return schedules


def load_schedules(file: Path | None) -> list[Schedule]:
    """Checked as far as they can be without Prefect. With no file, the mock is validated every night."""
    folder = file.parent if file else Path()
    written = read_settings(file, Schedules) if file else {}
    values = with_secrets_beside(folder, written, "schedules.*.validation.heartbeat")
    schedules = parse_settings(Schedules, values, str(file or "")).schedules
    for schedule in schedules:
        if names_block(schedule.cluster):
            continue
        check_offline(schedule, load_cluster(schedule.cluster, folder))
        if schedule.cluster != "mock":
            schedule.cluster = str((folder / Path(schedule.cluster).expanduser()).absolute())
    return schedules


def nightly_deployment(schedule: Schedule) -> "RunnerDeployment":
    """Needs Prefect's API, where saved blocks are looked up."""
    from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
    from prefect.deployments.runner import RunnerDeployment
    from prefect.schedules import Cron
    from prefect.types.entrypoint import EntrypointType

    from flows.validate import validate

    try:
        cron = Cron(schedule.cron, timezone=schedule.timezone)
    except ValueError as error:
        raise Mistake(
            f'{schedule.name}: "{schedule.cron}" is not a cron line, such as "0 2 * * *".'
        ) from error
    if schedule.notify:
        load_notifier(schedule.notify)
    return RunnerDeployment.from_flow(
        validate,
        name=schedule.name,
        schedule=cron,
        parameters={
            "cluster": _as_parameter(schedule.cluster),
            "settings": schedule.model_dump(mode="json", include=set(ValidationRun.model_fields)),
        },
        concurrency_limit=ConcurrencyLimitConfig(
            limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW
        ),
        entrypoint_type=EntrypointType.MODULE_PATH,
    )


def _as_parameter(reference: str) -> Any:
    """A file is copied. A saved block goes by name, so each night takes it as it is, even if made anew."""
    from blocks.registered import as_block, saved_mock

    if reference == "mock":
        saved_mock()
        return {"$ref": {"block_document_slug": "mock-cluster/mock"}}
    cluster = as_block(load_cluster(reference))
    if names_block(reference):
        return {"$ref": {"block_document_slug": reference}}
    written = cluster.model_dump(mode="json", exclude_unset=True) | {"kind": cluster.kind}
    written.pop("block_type_slug", None)
    return written
