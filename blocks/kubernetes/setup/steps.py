"""Make a Kubernetes cluster ready. It keeps no state: each run looks, and does what is left."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial

from blocks.kubernetes.api import Api, Refused, resource_of
from blocks.kubernetes.fields import KubernetesFields
from blocks.kubernetes.pod_spec import Object
from blocks.kubernetes.setup.helm import Chart, Helm
from blocks.kubernetes.setup.operators import OPERATORS, DraDriver, NetworkOperator, Operator
from blocks.kubernetes.setup.own_objects import outdated_part, own_objects
from blocks.kubernetes.setup.survey import Survey
from blocks.provision import local
from blocks.provision.provisioner import ProvisionReport
from blocks.provision.tools import Workshop, workshop
from blocks.provision.waiting import Pending, wait
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.fingerprints import fingerprint

_HELM_WAITS = 4
"""Helm gives its timeout to the CRDs, the hooks and the pods in turn."""


@dataclass(frozen=True)
class Step:
    subject: str
    detail: str
    """What is there, or what will be done."""
    act: Callable[[Workshop], object] | None = field(default=None, repr=False)
    """None if there is nothing to do."""
    chart: Chart | None = None


class Setup:
    def __init__(self, settings: KubernetesFields, api: Api) -> None:
        self._settings, self._api, self._helm = settings, api, Helm(settings)
        self.target = f"{api.server}, namespace {api.namespace}"

    def steps(self) -> list[Step]:
        """Look at the cluster, and change nothing."""
        try:
            for kind in ("secrets", "deployments"):
                self._api.require_everywhere(kind)
        except Refused as error:
            said = str(error).splitlines()[0]
            raise Mistake(f"`setup` needs the kubeconfig of a cluster admin. {said}", error.cause) from error
        survey = Survey.of(self._api, self._helm)
        objects = own_objects(self._settings, self._api.namespace)
        operators = (kind(self._settings, survey) for kind in OPERATORS)
        return [*map(self._object, objects), *(step for each in operators for step in self._operator(each))]

    def apply(self, agreed: list[Step], report: ProvisionReport) -> None:
        """Take those of the `agreed` steps that are still to be taken."""
        subjects = [step.subject for step in agreed if step.act]
        if not subjects:
            return
        folder = local.state_folder("setup", fingerprint(self._api.server))
        # A Helm that has outlived a killed run holds this folder, and may finish its step meanwhile.
        with workshop(folder, report, _HELM_WAITS * self._settings.setup.timeout + 60) as shop:
            steps, has_waited = self.steps(), False
            while step := next((each for each in steps if each.act and each.subject in subjects), None):
                if step.subject == DraDriver.title and not has_waited:
                    # Only once they offer GPUs do the nodes' labels say whose driver they have.
                    self.await_devices(report)
                    steps, has_waited = self.steps(), True
                    continue
                assert step.act
                report.note(f"{step.subject}: {step.detail}")
                step.act(shop)
                subjects.remove(step.subject)
                # A chart's values depend on what those before it have done.
                steps = self.steps() if step.chart and subjects else steps

    def await_devices(self, report: ProvisionReport) -> None:
        """Operators that `setup` installed go on building drivers after Helm is done. `check` judges them."""
        settings, ours = self._settings, {each.name for each in self._helm.releases() if each.is_ours}
        wanted = [settings.gpu_resource] * bool(settings.gpus_per_node and "gpu-operator" in ours)
        wanted += [
            name for name in settings.devices if name.startswith("rdma/") and "network-operator" in ours
        ]

        def look() -> Pending | None:
            offers = [node["status"].get("allocatable", {}) for node in self._api.find("nodes")]
            lacking = [name for name in wanted if all(each.get(name, "0") == "0" for each in offers)]
            return Pending(f"no node offers {' or '.join(lacking)} yet") if lacking else None

        try:
            if wanted and not settings.autoscaling:
                wait("the operators", look, report, settings.setup.timeout)
        except Mistake as error:
            if error.cause != Cause.TIMEOUT:
                raise
            report.note(str(error))

    def _object(self, wanted: Object) -> Step:
        resource, name = resource_of(wanted), wanted["metadata"]["name"]
        subject = f"{wanted['kind']} {name}"
        if (found := self._api.get(resource, name)) is None:
            return Step(subject, "create it", lambda _: self._api.create(wanted))
        if changes := outdated_part(wanted, found):
            return Step(subject, "bring it up to date", lambda _: self._api.patch(resource, name, changes))
        return Step(subject, "there already")

    def _operator(self, operator: Operator) -> Iterator[Step]:
        release, is_coming = operator.release(), operator.is_to_install()
        yield self._installation(operator) if is_coming else Step(operator.title, _why_left(operator))
        is_ours = is_coming or (release and release.is_ours and release.status == "deployed")
        if isinstance(operator, NetworkOperator) and is_ours and operator.wishes.install is not False:
            yield self._object(operator.policy())

    def _installation(self, operator: Operator) -> Step:
        chart, begun = operator.chart(), operator.release()
        if operator.survey.version < operator.oldest_kubernetes and not operator.wishes.version:
            raise Mistake(
                "{} {} needs Kubernetes {}.{}. ".format(
                    chart.release, chart.version, *operator.oldest_kubernetes
                )
                + f"Upgrade the cluster, or set setup.{operator.key}.version to an older one."
            )
        origin = chart.repository or chart.source
        verb = "finish installing" if begun else "install"
        detail = f"{verb} {chart.version} from {origin} in {chart.namespace}"
        return Step(operator.title, detail, partial(self._helm.install, chart=chart, begun=begun), chart)


def _why_left(operator: Operator) -> str:
    if release := operator.release():
        whose = "" if release.is_ours else ", which someone else installed"
        return (
            f"there already: {release.chart} as {release.namespace}/{release.name} ({release.status}){whose}"
        )
    if found := operator.found_otherwise():
        return f"there already: {found}"
    is_off = operator.wishes.install is False
    return f"not needed: {f'setup.{operator.key}.install is false' if is_off else operator.why_not_needed()}"


@contextmanager
def setting_up(settings: KubernetesFields) -> Iterator[Setup]:
    with closing(Api(settings)) as api:
        yield Setup(settings, api)
