"""verify passes a file only if every bit agrees."""

import copy
import gzip
import json
import math
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from tests.support.collecting import write_jsonl
from tests.support.rows import PROMPTS, gym_row, run, sampled_rows, tokens_of
from tests.support.tiny import write_tiny_model
from trueroll import Engine, SamplingParams
from trueroll.audit.checkpoints import Checkpoints
from trueroll.audit.verifier import Verifier
from trueroll.core import Grammar, Request, Sample
from trueroll.rollouts import Turn, episode_rows
from trueroll.sampling import AdapterLogitsProcessor

PARAMS = SamplingParams(n=3, max_tokens=12, top_k=20, top_p=0.9, temperature=0.8, seed=4, ignore_eos=True)


@pytest.fixture
def rows(engine):
    return sampled_rows(engine, PARAMS)


def place(report):
    first = report["problems"][0]
    return first["kind"], first["line"], first["turn"], first["token"]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_k": 0, "top_p": 1.0},
        {"top_k": 500, "top_p": 1.0},
        {"temperature": 0},
        {"seed": None, "min_p": 0.05, "convention": "sglang"},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": -0.2, "logit_bias": {7: 2}},
        {"ignore_eos": False, "min_tokens": 5, "allowed_token_ids": [2, 3, 4]},
        {"return_sampling_mask": False},
        {"logprobs_mode": "raw_logprobs"},
    ],
    ids=str,
)
def test_the_engines_rows_are_exact(engine, verify, settings):
    report = verify(sampled_rows(engine, replace(PARAMS, **settings)))
    assert (report["exit"], report["verdict"], report["problems"], report["causes"]) == (0, "exact", [], [])
    assert report["gap"]["equal"] == report["tokens"] == report["draws_checked"] > 0


def test_the_text_report_says_what_was_proved(rows, tmp_path, capsys, tiny_model):
    status, printed = run(capsys, "verify", write_jsonl(tmp_path / "r.jsonl", rows), "--model", tiny_model)
    assert status == 0
    assert printed.endswith("EXACT: every bit agrees (72 logprobs, 72 masks, 72 seeded draws).\n")


@pytest.mark.parametrize("kernel", ["linear", "sample"])
def test_running_out_of_memory_is_no_verdict(engine, rows, tmp_path, capsys, tiny_model, monkeypatch, kernel):
    def run_out(*arguments):
        raise MemoryError

    monkeypatch.setattr(type(engine.kernels), kernel, run_out)
    status, printed = run(capsys, "verify", write_jsonl(tmp_path / "r.jsonl", rows), "--model", tiny_model)
    assert status == 2 and "memory" in printed.lower()


def test_each_row_is_replayed_in_its_own_dtype(rows, verify, tiny_model):
    for dtype in ("float32", "int16"):
        with Engine(tiny_model, dtype=dtype, threads=1, skip_tokenizer_init=True) as other:
            rows += sampled_rows(other, PARAMS)
    report = verify(rows[::2] + rows[1::2], "--dtype", "int16")
    assert (report["verdict"], report["draws_checked"]) == ("exact", 3 * 72)


def relabelled(rows, dtype, arithmetic):
    for row in rows:
        row["trueroll"]["arithmetic"], row["trueroll"]["turns"][0]["dtype"] = arithmetic, dtype
    return rows


def test_rows_are_held_to_the_arithmetic_that_they_name(rows, verify):
    report = verify(relabelled(rows, "bfloat16", 1), "--allow-rounding")
    assert (report["exit"], report["scorers"]) == (1, ["the engine in bfloat16"])


def test_rows_of_a_later_dtype_are_measured_in_the_one_given(rows, verify):
    report = verify(relabelled(rows, "int8", 3), "--dtype", "float32")
    assert (report["scorers"], report["draws_checked"]) == (["the engine in float32"], 0)
    assert "Rows of arithmetic 3 need their own release for equal bits." in report["notes"]


def test_only_the_engine_scores_foreign_rows_in_int16(verify, tiny_model, tmp_path, capsys):
    with Engine(tiny_model, dtype="int16", threads=1, skip_tokenizer_init=True) as engine:
        samples = engine.generate(PROMPTS, SamplingParams(max_tokens=8, seed=0))
    rows = [gym_row((s.prompt_token_ids, s.token_ids, s.logprobs), temperature=1, top_p=1) for s in samples]
    report = verify(rows, "--dtype", "int16")
    assert report["gap"]["equal"] == report["tokens"] > 0
    flags = ["--model", tiny_model, "--dtype", "int16", "--scorer", "transformers"]
    status, printed = run(capsys, "verify", write_jsonl(tmp_path / "r.jsonl", rows), *flags)
    assert (status, "--dtype is 'int16'; set it to bfloat16 or float32" in printed) == (2, True)


@pytest.mark.parametrize(
    "nudge", [lambda x: float(np.nextafter(np.float32(x), -1e9)), lambda x: x - math.ulp(x)]
)
def test_one_ulp_is_found_where_it_is(rows, verify, nudge):
    for row, token in ((5, 2), (3, 7)):
        logprobs = tokens_of(rows[row])["generation_log_probs"]
        logprobs[token] = nudge(logprobs[token])
    report = verify(rows, "--allow-rounding")
    assert (report["exit"], place(report), report["names"]) == (1, ("logprob", 4, 0, 7), ["unexplained"])


@pytest.mark.parametrize("edit", ["add", "drop", "swap", "repeat"])
def test_an_edited_mask_is_found(rows, verify, edit):
    item = tokens_of(rows[2])
    mask, token = item["sampling_mask"][5], item["generation_token_ids"][5]
    if edit in ("drop", "swap"):
        mask.remove(next(other for other in mask if other != token))
    if edit != "drop":
        mask.append(token if edit == "repeat" else max({*range(203)} - {*mask}))
    report = verify(rows)
    assert (report["exit"], place(report), report["problem_counts"]) == (1, ("mask", 3, 0, 5), {"mask": 1})


@pytest.mark.parametrize("settings", [{}, {"top_p": 1.0}, {"top_p": 1.0, "top_k": 202}], ids=str)
def test_a_null_mask_under_a_filter_never_passes(engine, verify, settings):
    rows = sampled_rows(engine, replace(PARAMS, **settings))
    tokens_of(rows[1])["sampling_mask"] = None
    report = verify(rows)
    assert (report["exit"], place(report), report["problem_counts"]) == (1, ("mask", 2, 0, 0), {"mask": 1})
    if settings.get("top_k") != 202:  # Only the model knows that 202 is fewer than all ids.
        assert place(verify(rows, model=None)) == ("mask", 2, 0, 0)


def test_a_token_that_its_seed_does_not_draw_is_found(rows, verify):
    rows[4]["trueroll"]["turns"][0]["seed"] = "5"
    report = verify(rows)
    assert (report["exit"], place(report)[:2]) == (1, ("draw", 5))
    assert report["gap"]["equal"] == report["tokens"]


@pytest.mark.parametrize("model", [True, False])
@pytest.mark.parametrize(
    ("given", "verdict"),
    [
        ([], "empty"),
        ([gym_row()], "no_token_ids"),
        ([gym_row(([5], [], []))], "no_token_ids"),
        ([7], "failed"),
    ],
)
def test_a_file_with_nothing_to_check_never_passes(verify, given, verdict, model):
    report = verify(given) if model else verify(given, model=None)
    assert (report["exit"], report["verdict"]) == (1, verdict)


def test_one_row_without_ids_is_not_passed_over(rows, verify):
    report = verify([*rows, gym_row()])
    assert (report["exit"], place(report)) == (1, ("no_token_ids", 7, None, None))


def test_a_cut_last_row_is_not_passed_over(rows, tmp_path, capsys, tiny_model):
    path = write_jsonl(tmp_path / "r.jsonl", rows)
    path.write_bytes(path.read_bytes()[:-40])
    status, printed = run(capsys, "verify", path, "--model", tiny_model)
    assert status == 1 and "line 6: skipped the last row" in " ".join(printed.split())


@pytest.mark.parametrize(
    ("turn", "kind"),
    [
        (([5], [6, 7], [-1.0]), "broken_row"),
        (([5], [6], [math.nan]), "not_a_logprob"),
        (([5], [6], [-9999.0]), "not_a_logprob"),
        (([5], [6], [3.5]), "not_a_logprob"),
        (([], [6], [-1.0]), "no_prompt"),
        (([5], [999], [-1.0]), "unscorable"),
        (([5], [2**40], [-1.0]), "broken_row"),
        (([5] * 3000, [6], [-1.0]), "unscorable"),
    ],
)
def test_a_bad_row_is_named_and_the_rest_are_checked(rows, verify, turn, kind):
    report = verify([rows[0], gym_row(turn), *rows[1:]])
    assert (report["exit"], place(report)[:2], report["gap"]["equal"]) == (1, (kind, 2), 72)


def test_without_a_model_a_break_is_shown_with_its_tokens(verify):
    first = [1, 2, 3], [419, 1223, 2], [-1.0] * 3
    good, bad = ([1, 2, 3, 419, 1223, 2, 9], [4], [-1.0]), ([1, 2, 3, 5941, 2, 9], [4], [-1.0])
    assert verify([gym_row(first, good)], model=None)["verdict"] == "well_formed"
    report = verify([gym_row(first, good), gym_row(first, bad)], model=None)
    assert (report["exit"], place(report)) == (1, ("not_contiguous", 2, 1, None))
    assert "position 3: [2, 3 | 419, 1223, 2] became [2, 3 | 5941, 2, 9]" in report["problems"][0]["detail"]


def test_gyms_own_files(shared_data, capsys):
    verdicts = {
        path.name: json.loads(run(capsys, "verify", path, "--json")[1])
        for path in (shared_data / "nemo-gym").glob("*rollouts*.jsonl")
    }
    captured = verdicts.pop("captured-rollouts.jsonl")
    assert (captured["rows"], captured["tokens"]) == (8, 75)
    assert len(verdicts) == 5 and {report["verdict"] for report in verdicts.values()} == {"no_token_ids"}


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_files_as_people_save_them(rows, tmp_path, capsys, tiny_model, save):
    path = write_jsonl(tmp_path / "r.jsonl", rows)
    clean = run(capsys, "verify", path, "--model", tiny_model)
    path.write_bytes(save(path.read_text()))
    assert run(capsys, "verify", path, "--model", tiny_model) == clean


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--model", "./absent"], "is not a folder"),
        (["--assume", "temperature"], "SETTING=VALUE"),
        (["--assume", "top_p=7"], "top_p is 7"),
        (["--scorer", "other"], "'other' is not one of"),
        (["--model", "1=a", "--model", "1=b"], "two models"),
    ],
)
def test_bad_flags_get_a_message(rows, tmp_path, capsys, flags, words):
    status, printed = run(capsys, "verify", write_jsonl(tmp_path / "r.jsonl", rows), *flags)
    assert status == 2 and words in printed


def test_a_grammars_wide_masks_are_exact(tiny_chat_model, verify):
    pytest.importorskip("llguidance")
    params = SamplingParams(max_tokens=5, seed=1, grammar=Grammar("regex", "[a-z ]+"), stop=["zzz"])
    with Engine(tiny_chat_model, threads=1) as engine:
        report = verify(sampled_rows(engine, params), model=tiny_chat_model)
    assert (report["verdict"], report["masks_checked"]) == ("exact", 10)


class Favour(AdapterLogitsProcessor):
    def new_req_logits_processor(self, params):
        def favour(output_ids, row):
            row[params.extra_args["token"] + len(output_ids)] += 5
            return row

        return favour


def test_only_the_command_line_loads_a_processor(tiny_model, verify, tmp_path, monkeypatch):
    with Engine(tiny_model, threads=1, skip_tokenizer_init=True, logits_processors=[Favour]) as engine:
        rows = sampled_rows(engine, replace(PARAMS, extra_args={"token": 30}))
    assert verify(rows, "--logits-processors", f"{__name__}:Favour")["verdict"] == "exact"

    (tmp_path / "named_by_a_file.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    for row in rows:
        row["trueroll"]["turns"][0]["logits_processors"] = ["named_by_a_file:Favour"]
    report = verify(rows)
    assert (report["exit"], report["names"]) == (1, ["processors_not_loaded"])
    assert "named_by_a_file" not in sys.modules


@pytest.fixture(scope="module")
def straddling(tiny_model, tmp_path_factory):
    """A row with five tokens from version 0 and five from version 1, and version 1's folder."""
    newer = write_tiny_model(tmp_path_factory.mktemp("step=1"), seed=1)
    params, prompt = replace(PARAMS, n=1, max_tokens=5, frequency_penalty=0.5), PROMPTS[0]
    with Engine(tiny_model, threads=1, skip_tokenizer_init=True, weight_version="0") as engine:
        (head,) = engine.generate(prompt, params)
        engine.update_weights(newer, version="1")
        (tail,) = engine.generate(Request(prompt + head.token_ids, params, output_start=len(prompt)))
        turn = Turn.of(Sample.join([head, tail]), params, engine.info)
    return episode_rows([turn], episode="x"), newer


def test_each_span_is_verified_against_its_own_weights(straddling, verify, tiny_model):
    rows, newer = straddling
    for old, new in ((f"0={tiny_model}", f"1={newer}"), (tiny_model, newer), (tiny_model, f"1={newer}")):
        assert verify(rows, "--model", new, model=old)["verdict"] == "exact"
    swapped = verify(rows, "--model", f"0={newer}", model=f"1={tiny_model}")
    assert (swapped["exit"], swapped["names"]) == (1, ["other_weights"])


@pytest.mark.parametrize("prefix", ["", "0="])
def test_a_span_without_its_weights_is_unverified(straddling, verify, tiny_model, prefix):
    report = verify(straddling[0], "--allow-rounding", model=prefix + tiny_model)
    assert (report["exit"], report["verdict"], report["unverified"]) == (1, "unverified", {"1": 5})


def test_spans_that_leave_tokens_out_never_pass(rows, verify):
    rows[0]["trueroll"]["turns"][0]["weights"][0]["end"] -= 1
    assert place(verify(rows))[:2] == ("weight_spans", 1)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_file(rows, tmp_path, tiny_model):
    broken = copy.deepcopy(rows[0])
    tokens_of(broken)["generation_log_probs"][0] -= 1e-6

    path, sizes = write_jsonl(tmp_path / "r.jsonl", [*rows, broken] * 200), []
    with closing(Checkpoints([tiny_model], threads=1)) as checkpoints:
        Verifier(checkpoints).verify(path, lambda _: sizes.append(sys.getallocatedblocks()))
    # A batch has under 350 of these rows. Keeping the 700 in between would take 70,000 objects.
    assert max(sizes[-350:]) - max(sizes[350:700]) < 3000


def test_a_row_with_an_image_is_refused_and_not_blamed_on_the_weights(engine, rows, tmp_path, capsys):
    message = {"role": "user", "content": [{"type": "input_image", "image_url": "a.png"}]}
    rows[1]["responses_create_params"]["input"] = [message]
    path = write_jsonl(tmp_path / "r.jsonl", rows)
    status, said = run(capsys, "verify", path, "--model", engine.info.model)
    assert (status, "line 2, input[0].content[0] has the type 'input_image'" in said) == (2, True)
    assert run(capsys, "view", path, "--model", engine.info.model)[0] == 0
