"""What each node can be asked alone: its inventory, and DCGM's diagnostic."""

from collections import Counter
from dataclasses import dataclass, field, replace

from blocks.job import Container, JobSpec
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.validation import Check, NodeHealth, ValidationSettings, Verdict
from jobs.validate import dcgm, inventory, passive
from jobs.validate.inventory import Inventory
from jobs.validate.text import last_line
from tasks.provision.training_site import training_container, training_python
from tasks.validate.checks import Checks, Result, script_job
from tasks.validate.pairing import NEARLY_ALL
from tasks.validate.used_paths import host_parts

_INVENTORY_DEADLINE = 600
"""Long, because a container's first start on a node counts towards it."""
_DCGM_DEADLINES = {1: 600, 2: 1200, 3: 3600, 4: 4 * 3600}
_DCGM_ALREADY_RUNNING = 217
_NO_VERDICT = "DCGM gave no verdict"
FOUND_BUSY = "DCGM found a GPU busy"
_GET_DCGM = "Install DCGM, or set validation.dcgm_image to a tag of nvcr.io/nvidia/cloud-native/dcgm."

Peers = dict[str, Inventory]


@dataclass
class NodeFindings:
    nodes: dict[str, NodeHealth] = field(default_factory=dict)
    inventories: dict[str, Inventory] = field(default_factory=dict)
    """Of the nodes that answered."""
    diagnosed: bool = False
    """DCGM gave a verdict on some node."""
    cause: str = ""
    notes: list[str] = field(default_factory=list)


def dcgm_deadline(settings: ValidationSettings) -> float:
    return settings.dcgm_timeout or _DCGM_DEADLINES[settings.dcgm_level]


def check_each_node(
    checks: Checks,
    settings: ValidationSettings,
    nodes: list[str],
    gpus: int,
    peers: Peers | None = None,
    dcgm_works: bool = False,
) -> NodeFindings:
    """`gpus` is how many each node should have. In a second test, `peers` are the fleet to compare with."""
    listed, diagnosed = _run_jobs(checks, settings, nodes, gpus)
    found = NodeFindings()
    for node, result in listed.items():
        contents = inventory.read(result.log + (diagnosed[node].log if node in diagnosed else ""))
        found.nodes[node] = _judge_inventory(result, contents, gpus)
        if contents.complete:
            found.inventories[node] = contents
    fleet = (peers or {}) | found.inventories
    flaws = [flaw for flaw in passive.flaws(fleet) if flaw.node in found.nodes]
    if peers is None:
        flaws = _confirmed(checks, settings, gpus, fleet, flaws)
    for flaw in flaws:
        if flaw.severity != "warning" and found.nodes[flaw.node].verdict == "healthy":
            found.nodes[flaw.node] = _failed(flaw.check, flaw.severity, flaw.text)
    sound = [node for node, health in found.nodes.items() if health.verdict == "healthy"]
    diagnoses = {node: _judge_dcgm(diagnosed[node], settings, gpus) for node in sound if node in diagnosed}
    passes_nowhere = not dcgm_works and all(each.verdict != "healthy" for each in diagnoses.values())
    if diagnoses and not gpus and settings.nccl and passes_nowhere:
        found.notes.append("DCGM was left out: gpus_per_node is 0, and it passes on no node.")
    else:
        found.nodes |= diagnoses
        found.diagnosed = any(health.verdict != "untested" for health in diagnoses.values())
    if peers is None:
        _look_for_common_cause(found, listed | diagnosed)
    _add_inventories(found)
    for flaw in flaws:
        if flaw.text not in found.nodes[flaw.node].reason:
            found.nodes[flaw.node].warnings.append(flaw.text)
    return found


def _confirmed(
    checks: Checks, settings: ValidationSettings, gpus: int, fleet: Peers, flaws: list[passive.Flaw]
) -> list[passive.Flaw]:
    """Take a second inventory of the nodes whose flaws may pass, and make warnings of those that have."""
    beyond_doubt = {flaw.node for flaw in flaws if flaw.severity != "warning" and not flaw.may_pass}
    if not (nodes := sorted({flaw.node for flaw in flaws if flaw.may_pass} - beyond_doubt)):
        return flaws
    second = replace(checks, folder=f"{checks.folder}/second-sample")
    listed, _ = _run_jobs(second, settings.model_copy(update={"dcgm": False}), nodes, gpus)
    again = {
        node: inventory.read(result.log) for node, result in listed.items() if result.ending.kind == "done"
    }
    lasting = [
        each for each in passive.flaws(fleet | again) if each.node in again and each.severity != "warning"
    ]
    cleared = {node for node, each in again.items() if each.gpu_ids == fleet[node].gpu_ids}
    cleared -= {flaw.node for flaw in lasting}
    passed = [
        flaw._replace(severity="warning", text=f"it passed a second test, after: {flaw.text}")
        for flaw in flaws
        if flaw.may_pass and flaw.node in cleared
    ]
    settled = cleared | {flaw.node for flaw in lasting}
    return lasting + passed + [flaw for flaw in flaws if not (flaw.may_pass and flaw.node in settled)]


def _run_jobs(
    checks: Checks, settings: ValidationSettings, nodes: list[str], gpus: int
) -> tuple[dict[str, Result], dict[str, Result]]:
    """Each node's inventory and its diagnosis. One job does both, unless they need different containers."""

    def run_on(names: list[str], name: str, job: JobSpec, deadline: float) -> dict[str, Result]:
        checks.ctx.report.progress(None, f"{name} on {len(names)} nodes")
        results = checks.on([(n,) for n in names], name, job, deadline, _script_began)
        return {result.nodes[0]: result for result in results}

    cluster = checks.run.cluster
    # The mock's software, disks and kernel log are those of the flow's own machine.
    listing = ["gpus"] if cluster.simulated else ["gpus", "software", *host_parts(checks.run)]
    python = "simulated-compute" if cluster.simulated else training_python(checks.run)
    first = [*listing, "compute", python] if settings.compute and gpus else listing
    level, env = f"dcgm={settings.dcgm_level}", {"PF_LOCAL_DISK": cluster.local_disk}
    container = _dcgm_container(checks, settings) if settings.dcgm else None
    if settings.dcgm and container is None:
        both = run_on(nodes, "dcgm", script_job("node.sh", *first, level, env=env), dcgm_deadline(settings))
        return both, both
    listed = run_on(nodes, "inventory", script_job("node.sh", *first, env=env), _INVENTORY_DEADLINE)
    diagnosis = script_job("node.sh", *listing, level, container=container, env=env)
    answered = [node for node in nodes if listed[node].ending.kind == "done"]
    return listed, run_on(answered, "dcgm", diagnosis, dcgm_deadline(settings)) if settings.dcgm else {}


def _dcgm_container(checks: Checks, settings: ValidationSettings) -> Container | None:
    """Return the container that DCGM runs in, or None if it runs where the other checks do."""
    run = checks.run
    image, usual = settings.dcgm_image, training_container(run) or run.cluster.container
    if image.endswith((".sqsh", ".sif")):
        image = run.cluster.locate(image)
        if not checks.has_file(image):
            raise Mistake(f"validation.dcgm_image: there is no {image} on the cluster.")
    if run.cluster.simulated or image == usual.image or not (image or run.cluster.runs_on_host):
        return None
    return usual.model_copy(update={"image": image})


def _failed(check: Check, verdict: Verdict, reason: str) -> NodeHealth:
    return NodeHealth(verdict=verdict, check=check, reason=reason)


def _script_began(result: Result) -> bool:
    return inventory.read(result.log).begun


def _judge_inventory(result: Result, contents: Inventory, gpus: int) -> NodeHealth:
    if result.not_run:
        return _failed("inventory", "untested", result.not_run)
    if not inventory.read(result.log).complete:
        if result.ended_early:
            return _failed("inventory", "faulty", f"the inventory failed: {result.ended_early}")
        said = last_line(result.log) or result.ending.message
        return _failed("inventory", "misconfigured", f"a job can't run on it: {said}")
    seen = len(contents.gpu_ids)
    # Without nvidia-smi, the diagnostic and the probe count the GPUs.
    if "nvidia-smi" in contents.tools and seen < gpus:
        reason = f"nvidia-smi sees {seen} of {gpus} GPUs" + (
            f": {contents.problem}" if contents.problem else ""
        )
        if "version mismatch" in contents.problem:
            return _failed("inventory", "misconfigured", f"{reason}. Reboot it, to load the new driver.")
        return _failed("inventory", "faulty", reason)
    if (errors := contents.facts.get("ecc_errors", "0")) != "0":
        return _failed(
            "inventory", "faulty", f"{errors} uncorrected ECC errors since its GPUs were last reset"
        )
    return NodeHealth(verdict="healthy")


def _judge_dcgm(result: Result, settings: ValidationSettings, gpus: int) -> NodeHealth:
    found = dcgm.read(result.log)
    if found.verdict == "fail":
        if found.busy:
            return _failed("dcgm", "untested", f"{FOUND_BUSY}: {found.reason}")
        if found.fix:
            return _failed("dcgm", "misconfigured", f"DCGM: {found.reason} Fix: {found.fix}")
        return _failed("dcgm", "faulty", f"DCGM: {found.reason}")
    if result.not_run:
        return _failed("dcgm", "untested", result.not_run)
    if result.ended_early:
        return _failed("dcgm", "faulty", f"DCGM: {result.ended_early}")
    if result.ending.exit_code == _DCGM_ALREADY_RUNNING:
        return _failed("dcgm", "untested", "it is busy with another DCGM diagnostic")
    if problem := _dcgm_problem(result, found, settings):
        return _failed("dcgm", "misconfigured", f"{_NO_VERDICT}: {problem}")
    if 0 < found.gpus < gpus:
        return _failed("dcgm", "faulty", f"DCGM sees {found.gpus} of {gpus} GPUs")
    return NodeHealth(verdict="healthy", warnings=found.warnings)


def _dcgm_problem(result: Result, found: dcgm.DcgmResult, settings: ValidationSettings) -> str:
    contents = inventory.read(result.log)
    if contents.complete and "dcgmi" not in contents.tools:
        return f"dcgmi isn't on the PATH. Fix: {_GET_DCGM}"
    if found.verdict == "error":
        fix = " Fix: Start it: systemctl start nvidia-dcgm." if "host engine" in found.reason else ""
        return found.reason + fix
    if result.ending.kind != "done":
        return f"its tests passed, but the job {result.ending.message}"
    if settings.dcgm_level > 1 and not found.tested_hardware:
        return f"level {settings.dcgm_level} ran no hardware test"
    return ""


def _look_for_common_cause(found: NodeFindings, results: dict[str, Result]) -> None:
    """Take the blame off nodes when nearly all of them fail one check."""
    if results and all(result.ending.cause == Cause.CANNOT_START for result in results.values()):
        found.cause = f"no check could start: {next(iter(results.values())).not_run}"
        return
    tested = sum(health.verdict != "untested" for health in found.nodes.values())
    for check, count in Counter(health.check for health in found.nodes.values() if health.bad).most_common(1):
        failing = {
            name: health for name, health in found.nodes.items() if health.bad and health.check == check
        }
        # One or two nodes that are checked by name may well all be broken, unless the tool never ran.
        no_verdicts = all(health.reason.startswith(_NO_VERDICT) for health in failing.values())
        if count < NEARLY_ALL * tested or not (tested >= 3 or no_verdicts):
            return
        name, example = next(iter(failing.items()))
        found.cause = (
            f"the {check} check failed on {count} of {tested} nodes, so the cause is likely cluster-wide "
            f"({name}: {example.reason})"
        )
        for name, health in failing.items():
            reason = f"likely a cluster-wide cause: {health.reason}"
            found.nodes[name] = NodeHealth(verdict="untested", check=check, reason=reason, suspect=True)


def _add_inventories(found: NodeFindings) -> None:
    for name, oddities in inventory.oddities(found.inventories).items():
        health, contents = found.nodes[name], found.inventories[name]
        health.hardware, health.inventory = contents.hardware, contents.facts
        health.warnings += oddities
        if xids := contents.facts.get("xids"):
            health.warnings.append(f"its kernel log has Xid errors: {xids}")
