"""No rank holds more than it must: under AMP, and from the start."""

import functools

import pytest
import torch

import truestep as ts
from support import language_models, layouts, ranks
from support import sharded_memory as jobs
from support.sharded_memory import SHARDED
from support.tiny import assert_identical, assert_near

AMP = {
    "rules": {},
    "native": {"amp_casting": "native"},
    "O2": {"amp_level": "O2"},
    "frozen": {"frozen": True},
    "recomputed": {"activation_checkpointing": True},
}
FIRST_LAYERS = (torch.nn.Linear, jobs.Follower)
LAYOUTS = {"sharded": ts.Sharded(block_parameters=100), "split": ts.TensorParallel(2)}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    jobs.llama().save_pretrained(folder / "files", max_shard_size=1500)
    assert len(list(folder.glob("files/*.safetensors"))) > 2
    todo = {
        ("amp", name): (functools.partial(jobs.under_amp, SHARDED, **options),)
        for name, options in AMP.items()
    }
    todo |= {("dtypes", k): (jobs.mixed_dtypes, SHARDED, k) for k in ("small", "frozen", "large")}
    todo |= {("generated", room): (jobs.generated, SHARDED, room) for room in (1000, 2**40)}
    todo |= {("trials", kind): (jobs.trials_under_amp, SHARDED, kind) for kind in FIRST_LAYERS}
    todo["gathers"] = (jobs.gathers_in_a_step,)
    todo["originals"] = jobs.keeps_originals, SHARDED
    for name, strategy in LAYOUTS.items():
        todo["function", name] = jobs.from_a_function, strategy
        todo["files", name] = jobs.from_a_path, strategy, folder / "files", folder / name
    todo["function", "replicated"] = jobs.from_a_function, "data_parallel"
    todo["Adagrad"] = jobs.from_a_function, SHARDED, "Adagrad"
    todo["checkpoint", "sharded"] = jobs.from_a_path, LAYOUTS["sharded"], folder / "split"
    todo["checkpoint", "split"] = jobs.from_a_path, LAYOUTS["split"], folder / "sharded"
    return ranks.run(2, layouts.each, todo)[1]


def check_amp(results):
    for name, options in AMP.items():
        result, alone = results["amp", name], jobs.under_amp("auto", **options)
        assert_near(result["weights"], alone["weights"], 1e-6)
        assert result["loss"] == pytest.approx(alone["loss"], abs=1e-6)
        in_half = {key for key, dtype in result["dtypes"].items() if dtype == torch.bfloat16}
        assert in_half == {"dense.weight", "dense.bias", "bare"}
        assert set(result["alive"]) == {0}
        assert name == "recomputed" or max(alone["alive"]) >= 2 * jobs.BLOCKS


def check_trials(results):
    for kind in FIRST_LAYERS:
        weights, hidden_passes = results["trials", kind]
        assert_near(weights, jobs.trials_under_amp("auto", kind)[0], 1e-6)
        assert hidden_passes == 2


def check_gathers(results):
    assert results["gathers"] == 1 + 2 * 3  # The root once, and three blocks in each direction.


def check_dtypes(results):
    for kind in ("small", "frozen"):
        assert_near(results["dtypes", kind], jobs.mixed_dtypes("auto", kind), 1e-2)
    assert "1.large is torch.float32 and 1.bare is torch.bfloat16" in str(
        results["dtypes", "large"]
    )


def check_generation(results):
    alone, _ = jobs.generated("auto")
    for room, at_once in ((1000, 1), (2**40, jobs.BLOCKS)):
        assert_near(results["generated", room], (alone, at_once))


def check_functions(results):
    assert results["originals"] is False
    alone = jobs.from_a_function("auto")
    first, last = (alone["first"][f"blocks.{i}.2.weight"] for i in (0, 2))
    assert not first.equal(last)
    assert 0.09 < first.abs().max() * 1000**0.5 <= 0.1
    for name in (*LAYOUTS, "replicated"):
        result = results["function", name]
        assert_identical(result["first"], alone["first"])
        assert_near(result["then"], alone["then"])
        assert (result["real"], result["tied"]) == (1, True)
    assert results["Adagrad"]["then"]["head.bias"].sub(
        alone["first"]["head.bias"]
    ).abs().tolist() == (pytest.approx([0.01] * 4, rel=1e-3))


def check_paths(results):
    network = jobs.llama()
    stepped, _ = language_models.by_hand(network, language_models.tokens())
    for name, other in (("sharded", "split"), ("split", "sharded")):
        assert_identical(results["files", name][0], dict(network.state_dict()))
        assert_near(results["files", name][1], dict(stepped))
        assert_identical(results["checkpoint", name][0], results["files", other][1])


def test_two_ranks(results, subtests):
    """One test, so that one worker starts the processes."""
    for check in (
        check_amp,
        check_trials,
        check_gathers,
        check_dtypes,
        check_generation,
        check_functions,
        check_paths,
    ):
        with subtests.test(check.__name__):
            check(results)


def test_a_rank_that_runs_out_of_memory_says_how_to_resume(tmp_path):
    failing = functools.partial(jobs.out_of_memory_on_rank_1, gradient_accumulation_steps=2)
    for error in ranks.outcomes(2, failing, tmp_path / "run", 8):
        assert "CUDA out of memory" in str(error)
        assert "batch_size=4 and samples_per_step=32" in str(error)
    advised = functools.partial(jobs.out_of_memory_on_rank_1, samples_per_step=32)
    resumed, _ = ranks.run(2, advised, tmp_path / "run", 4)
    assert_near(resumed, jobs.out_of_memory_on_rank_1(tmp_path / "alone", 32))
