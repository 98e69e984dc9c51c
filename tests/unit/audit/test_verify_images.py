"""`verify` replays turns with images, and never blames the weights for an image."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

from tests.support.collecting import write_jsonl
from tests.support.image_turns import showing, stock_model, turn_seeing
from tests.support.images import png
from tests.support.rows import gym_row, run, sampled_rows, tokens_of
from tests.support.towers import DISTINCT_TOWERS, image_prompt, tower_folder
from trueroll import Engine
from trueroll.core import Image, SamplingParams
from trueroll.core.parts import data_url
from trueroll.host.model_files import ModelFiles
from trueroll.rollouts import episode_rows
from trueroll.rollouts.images import encoded
from trueroll.train import RolloutBatch, replay_logits
from trueroll.vision import ImageProcessor

IMAGE, OTHER = png(0, 48, 32), png(1, 48, 32)


@pytest.fixture(scope="module", params=DISTINCT_TOWERS)
def model(request):
    return stock_model(request.param)


@pytest.fixture(scope="module")
def turn(model):
    """As if transformers had sampled it."""
    turn = turn_seeing(None, 0, IMAGE, processor=ImageProcessor.load(ModelFiles(model.name_or_path)))
    tokens = {"token_ids": list(range(20, 60)), "logprobs": [0.0] * 40, "mask": None, "weight_versions": ()}
    turn = replace(turn, **tokens, params=SamplingParams(), bit_exact=False, arithmetic=None, dtype=None)
    batch = RolloutBatch.from_rollouts(episode_rows([turn], episode="e"))
    with torch.no_grad():
        logprobs = replay_logits(model(**batch.model_inputs(model)).logits, batch).logprobs
    return replace(turn, logprobs=logprobs[batch.loss_mask].tolist())


@pytest.fixture
def verify(model, tmp_path, capsys):
    def verify(rows, *flags, folder=model.name_or_path):
        path = write_jsonl(tmp_path / "r.jsonl", rows)
        flags = flags or ("--scorer", "transformers")
        return json.loads(run(capsys, "verify", path, "--model", folder, "--threads", 1, "--json", *flags)[1])

    return verify


def rows_of(turn):
    return json.loads(json.dumps(episode_rows([turn], episode="e")))


def causes(report):
    return [cause["name"] for cause in report["causes"]]


def as_gym_row(turn, image):
    return gym_row((turn.prompt_token_ids, turn.token_ids, turn.logprobs), prompt=[showing(image)])


def test_our_row_and_another_servers_are_replayed_with_their_images(turn, verify):
    report = verify([*rows_of(turn), as_gym_row(turn, IMAGE)])
    assert (report["problems"], report["gap"]["tokens"]) == ([], 80)
    assert report["gap"]["max"] < 1e-4


def test_other_pixels_are_named(model, turn, verify, tmp_path):
    folder = shutil.copytree(model.name_or_path, tmp_path / "other")
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").write_text(
        json.dumps(settings | {"resample": 0, "image_std": [1] * 3})
    )
    report = verify(rows_of(turn), folder=folder)
    assert (report["verdict"], causes(report), report["gap"]) == ("failed", ["other_pixels"], None)


def test_a_wide_gap_after_another_servers_resize_is_not_blamed_on_the_weights(turn, verify):
    assert causes(verify([as_gym_row(turn, OTHER)])) == ["unknown_pixels"]


def test_a_changed_image_and_a_damaged_one_are_named(turn, verify):
    [changed] = rows_of(turn)
    changed["responses_create_params"]["input"][0]["content"][1]["image_url"] = data_url(OTHER)
    damaged = replace(turn, images=(turn.images[0]._replace(image=Image(IMAGE.data[:99])),))
    report = verify([changed, *rows_of(damaged)])
    first, second = (problem["detail"] for problem in report["problems"])
    assert (report["verdict"], causes(report)) == ("failed", [])
    assert "is missing or was changed" in first and "cannot be decoded" in second


@pytest.fixture(scope="module")
def engine_rows(model):
    """Two of text, and then two with an image."""
    prompts = [[5, 6], image_prompt(model.config.model_type, [5], IMAGE, [6])]
    with Engine(model.name_or_path, threads=1, skip_tokenizer_init=True) as engine:
        return sampled_rows(engine, SamplingParams(n=2, max_tokens=6, seed=0, ignore_eos=True), prompts)


def test_the_engines_rows_with_images_are_exact_and_hold_the_ban(engine_rows, verify):
    report = verify(engine_rows, "--scorer", "engine")
    assert (report["verdict"], report["draws_checked"]) == ("exact", 24)
    unbanned = json.loads(json.dumps(engine_rows[2]))
    del unbanned["trueroll"]["turns"][0]["settings"]["banned_token_ids"]
    assert verify([unbanned], "--scorer", "engine")["first_difference"]["kind"] == "logprob"


def test_another_tower_is_other_weights_for_the_rows_with_images_only(model, engine_rows, verify):
    folder = tower_folder(model.config.model_type, tower_seed=1)
    report = verify(engine_rows, "--scorer", "engine", folder=folder)
    assert (causes(report), report["gap"]["equal"], report["first_difference"]["line"]) == (
        ["other_weights"],
        12,
        3,
    )


def test_an_image_that_was_swapped_with_its_hash_is_found_by_its_pixels(engine_rows, verify):
    row = json.loads(json.dumps(engine_rows[2]))
    tokens_of(row)["prompt_images"][0] |= {"sha256": OTHER.digest, "data": encoded(OTHER)}
    assert causes(verify([row], "--scorer", "engine")) == ["other_pixels"]
