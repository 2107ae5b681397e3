"""What decides the built-in recipes' speed, counted at their real sizes by `benchmarks.step_counts`."""

import pytest

pytestmark = pytest.mark.slow
IN_CI = ["llama/180m", "llama3/8b, split"]
OTHERS = ["tiny", "gpt3/126m", "gpt3/5b", "gpt3/7b_improved", "gpt3/20b", "gpt3/175b", "llama3/8b"]
OTHERS += ["qwen3/0.6b", "qwen3/8b", "olmo3/7b"]


@pytest.mark.parametrize(
    "case", [*IN_CI, *(pytest.param(each, marks=pytest.mark.thorough) for each in OTHERS)]
)
def test_a_recipe_wastes_no_graph_collective_sync_or_copy(case):
    from benchmarks.step_counts import MICRO_BATCHES, ours, plan_for

    counts = ours(plan := plan_for(case))
    assert (counts["graphs"], counts["breaks"], counts["syncs"]) == ([1, 1], 0, 1)
    assert (counts["copies in a save"], counts["staged over written"]) == (1, pytest.approx(1, abs=1e-3))
    assert plan.host_bytes / 3 < counts["host GiB a node"] * 2**30 <= plan.host_bytes * 1.001
    # Recomputing a block repeats the two of its forward pass.
    a_layer = (plan.recipe.tensor_parallel > 1) * (6 if plan.settings.activation_checkpointing else 4)
    split = counts["collectives"].get("tensor all-reduce", [0])[0]
    assert split == a_layer * plan.recipe.model.layers * MICRO_BATCHES
