"""`model_inputs` gives a stock model of transformers what its own processor would, in every layout."""

import json
import pickle
import shutil
from dataclasses import replace

import pytest
import torch
from transformers import Qwen2VLImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tests.support.image_turns import PLACEHOLDER, showing, stock_model, turn_seeing
from tests.support.images import png, smolvlm_folder
from tests.support.rows import gym_row
from tests.support.towers import DISTINCT_TOWERS
from tests.support.turns import turn_after
from trueroll.core import DataError, Image, ImageSpan, RequestError, Sample, SamplingParams
from trueroll.host.model_files import ModelFiles
from trueroll.rollouts import Rollout, episode_rows
from trueroll.rollouts.parquet import write_parquet
from trueroll.train import RolloutBatch, replay_logits
from trueroll.vision import ImageProcessor, decode

WIDE, TALL, SQUARE = png(0, 40, 16), png(1, 16, 32), png(2, 24, 24)


@pytest.fixture(scope="module", params=DISTINCT_TOWERS)
def model(request):
    return stock_model(request.param)


@pytest.fixture
def processor(model):
    return ImageProcessor.load(ModelFiles(model.name_or_path))


@pytest.fixture
def rows(processor):
    first = turn_seeing(None, 0, WIDE, processor=processor)
    episodes = [
        [first, turn_seeing(first, 1, TALL, WIDE, processor=processor)],
        [turn_after(None, 2)],
        [turn_seeing(None, 3, SQUARE, processor=processor)],
    ]
    return [episode_rows(turns, episode=str(place))[0] for place, turns in enumerate(episodes)]


def logits_alone(model, row):
    """With transformers' own pixels, and the positions that the model works out by itself."""
    turn = Rollout.from_row(row).turns[-1]
    ids = torch.tensor([[*turn.prompt_token_ids, *turn.token_ids]])
    pictures, inputs = [decode(span.image) for span in turn.images], {}
    if pictures and model.config.model_type == "idefics3":
        inputs = Idefics3ImageProcessorPil.from_pretrained(model.name_or_path)(
            [pictures], return_tensors="pt"
        )
    elif pictures:
        inputs = Qwen2VLImageProcessorPil.from_pretrained(model.name_or_path)(pictures, return_tensors="pt")
        inputs["mm_token_type_ids"] = (ids == PLACEHOLDER).long()
    return model(input_ids=ids, **inputs).logits[0]


def same_inputs(ours, theirs):
    return ours.keys() == theirs.keys() and all(
        torch.equal(ours[k], theirs[k]) for k in ours if k != "use_cache"
    )


@pytest.mark.parametrize("layout", [{}, {"padding_side": "left"}, {"packed": True}], ids=str)
@torch.no_grad()
def test_each_sequence_gets_the_logits_that_it_has_alone(model, rows, layout):
    batch = RolloutBatch.from_rollouts(rows, **layout).to("cpu")
    if batch.packed and model.config.model_type == "qwen3_5":
        with pytest.raises(RequestError, match="linear attention"):
            batch.model_inputs(model)
        return
    inputs, expected = batch.model_inputs(model), torch.cat([logits_alone(model, row) for row in rows])

    def error(**changes):
        return (model(**inputs | changes).logits[batch.attention_mask] - expected).abs().max()

    assert error() < 1e-4  # Sums in float32, grouped by the batch's shape.
    assert error(pixel_values=-inputs["pixel_values"]) > 1e-2
    if "image_grid_thw" in inputs:
        assert error(position_ids=batch.position_ids) > 1e-2


def test_exports_and_samples_give_the_inputs_that_rows_give(model, rows, tmp_path):
    from datasets import Dataset

    expected, rollouts = (
        RolloutBatch.from_rollouts(rows).model_inputs(model),
        list(map(Rollout.from_row, rows)),
    )
    write_parquet(rollouts, path := tmp_path / "r.parquet")
    table = Dataset.from_parquet(str(path), cache_dir=str(tmp_path / "cache"))
    samples = [[sample_of(turn) for turn in rollout.turns] for rollout in rollouts]
    batches = [RolloutBatch.from_parquet(path), RolloutBatch.from_rollouts(table)]
    for batch in (*batches, RolloutBatch.from_samples(samples, SamplingParams())):
        assert same_inputs(batch.model_inputs(model), expected)
    with pytest.raises(DataError, match="an image is missing"):
        RolloutBatch.from_rollouts(table.remove_columns(["images", "image_spans"]))


def sample_of(turn, **fields):
    tokens = {
        "prompt_token_ids": turn.prompt_token_ids,
        "token_ids": turn.token_ids,
        "logprobs": turn.logprobs,
    }
    return Sample(**tokens, prompt_images=turn.images, logprobs_mode="processed_logprobs", **fields)


def test_samples_with_the_same_ids_and_other_images_are_other_groups():
    samples = [sample_of(turn_seeing(None, 0, image)) for image in (WIDE, TALL, WIDE)]
    assert RolloutBatch.from_samples(samples, SamplingParams()).group_ids.tolist() == [0, 1, 0]


def test_the_replay_leaves_banned_placeholders_out():
    sample = sample_of(turn_seeing(None, 0, WIDE), banned_placeholder_ids=(PLACEHOLDER,))
    batch = RolloutBatch.from_samples([sample], SamplingParams())
    logits = torch.zeros(*batch.input_ids.shape, 203)
    logits[..., PLACEHOLDER] = 9
    logprobs = replay_logits(logits, batch).logprobs[batch.loss_mask]
    assert torch.allclose(logprobs, -torch.tensor(202.0).log())


def test_another_servers_images_are_located_only_where_the_ids_fit(
    model, processor, rows, tmp_path, trueroll
):
    [turn] = Rollout.from_row(rows[2]).turns
    tokens, options = (turn.prompt_token_ids, turn.token_ids, turn.logprobs), {"params": SamplingParams()}
    row = gym_row(tokens, prompt=[showing(SQUARE)])
    with pytest.raises(
        DataError, match=r"input\[0\].content\[1\] has the type 'input_image'.*image_processor="
    ):
        RolloutBatch.from_rollouts([row], **options)
    batch = RolloutBatch.from_rollouts([row], image_processor=model.name_or_path, **options)
    batch = pickle.loads(pickle.dumps(batch))
    assert same_inputs(batch.model_inputs(), RolloutBatch.from_rollouts(rows[2:]).model_inputs(model))
    (path := tmp_path / "r.jsonl").write_text(json.dumps(row))
    assert trueroll("export", path, "--out", tmp_path / "r.parquet", "--model", model.name_or_path)[0] == 0
    assert RolloutBatch.from_parquet(tmp_path / "r.parquet", **options).images == batch.images

    by_url = {"role": "user", "content": [{"type": "input_image", "image_url": "a.png"}]}
    cases = [
        (showing(WIDE), "placeholder"),
        (showing(Image(b"x")), "not a PNG"),
        (by_url, "nothing is fetched"),
    ]
    for message, said in cases:
        with pytest.raises(DataError, match=f"cannot be located among its token ids: .*{said}"):
            RolloutBatch.from_rollouts(
                [gym_row(tokens, prompt=[message])], image_processor=processor, **options
            )


def test_other_pixels_are_refused_unless_the_batch_is_not_strict(model, rows, tmp_path):
    folder = shutil.copytree(model.name_or_path, tmp_path / "other")
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").write_text(json.dumps(settings | {"image_mean": [0.4] * 3}))
    with pytest.raises(
        DataError, match=r"In rollout 0, the image at prompt positions 1 to \d+ is resized to other"
    ):
        RolloutBatch.from_rollouts(rows, image_processor=folder).model_inputs(model)
    assert (
        "pixel_values"
        in RolloutBatch.from_rollouts(rows, image_processor=folder, strict=False).model_inputs()
    )


def test_a_damaged_image_and_a_stray_placeholder_are_named(model, processor):
    seeing = turn_seeing(None, 0, SQUARE, processor=processor)
    damaged = replace(seeing, images=(ImageSpan(Image(SQUARE.data[:99]), *seeing.images[0][1:]),))
    stray = replace(turn_after(None, 1), token_ids=[5, PLACEHOLDER, 2])
    for turn, said in ((damaged, "cannot be decoded"), (stray, "belongs to no recorded image")):
        batch = RolloutBatch.from_samples([sample_of(seeing), sample_of(turn)], SamplingParams())
        with pytest.raises(DataError, match=f"In rollout 1, .*{said}"):
            batch.model_inputs(model)
    assert (
        batch.image_processor(model).placeholder_id == PLACEHOLDER
    )  # Only a stock model minds the stray one.
    with pytest.raises(RequestError, match="image_processor=MODEL"):
        batch.model_inputs()


def test_without_a_model_the_settings_are_those_of_the_one_that_the_rows_name(tmp_path):
    folder = smolvlm_folder(tmp_path, do_image_splitting=False)
    turn = turn_seeing(None, 0, WIDE, processor=ImageProcessor.load(ModelFiles(folder)))
    batch = RolloutBatch.from_rollouts(episode_rows([replace(turn, model=str(folder))], episode="e"))
    assert batch.model_inputs()["pixel_values"].shape == (1, 1, 3, 512, 512)


def test_a_batch_is_pickled_with_the_processor_that_it_was_given(processor, rows):
    batch = RolloutBatch.from_rollouts(rows, image_processor=processor)
    assert same_inputs(batch.model_inputs(), pickle.loads(pickle.dumps(batch)).model_inputs())
