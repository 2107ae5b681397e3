import json
import shutil

import pytest

from jobs.contract.errors import Cancelled, Mistake
from tasks.runs import mirror_lease
from tasks.runs.unmirrored import storage_warning
from tests.conftest import wait_for
from tests.runs.study import TRAINING, Study, weights_of

pytestmark = pytest.mark.slow
SECRETS = (
    'secrets={AWS_ACCESS_KEY_ID: "env:AWS_ACCESS_KEY_ID", AWS_SECRET_ACCESS_KEY: "env:AWS_SECRET_ACCESS_KEY"}'
)
TRAIN = "stages=download,extract,tokenize,train"


@pytest.fixture
def mirror(bucket, s3_endpoint):
    return f"train.mirror=s3://{bucket.name}/kept", f"train.mirror_endpoint={s3_endpoint}", SECRETS


@pytest.fixture
def elsewhere(tmp_path, text, preloaded_python):
    (tmp_path / "elsewhere").mkdir()
    return Study(tmp_path / "elsewhere", text, preloaded_python)


def whole_steps(bucket):
    return [
        int(each.key.split("-")[1]) for each in bucket.objects.all() if each.key.endswith("/manifest.json")
    ]


@pytest.mark.slurm
@pytest.mark.xdist_group("runs")
@pytest.mark.thorough
def test_a_run_whose_cluster_is_lost_finishes_on_slurm(
    study, mirror, bucket, slurm, undisturbed, command, s3_endpoint
):
    study.use({"kind": "mock", "faults": [{"kind": "hangs", "at_step": 35}]})
    with study.running(*mirror) as ended:
        wait_for(lambda: 30 in whole_steps(bucket), 300, "step 30 in the mirror")
        command("cancel", "gpt")
    assert isinstance(ended[0], Cancelled)
    shutil.rmtree(study.workdir)

    study.use(slurm.cluster())
    with slurm.reaching(int(s3_endpoint.rpartition(":")[2])):
        state = study.run(*mirror)
    assert weights_of(state) == undisturbed[1]
    [log] = study.dir.glob("train/ledger/0001-*/0*.log")
    assert '"kind": "resumed", "step": 30' in log.read_text()
    assert whole_steps(bucket)[-1] == 60


def test_another_identity_and_a_live_writer_are_refused(study, elsewhere, mirror, bucket, monkeypatch):
    monkeypatch.setattr(mirror_lease, "BEAT_SECONDS", 2)
    study.run(*mirror, TRAIN, "train.max_steps=10")
    assert storage_warning(study.cluster) == "No checkpoint exists only there."
    before = {each.key: each.e_tag for each in bucket.objects.all()}
    with pytest.raises(Mistake, match=r"holds another run: .*seed"):
        elsewhere.run(*mirror, "train.seed=5")
    assert {each.key: each.e_tag for each in bucket.objects.all()} == before

    study.hold(TRAINING)
    with study.running(*mirror, TRAIN, "train.max_steps=20") as ended:
        wait_for(lambda: len(study.starts(TRAINING)) == 2)
        with pytest.raises(Mistake, match=f"is being written by {study.dir}"):
            elsewhere.run(*mirror)
    assert (ended[0].status, whole_steps(bucket), elsewhere.starts("jobs")) == ("done", [10, 20], [])

    # A copy that has rotted is passed over for the one before it.
    [weights, *_] = [
        e for e in bucket.objects.filter(Prefix="kept/gpt/step-00000020") if e.key.endswith("distcp")
    ]
    weights.put(Body=b"\0" * weights.size)
    assert elsewhere.run(*mirror, TRAIN, "train.max_steps=20").status == "done"
    [log] = elsewhere.dir.glob("train/ledger/0001-*/0*.log")
    assert '"kind": "resumed", "step": 10' in log.read_text()


def test_missing_objects_are_sent_again_or_passed_over_and_a_milestone_comes_back(
    study, elsewhere, mirror, bucket
):
    def weights(step):
        return [
            each for each in bucket.objects.all() if f"step-{step:08d}" in each.key and ".distcp" in each.key
        ]

    keys = (*mirror, TRAIN, "train.max_steps=30", "train.keep_every=10")
    study.run(*keys)
    weights(10)[0].delete()
    study.run(*keys)
    assert weights(10)

    weights(30)[0].delete()
    elsewhere.run(*keys)
    assert elsewhere.steps() == [20, 30]
    elsewhere.run(*keys, "train.restore_steps=10")
    assert elsewhere.steps() == [10, 20, 30]
    with pytest.raises(Mistake, match="has no step 15"):
        elsewhere.run(*keys, "train.restore_steps=15")


def test_a_bucket_that_is_not_there_is_refused_before_any_job(study, s3_endpoint):
    with pytest.raises(Mistake, match=r"Check train\.mirror, and that the bucket exists"):
        study.run("train.mirror=s3://nowhere/x", f"train.mirror_endpoint={s3_endpoint}", SECRETS)
    assert not study.starts("jobs")


def test_teardown_names_the_checkpoints_that_no_mirror_has(undisturbed):
    study, _ = undisturbed
    steps = json.dumps(study.steps())[1:-1]
    assert storage_warning(study.cluster) == f"These checkpoints exist nowhere else:\n  gpt: steps {steps}"
