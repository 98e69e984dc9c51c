"""verl's own code loads the plugin, attaches, samples, syncs weights and samples again. See verl_job/."""

import json

import pytest

from tests.support.families import write_family
from tests.support.verl import JOB, PYTHON, run_verl
from trueroll import Engine, SamplingParams

pytestmark = [pytest.mark.timeout(900), pytest.mark.skipif(not PYTHON, reason="Set TRUEROLL_VERL_PYTHON.")]
PROMPT = [5, 6, 7, 8]
PARAMS = {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1, "seed": 3}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    config = {"architectures": ["Qwen3MoeForCausalLM"], "max_position_embeddings": 32768}
    return [
        write_family(tmp_path_factory.mktemp("model"), "qwen3_moe", seed=seed, tokenizer=True, **config)
        for seed in (0, 1)
    ]


@pytest.fixture(scope="module")
def found(folders, tmp_path_factory):
    return findings(tmp_path_factory, "driver.py", *folders, json.dumps(PROMPT), json.dumps(PARAMS))


def findings(tmp_path_factory, script, *arguments):
    return findings_in(run_verl(tmp_path_factory.mktemp("verl"), JOB / script, *arguments))


def findings_in(output):
    return json.loads(output.partition("FINDINGS")[2].splitlines()[0])


def fresh(folder, max_tokens=8, **changes):
    with Engine(folder, dtype="int16", enable_return_routed_experts=True) as engine:
        (sample,) = engine.generate(PROMPT, SamplingParams(**PARAMS, max_tokens=max_tokens, **changes))
    return [sample.token_ids, sample.logprobs, sample.routing.ids.tolist()]


def test_before_and_after_a_sync_it_samples_what_a_fresh_int16_engine_does(found, folders):
    old, new = map(fresh, folders)
    assert old != new
    assert found["before"] == {"bits": old, "stop": "completed", "step": None}
    assert found["after"] == {"bits": new, "stop": "completed", "step": 7}


def test_an_incomplete_sync_fails_and_changes_nothing(found):
    assert "ModelError" in found["incomplete"]
    assert found["kept"] == found["before"]


def test_under_full_determinism_samples_differ_and_a_second_run_repeats_each(folders, tmp_path_factory):
    groups, again = (findings(tmp_path_factory, "default_trainer.py", folders[0]) for _ in range(2))
    assert len({tuple(ids) for group in groups for ids in group}) == 12
    assert again == groups


def test_requests_differ_even_if_they_share_their_id(found):
    assert len({tuple(sample["bits"][0]) for sample in found["unseeded"]}) == 3


def test_an_abort_returns_the_partial_output_and_holds_or_rejects_later_requests(found, folders):
    ids, logprobs, _ = found["aborted"]["bits"]
    assert found["aborted"]["stop"] == "aborted"
    assert [ids, logprobs] == fresh(folders[1], len(ids), ignore_eos=True)[:2]
    assert found["rejected"] == {"bits": [[], None, None], "stop": "aborted", "step": 7}
    assert found["was_held"]
    assert found["held"] == found["after"]


def test_what_cannot_be_honoured_is_refused_by_name(found):
    for name, error in found["refused"].items():
        assert name in error.splitlines()[-1]


def test_an_exact_actor_refuses_by_name_what_it_cannot_make_exact(found):
    for setting, error in found["refused_by_exact_actor"].items():
        assert f"{setting.partition('=')[0].rpartition('.')[2]} is " in error


def test_a_stock_actor_is_verls_own_and_takes_those_settings(found):
    assert found["stock_engines"] == ["FSDPEngineWithLMHead"] * 2
    assert set(found["refused_by_stock_actor"]) == {"No error."}


def test_sharded_or_replicated_two_ranks_have_the_bits_and_the_gradient_of_one_pass(tmp_path):
    folder = write_family(tmp_path / "model", "yarn", tokenizer=True, architectures=["Qwen3ForCausalLM"])
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    for found in findings_in(run_verl(tmp_path, *torchrun, JOB / "engine_ranks.py", folder)):
        assert found["is_exact"]
        assert found["gradient_gap"] < 1e-5  # Sums of float32 in another order.
        assert "has pixel_values" in found["images"]
