"""An open run: its settings, its cluster and its folder. All of its stages share it."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar, cast

from pydantic import SecretStr

from blocks.cluster import Connection
from blocks.job import Resources
from blocks.secrets import resolve_secret
from blocks.settings import ClusterSettings
from jobs.contract.records import R, Record
from tasks.reporting.notify import load_notifier, send_notification
from tasks.reporting.report import Report
from tasks.runtime.dispatcher import Dispatcher
from tasks.runtime.ledger import Ledger, create_record, read_whole
from tasks.runtime.work import Packages, Work
from tasks.settings import RunSettings

T = TypeVar("T")


class Producer(NamedTuple):
    """What made a file, and could make it again."""

    stage: str
    work: Work[Any]
    element: int
    size: int | None


# Not a dataclass, which Prefect would search for other tasks' results whenever it is an argument.
class Run:
    """What `open_run` gives, and what each stage takes first. `dir` is its folder on the cluster."""

    def __init__(
        self,
        settings: RunSettings,
        cluster: ClusterSettings,
        connection: Connection,
        report: Report,
        dry: bool = False,
        aside: bool = False,
    ) -> None:
        """With `aside`, it works on the run's folder without being the flow that drives the run."""
        self.settings, self.cluster, self.report, self.dry = settings, cluster, report, dry
        self.asked = settings
        """As the user gave them. `settings` also has what a fork inherits, and a begun run's defaults."""
        self.files, self.nodes, self.scheduler = connection.files, connection.nodes, connection.scheduler
        self.dir = report.state.run_dir = f"{cluster.workdir}/{settings.name}"
        report.state.node_hour_price = cluster.node_hour_price
        self.data_dir = f"{cluster.workdir}/data"
        self.dispatcher = Dispatcher(cluster, connection, self.dir, settings.retries, aside)
        self.dispatcher.alert = lambda what, body: self.notify(f"{settings.name} {what}", body)
        self.restarted = False
        """Its controller has been started again, which is no news of the nodes."""
        self.own_node = ""
        """The node of its controller's job, which no job can have whole."""
        self.cluster_name = ""
        """What tells its validations from those of other clusters in the same folder."""
        self.is_training = threading.Event()
        """Its training job has its nodes."""
        self.evaluate_every = 0
        """Set by whoever will evaluate those steps, and release their checkpoints."""
        self.forecast_lines: dict[str, list[tuple[float, float]]] = {}
        """What a forecast expects of its validation loss, for the chart."""
        self.packages: dict[str, Packages] = {}
        """By stage, for those that are known to run."""
        self.outputs: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        """By stage, as `--json` names them."""
        self.producers: dict[str, Producer] = {}
        self.calls: list[Callable[[], object]] = []
        """Each waits for the end of a stage's call."""
        self._locks: dict[Hashable, threading.RLock] = {}
        self._known: dict[Hashable, Any] = {}

    def selected(self, stage: str) -> bool:
        return self.settings.selects(stage)

    def resources(self, stage: str, wanted: Resources | None = None) -> Resources:
        """The cluster's, under what the stage `wanted`, under the run file's."""
        resources = self.cluster.overridden_by(wanted or Resources())
        return resources.overridden_by(self.settings.resources.get(stage, Resources()))

    def secrets(self) -> dict[str, SecretStr]:
        return {name: self.secret(place) for name, place in self.settings.secrets.items() if place}

    def secret_places(self) -> set[str]:
        """All that the run and its cluster declare."""
        ssh = getattr(self.cluster, "ssh", None)
        logins = [ssh.password, ssh.passphrase, ssh.key_file and f"file:{ssh.key_file}"] if ssh else []
        own = [*self.settings.secrets.values(), self.settings.train.wandb.api_key]
        return set(filter(None, [*own, self.cluster.ngc_key, *logins]))

    def secret(self, place: str) -> SecretStr:
        """The value, which from now on is redacted in all that the run shows."""
        if self.dry:
            return SecretStr("<secret>")
        secret = self.once(("secret", place), lambda: resolve_secret(place))
        self.report.redact.add(secret.get_secret_value())
        return secret

    def notify(self, subject: str, body: str) -> bool:
        """Returns whether a notification was sent."""
        wanted = bool(self.settings.notify) and not self.dry
        return wanted and send_notification(self.settings.notify, subject, body, self.report, self.notifier)

    def notifier(self) -> Any:
        """Loaded once, so that it outlasts the server that keeps it."""
        return self.once("notifier", lambda: load_notifier(self.settings.notify))

    def patiently(self, call: Callable[[], T]) -> T:
        """Call it again for as long as the connection is cut. This is for what a flow does between stages."""
        return self.dispatcher.patiently(self.report, call)

    def lock(self, key: Hashable) -> threading.RLock:
        return self._locks.setdefault(key, threading.RLock())

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Computed by the first stage that asks, so that all see the same."""
        with self.lock(key):
            if key not in self._known:
                self._known[key] = compute()
            return cast(T, self._known[key])

    def forget(self, *keys: Hashable) -> None:
        for key in keys:
            self._known.pop(key, None)

    def start_over(self, settings: RunSettings) -> None:
        """Before any stage runs, take other settings and forget all that followed from the earlier ones."""
        self.settings, self.report.state.settings = settings, settings.shown()
        self._known.clear()

    def ledger(self, folder: str) -> Ledger:
        return Ledger(self.files, folder)

    def recorded(self, work: Work[R]) -> dict[int, R]:
        """The work's records by element, whether or not their files are still there."""
        paths = {work.record_path(element): element for element in work.job.elements}
        return {paths[p]: record for p, record in read_whole(self.files, list(paths), work.returns).items()}

    def intact(self, records: dict[int, R]) -> dict[int, R]:
        """Return the records whose files are as they say."""
        sizes = {element: record.sizes() for element, record in records.items()}
        lacking = self.lacking({path: size for each in sizes.values() for path, size in each.items()})
        return {element: record for element, record in records.items() if lacking.isdisjoint(sizes[element])}

    def lacking(self, sizes: dict[str, int | None]) -> set[str]:
        """The files that are missing, or of another size. Where none is given, any but 0 will do."""
        found = self.files.stat_many(list(sizes)) if sizes else {}
        return sizes.keys() - {
            path
            for path, info in found.items()
            if info.is_folder or (info.size > 0 if sizes[path] is None else info.size == sizes[path])
        }

    def read(self, path: str, record_type: type[R]) -> R | None:
        content = self.files.read(path)
        return None if content is None else record_type.decode(content, path, self.files.workdir)

    def write(self, path: str, record: Record) -> None:
        self.files.write(path, record.encode(path, self.files.workdir))

    def create(self, path: str, record: R) -> R:
        """Store the record unless a rival was first, and return the one that counts."""
        return create_record(self.files, path, record)
