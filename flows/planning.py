"""What `plan`, `tune` and `forecast` do, for the commands and for flows. It loads no Prefect."""

from typing import Any

from blocks.connecting import connected
from blocks.parsing import parse_settings
from blocks.settings import ClusterSettings
from flows.pipeline import all_stages, check_offline, run_pipeline
from jobs.contract.errors import Mistake
from tasks.data.stages import curate, download, extract, tokenize
from tasks.forecast.ladder import ladder_of
from tasks.forecast.prediction import predict
from tasks.planning.capacity import PlanRequest
from tasks.planning.planner import make_a_plan
from tasks.planning.summary import summary_of
from tasks.provision.stage import locate
from tasks.runs.opening import dry_run, open_run
from tasks.settings import RunSettings
from tasks.train.forecast import Forecast, keep_forecast
from tasks.tune.stage import tune

_DATA_STAGES = ["download", "extract", "tokenize"]


def plan_of(
    request: PlanRequest, settings: RunSettings, cluster: ClusterSettings
) -> tuple[dict[str, Any], dict[str, Any]]:
    """What `--json` prints, and the run file's keys. Only the first is safe to show."""
    plan = make_a_plan(request, settings, cluster)
    keys = dict(plan.settings)
    if not plan.has_data and keys.get("name") == "sample":
        del keys["name"]
    planned = parse_settings(RunSettings, keys)
    dry_run(planned, cluster, all_stages(), presume_new=True)
    written = settings.train.model_dump(exclude_unset=True, exclude_defaults=True)
    shown = {key: value for key, value in planned.shown(only_given=True).items() if key in keys}
    return summary_of(plan, written) | {"settings": shown}, keys


def tune_run(settings: RunSettings, cluster: ClusterSettings, trials: int) -> dict[str, Any]:
    """It has a folder of its own, so the run may be live. The data that it prepares serves the run too."""
    if settings.sweep.vary:
        raise Mistake("tune is for one run. Leave out the sweep.")
    check_offline(settings, cluster)
    own = {"name": f"{settings.name}-tune", "stages": _DATA_STAGES, "custom_stages": [], "notify": ""}
    with open_run(settings.model_copy(update=own), locate(cluster), [*all_stages(), tune]) as run:
        texts = extract(run, download(run))
        tuned = tune(run, tokenize(run, curate(run, texts) if run.selected("curate") else texts), trials)
    told = tuned.model_dump(mode="json", exclude={"format"})
    return {"status": "done", "name": settings.name, **told, "cost": run.report.state.cost}


def forecast_of(settings: RunSettings, cluster: ClusterSettings) -> tuple[Forecast, dict[str, Any]]:
    """Train the ladder as a sweep, or find it trained. Returns the forecast, and what `--json` prints."""
    check_offline(settings, cluster)
    ladder = ladder_of(dry_run(settings, cluster, ()))
    state = run_pipeline(ladder.sweep, cluster)
    with connected(located := locate(cluster)) as connection:
        predicted = predict(connection.files, located.workdir, ladder)
        keep_forecast(connection.files, f"{located.workdir}/{settings.name}", predicted)
    told = predicted.final.model_dump(exclude={"progress"}) | {
        "share": predicted.share,
        "poor_fit": predicted.doubt,
        "cost": round(sum(each["cost"] or 0 for each in state.runs), 2) if cluster.node_hour_price else None,
    }
    return predicted, {"status": "done", "name": settings.name, **told, "runs": state.runs}
