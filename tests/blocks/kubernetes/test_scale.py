"""The scheduler's calls and the manifests' sizes, with a real disk and a stand-in for the API."""

import json
import time
from pathlib import Path
from unittest.mock import Mock

import pytest

from blocks.job import JobRef, JobSpec, State
from blocks.kubernetes.manifests import Manifests
from blocks.kubernetes.scheduler import KubernetesScheduler
from blocks.local_files import LocalFiles
from jobs.contract.errors import Mistake
from tests.blocks.disks import kubernetes_settings

LARGEST_OBJECT, LARGEST_ANNOTATIONS, MAX_ARG_STRLEN = 1 << 20, 256 << 10, 128 << 10
NODES = tuple(f"{number:04d}".rjust(63, "n") for number in range(1000))


class Api:
    """Keeps what is created, and ignores selectors."""

    now = staticmethod(time.time)

    def __init__(self):
        self.objects, self.listings = [], []

    def create(self, manifest, dry=False):
        self.objects += [] if dry else [manifest]

    def find(self, resource, *selectors, **options):
        self.listings.append(resource)
        return [found for found in self.objects if f"{found['kind'].lower()}s" == resource]

    def delete(self, resource, selector):
        return False


class Cluster:
    def __init__(self, folder):
        self.folder, self.api, self.files = folder, Api(), Mock(wraps=LocalFiles())
        self.settings = kubernetes_settings(folder)
        self.scheduler = KubernetesScheduler(self.settings, self.api, self.files)

    def submit(self, name, **options):
        job = JobSpec(("true",), name=name, folder=f"{self.folder}/{name}$$", **options)
        return JobRef(id=self.scheduler.submit(job), name=name, folder=job.folder, elements=job.elements)

    def start(self, name, **options):
        self.scheduler.release(job := self.submit(name, **options))
        return job


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)


@pytest.mark.parametrize(
    "shape",
    [
        {"elements": tuple(range(100_000, 181_000, 3))},
        {"pinned": {0: NODES}},
        {"pinned": {0: NODES}, "training": True},
        {"nodes": 1000, "excluded": NODES},
    ],
    ids=["scattered array", "one group", "pytorchjob", "exclusions"],
)
def test_a_large_job_is_within_kubernetes_and_linuxs_limits(cluster, shape):
    room = cluster.scheduler.room(JobSpec((), **shape))
    shape |= {"elements": shape.get("elements", (0,))[:room]}
    settings = kubernetes_settings(cluster.folder, train_as="pytorchjob")
    workload = Manifests(settings, JobSpec(("true",), name="pf-x", folder="/w/x", **shape)).workload()[-1]
    assert len(json.dumps(workload)) < LARGEST_OBJECT
    assert len(json.dumps(workload["metadata"]["annotations"])) < LARGEST_ANNOTATIONS
    pod = (workload["spec"].get("pytorchReplicaSpecs", {}).get("Master") or workload["spec"])["template"]
    assert max(len(json.dumps(entry)) for entry in pod["spec"]["containers"][0]["env"]) < MAX_ARG_STRLEN
    assert room == 1 or len(json.dumps(pod)) < 4000


def test_several_jobs_cost_the_calls_of_one(cluster):
    jobs = [cluster.start(f"pf-{number}", elements=(0, 1)) for number in range(6)]
    polled = cluster.scheduler.poll(jobs)
    assert {status.state for statuses in polled.values() for status in statuses.values()} == {State.WAITING}
    assert cluster.api.listings == ["jobs", "pods", "events"]


def test_a_poll_of_a_large_array_that_has_ended_takes_a_few_file_operations(cluster):
    job = cluster.start("pf-x", elements=tuple(range(0, 30_000, 3)))
    for element in job.elements[:200]:
        Path(job.folder, f".kubernetes/{element}.0.claim").write_text(f"n{element} 10.0.0.1\n")
        Path(job.folder, f"{element}.exit").write_text(f"{element % 2}\n")
        if element % 2:
            Path(job.folder, f".kubernetes/{element}.first").write_text(f"exited:1 n{element}\n")
    cluster.api.objects.clear()
    cluster.files.reset_mock()
    statuses = list(cluster.scheduler.poll([job])[job.id].values())
    assert [(s.exit_code, s.nodes) for s in statuses[:200]] == [
        (e % 2, (f"n{e}",)) for e in job.elements[:200]
    ]
    assert {status.state for status in statuses[200:]} == {State.CANCELLED}
    assert len(cluster.files.mock_calls) <= 5


def test_a_job_of_the_first_release_has_no_annotation_and_is_still_followed_by_its_ledger_entry(cluster):
    job = cluster.start("pf-old-train-1", nodes=2, elements=(4,))
    before = cluster.scheduler.poll([job])
    del cluster.api.objects[-1]["metadata"]["annotations"]
    assert cluster.scheduler.poll([job]) == before
    assert before[job.id][4].state.live


@pytest.mark.parametrize("trouble", ["cancelled on a full disk", "cut manifests"])
def test_a_held_job_that_cannot_run_is_neither_released_nor_held_for_ever(cluster, trouble):
    job = cluster.submit("pf-x")
    if trouble == "cut manifests":
        Path(job.folder, ".kubernetes/manifests.json").write_text('[{"apiV')
    else:
        cluster.files.write.side_effect = Mistake("full", "disk_full")
        cluster.scheduler.cancel(job)
    cluster.scheduler.release(job)
    assert (cluster.api.objects, cluster.scheduler.poll([job])[job.id][0].state) == ([], State.GONE)
