"""Each cause of a gap is planted in rows as another server would give them, and named."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest

from tests.support.rows import PROMPTS, gym_row, sampled_rows, tokens_of
from tests.support.tiny import write_tiny_model
from trueroll import Engine, SamplingParams
from trueroll.audit.report import Gap
from trueroll.core import Mask
from trueroll.rollouts import Turn, episode_rows

BASE = SamplingParams(n=4, max_tokens=32, seed=3, ignore_eos=True)
RAW, UNFILTERED = {"logprobs_mode": "raw_logprobs"}, {"logprobs_mode": "unfiltered_logprobs"}
TEMPERATURE, TRUNCATION, PENALTY = "temperature_left_out", "truncation_not_replayed", "unrecorded_penalty"


def served(engine, prompts=PROMPTS, **settings):
    """Turns with the rounding noise of a bfloat16 server: 0.025 on average."""
    noise = random.Random(0)
    return [
        (
            sample.prompt_token_ids,
            sample.token_ids,
            [min(x + noise.gauss(0, 0.03), 0) for x in sample.logprobs],
        )
        for sample in engine.generate(prompts, replace(BASE, **settings))
    ]


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 0.7, "top_p": 0.9, "top_k": 20}, {"repetition_penalty": 1.2}, {"temperature": 0}],
    ids=str,
)
def test_a_clean_run_is_rounding_only(engine, verify, settings):
    mode = RAW if settings.get("temperature") == 0 else {}
    rows = [gym_row(turn, **settings) for turn in served(engine, **settings, **mode)]
    report = verify(rows)
    assert (report["exit"], report["names"], report["problems"]) == (3, ["rounding_only"], [])
    assert 0.015 < report["gap"]["mean"] < 0.03
    assert verify(rows, "--allow-rounding")["exit"] == 0


def test_gym_rows_from_our_engine_are_exact(engine, verify):
    samples = engine.generate(PROMPTS, BASE)
    assert (
        verify([gym_row((one.prompt_token_ids, one.token_ids, one.logprobs)) for one in samples])["exit"] == 0
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("used", "recorded", "names", "evidence"),
    [
        (
            {"temperature": 0.7} | RAW,
            {"temperature": 0.7},
            [TEMPERATURE],
            "temperature 1 where the rows say 0.7",
        ),
        ({"temperature": 0.6}, {}, [TEMPERATURE], "temperature 0.6 where the rows say 1"),
        ({"top_p": 0.8} | UNFILTERED, {"top_p": 0.8}, [TRUNCATION], "top_p 1 where the rows say 0.8"),
        ({"top_p": 0.9}, {}, [TRUNCATION], "top_p 0.9 where"),
        ({"top_k": 20}, {}, [TRUNCATION], "top_k 20 where"),
        ({"repetition_penalty": 1.3}, {}, [PENALTY], "repetition_penalty 1.3 where"),
        ({"frequency_penalty": 1.0}, {}, [PENALTY], "_penalty 1"),
        ({"presence_penalty": -1.0}, {}, [PENALTY], "presence_penalty -1 where"),
        (
            {"temperature": 0.7, "top_k": 5} | RAW,
            {"temperature": 0.7, "top_k": 5},
            [TEMPERATURE, TRUNCATION],
            "raw",
        ),
        ({"temperature": 0.7, "top_p": 0.8}, {}, [TEMPERATURE, TRUNCATION], "temperature 0.7 where"),
    ],
    ids=str,
)
def test_a_setting_is_named_and_its_flags_close_the_gap(engine, verify, used, recorded, names, evidence):
    rows = [gym_row(turn, **recorded) for turn in served(engine, **used)]
    report = verify(rows, "--allow-rounding")
    assert (report["exit"], report["names"]) == (1, names)
    found = report["causes"][0]["evidence"]
    assert evidence in found
    assert verify(rows, *found[found.index("--assume") : -1].split())["names"] == ["rounding_only"]


def test_a_few_bad_rows_among_many_are_found(engine, verify):
    turns = served(engine, n=30) + served(engine, n=1, temperature=0.5)
    assert verify([gym_row(turn) for turn in turns])["names"] == [TEMPERATURE]


def test_one_wild_token_is_not_rounding(engine, verify):
    turns = served(engine, n=1, max_tokens=400)
    turns[1][2][333] -= 5
    assert verify([gym_row(turn) for turn in turns])["names"] == ["unexplained"]


@pytest.mark.parametrize("shift", [lambda x: [0.0, *x[:-1]], lambda x: [*x[1:], 0.0]])
def test_logprobs_shifted_by_one(engine, verify, shift):
    rows = [gym_row((prompt, ids, shift(logprobs))) for prompt, ids, logprobs in served(engine)]
    assert verify(rows)["names"] == ["shifted_by_one"]


def test_other_weights(engine, verify, tmp_path):
    other = write_tiny_model(tmp_path / "other", seed=9)
    assert verify([gym_row(turn) for turn in served(engine)], model=other)["names"] == ["other_weights"]
    report = verify(sampled_rows(engine, BASE), model=other)
    assert report["names"] == ["other_weights"] and "fingerprint" in report["causes"][0]["evidence"]
    assert (report["first_difference"]["line"], report["first_difference"]["token"]) == (1, 0)


def test_causes_are_named_in_the_engines_own_rows_too(engine, verify):
    rows = sampled_rows(engine, replace(BASE, temperature=0.7))
    for row in rows:
        del row["trueroll"]["turns"][0]["settings"]["temperature"]
    assert verify(rows)["names"] == [TEMPERATURE]


def test_an_upstreams_masks_and_label_are_replayed(engine, verify):
    params, info = (
        replace(BASE, top_k=5),
        replace(engine.info, kind="vllm", arithmetic=None, fingerprint=None),
    )
    wider = [replace(one, weight_versions=[]) for one in engine.generate(PROMPTS, replace(params, top_k=6))]
    turns = [Turn.of(sample, params, info) for sample in wider]  # As if ties had widened each mask.
    assert verify([episode_rows([turn], episode="x")[0] for turn in turns])["verdict"] == "exact"

    raw = [replace(one, drawn_logprobs=None) for one in engine.generate(PROMPTS, replace(params, **RAW))]
    turns = [Turn.of(sample, params, info) for sample in raw]
    report = verify([episode_rows([turn], episode="x")[0] for turn in turns])
    assert report["verdict"] == "exact" and "raw_logprobs" in report["notes"][0]

    mislabelled = [
        replace(turn, params=replace(params, logprobs_mode="processed_logprobs")) for turn in turns
    ]
    assert verify([episode_rows([turn], episode="x")[0] for turn in mislabelled])["names"] == [TRUNCATION]

    lacking = replace(turns[0], mask=Mask.from_rows([[202]] * 32))
    assert verify(episode_rows([lacking], episode="x"), model=None)["problem_counts"] == {"mask": 1}


@pytest.fixture(scope="module")
def retokenised(tiny_chat_model):
    """A prompt, a reply that holds "un" + "der", its logprobs, and the ids of its text."""
    with Engine(tiny_chat_model, threads=1) as engine:
        encode = engine.tokenizer.encode
        prompt, sampled = encode("Say:"), [*encode("It lies\n"), 419, 1223, *encode(" the old stone bridge.")]
        encoded = encode(engine.tokenizer.decode(sampled))
        assert len(encoded) == len(sampled) - 1
        return prompt, sampled, engine.score(prompt, sampled).logprobs, encoded


def test_retokenised_output(retokenised, verify, tiny_chat_model):
    prompt, _, logprobs, encoded = retokenised
    report = verify([gym_row((prompt, encoded, logprobs[:-1]))], model=tiny_chat_model)
    assert (report["exit"], report["names"]) == (1, ["retokenised"])
    assert "that of 'un', not of 'under'" in report["causes"][0]["evidence"]


def test_retokenised_history_is_told_from_an_edit(retokenised, verify, tiny_chat_model):
    prompt, sampled, logprobs, encoded = retokenised
    for history, kind in ((encoded, "retokenised"), ([*sampled[:3], 500, *sampled[5:]], "not_contiguous")):
        report = verify(
            [gym_row((prompt, sampled, logprobs), (prompt + history, [], []))], model=tiny_chat_model
        )
        assert (report["exit"], report["problem_counts"]) == (1, {kind: 1})
        assert "| 419 'un', 1223 'der'" in report["problems"][0]["detail"]
        assert ("retokenised" in report["names"]) == (kind == "retokenised")


def test_the_gaps_figures():
    gap = Gap()
    gap.add(np.log([1.0, 1.05, 2.0]))
    gap.add(np.array([np.log(0.5), -np.inf]))
    assert gap.to_json() == pytest.approx(
        {
            "tokens": 5,
            "equal": 1,
            "impossible": 1,
            "mean": np.log(1.05 * 4) / 4,
            "max": np.log(2),
            "kl": (0.05 - np.log(1.05) + 0.5) / 4,
            "share_outside": 3 / 5,
        }
    )


@pytest.mark.slow
def test_transformers_scores_another_architecture_and_runs_none_of_its_code(verify, tmp_path):
    torch = pytest.importorskip("torch")
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 203, "n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.3}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)).eval()
    model.save_pretrained(tmp_path / "gpt2")
    (tmp_path / "gpt2/own.py").write_text("raise SystemExit('the code of a model was run')")
    code = {"auto_map": {"AutoModelForCausalLM": "own.Model"}, "attn_implementation": "of_its_own"}
    config = tmp_path / "gpt2/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | code))
    settings = {"temperature": 0.7, "top_k": 20, "repetition_penalty": 1.2}
    outputs = {"output_scores": True, "return_dict_in_generate": True, "pad_token_id": 0}
    length = 530  # The scorer holds 512 rows of logits at a time.
    made = model.generate(
        torch.tensor([PROMPTS[0]] * 2), do_sample=True, max_new_tokens=length, **settings, **outputs
    )
    logprobs = model.compute_transition_scores(made.sequences, made.scores, normalize_logits=True).tolist()
    turns = [(ids[:5], ids[5:], row) for ids, row in zip(made.sequences.tolist(), logprobs, strict=True)]

    report = verify([gym_row(turn, **settings) for turn in turns], model=tmp_path / "gpt2")
    assert (report["names"], report["scorers"]) == (["rounding_only"], ["transformers in float32 on cpu"])
    assert report["gap"]["max"] < 1e-4  # float32 with a KV cache against float32 without.
    del settings["repetition_penalty"]
    assert verify([gym_row(turn, **settings) for turn in turns], model=tmp_path / "gpt2")["names"] == [
        PENALTY
    ]


def test_transformers_cannot_prove_the_engines_bits(engine, verify):
    pytest.importorskip("torch")
    rows = sampled_rows(engine, replace(BASE, top_k=20))
    assert tokens_of(rows[0])["sampling_mask"]
    report = verify(rows, "--scorer", "transformers")
    assert (report["exit"], report["names"], report["masks_checked"]) == (3, ["rounding_only"], 0)
