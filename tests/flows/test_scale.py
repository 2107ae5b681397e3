"""Round trips don't grow with the shards or the attempts. `benchmarks.round_trips` has the full size."""

from benchmarks.round_trips import Study


def test_round_trips_are_few_and_flat(tmp_path):
    counts = []
    for shards in (40, 1100):
        study = Study(tmp_path / str(shards), shards)
        study.tokenize()
        trips = study.train(max_steps=10, preemptions=3)
        counts.append((trips.submissions[0], trips.restart))
    assert counts[0] == counts[1]
    assert trips.submissions[0] <= 200
    assert trips.restart <= 100
    study.age(299)
    assert study.train(max_steps=20, preemptions=1).restart <= trips.restart
    assert (study.workdir / "run/report.html").stat().st_size < 300_000
    # Each shard went into one job, whose settings tell only of its own.
    arrays = [job for job in study.scheduler.jobs.values() if "jobs.data.tokenize" in job.command]
    assert [element for job in arrays for element in job.elements] == list(range(1100))
    assert max(len(text) for job in arrays for text in job.inputs.values()) < 100_000
