"""Ids and pixels are those of transformers' own processors, with their Pillow back end."""

import io
import random
import subprocess
import sys

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
from transformers import AutoProcessor, Qwen2VLImageProcessorPil
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

from tests.support.images import picture, png, qwen_folder, saved, smolvlm_folder
from tests.support.tiny import SMOL
from tests.support.versions import is_older, skip_if_smolvlm_needs_torchvision
from trueroll.core import ImageSpan, Prompt, Request, RequestError
from trueroll.core.token_ids import TokenIds
from trueroll.host.model_files import ModelFiles
from trueroll.vision import ImageProcessor, decode

SMALL_TILES = {"size": {"longest_edge": 1024}}
CLIP = {"image_mean": [0.481, 0.458, 0.408], "image_std": [0.269, 0.261, 0.276], "patch_size": 14}


def load(folder):
    return ImageProcessor.load(ModelFiles(folder))


def assert_same(ours, theirs):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape) and ours.tobytes() == theirs.tobytes()


@pytest.mark.parametrize("settings", [SMALL_TILES, {"do_image_splitting": False}], ids=["tiles", "whole"])
def test_smolvlm_gets_the_ids_and_pixels_of_its_own_processor(tmp_path, settings):
    skip_if_smolvlm_needs_torchvision()
    folder = smolvlm_folder(tmp_path, **settings)
    ours, theirs = load(folder), AutoProcessor.from_pretrained(folder, backend="pil")
    texts = ["A\n<image>\n\nand <image>.", "No image.", "<image>"]
    rows = [[png(0, 60, 50), png(1, 20, 70)], [], [png(2, 90, 9)]]
    prompts = [ours.expand(theirs.tokenizer.encode(text), row) for text, row in zip(texts, rows, strict=True)]
    expected = theirs(text=texts, images=[list(map(decode, row)) for row in rows])
    assert [list(prompt.token_ids) for prompt in prompts] == expected["input_ids"]
    inputs = ours.model_inputs(prompts)
    for name in ("pixel_values", "pixel_attention_mask"):
        assert_same(inputs[name], np.asarray(expected[name]))


@pytest.mark.parametrize("resizing", [{"size": {"longest_edge": 100}}, {"do_resize": False}], ids=str)
def test_the_tiles_of_any_shape_are_foreseen_without_resizing(tmp_path, resizing):
    folder = smolvlm_folder(tmp_path, max_image_size={"longest_edge": 24}, **resizing)
    ours, theirs, rng = load(folder), SmolVLMImageProcessorPil.from_pretrained(folder), random.Random(0)
    for seed in range(150):
        drawn = picture(seed, rng.randint(1, 99), rng.randint(5, 99))
        try:
            expected = theirs([[drawn]], return_row_col_info=True)
        except ValueError:
            with pytest.raises(RequestError, match="too narrow"):
                ours.grid(saved(drawn))
        else:
            assert ours.grid(saved(drawn)) == (expected["rows"][0][0], expected["cols"][0][0])
            assert_same(ours.pixels(saved(drawn)).pixel_values, expected["pixel_values"][0])


@pytest.mark.parametrize("settings", [{}, CLIP | {"min_pixels": 3136, "max_pixels": 20000}], ids=["3", "2.5"])
def test_qwen_gets_the_pixels_and_the_count_of_its_own_processor(tmp_path, settings):
    folder = qwen_folder(tmp_path, **settings)
    ours, theirs = load(folder), Qwen2VLImageProcessorPil.from_pretrained(folder)
    images = [png(0, 1, 1), png(1, 100, 70), png(2, 333, 500), png(3, 600, 4)]
    expected = theirs(list(map(decode, images)))
    prompts = [ours.expand([1, 7, 2, 7, 7], images[:3]), Prompt([1]), ours.expand([7, 1], images[3:])]
    inputs = ours.model_inputs(prompts)
    for name in ("pixel_values", "image_grid_thw"):
        assert_same(inputs[name], expected[name])
    assert [len(ours.expansion(image)) * 4 for image in images] == expected["image_grid_thw"].prod(1).tolist()
    for prompt, types in zip(prompts, inputs["mm_token_type_ids"], strict=True):
        assert np.flatnonzero(types).tolist() == np.flatnonzero(np.equal(prompt.token_ids, 7)).tolist()
    with pytest.raises(RequestError, match="201 x 1 pixels"):
        ours.expansion(png(0, 201, 1))


def test_every_kind_of_picture_is_read_as_transformers_reads_it(tmp_path):
    folder = qwen_folder(tmp_path)
    ours, theirs = load(folder), Qwen2VLImageProcessorPil.from_pretrained(folder)
    see_through, exif = picture(), PIL.Image.Exif()
    see_through.putalpha(picture(1).convert("L"))
    exif[274] = 6
    images = [
        *(saved(see_through.convert(mode)) for mode in ("RGBA", "LA", "L", "1")),
        saved(picture().convert("P"), transparency=30),
        saved(picture().convert("CMYK"), "JPEG"),
        saved(picture(0, 200, 32), "JPEG", exif=exif),
        *(
            saved(picture(), kind, save_all=True, append_images=[picture(1)])
            for kind in ("GIF", "WEBP", "PNG")
        ),
    ]
    for image in images:
        upright = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(image.data)))
        if upright.has_transparency_data and is_older("transformers", "5.21"):
            continue  # Those releases drop the alpha channel, where later ones lay the picture on white.
        assert_same(ours.pixels(image).pixel_values, theirs([upright])["pixel_values"])


def test_the_digest_names_the_pixels_and_not_the_file(tmp_path):
    ours, brighter = (
        load(qwen_folder(tmp_path / "a")),
        load(qwen_folder(tmp_path / "b", image_mean=[0.4] * 3)),
    )
    assert ours.pixels(png()).digest == ours.pixels(saved(picture(), "WEBP", lossless=True)).digest
    assert len({ours.pixels(png()).digest, ours.pixels(png(1)).digest, brighter.pixels(png()).digest}) == 3


@pytest.mark.parametrize("family", ["smolvlm", "qwen"])
def test_ids_are_expanded_once_and_only_as_the_processor_does(tmp_path, family):
    ours = load(smolvlm_folder(tmp_path, **SMALL_TILES) if family == "smolvlm" else qwen_folder(tmp_path))
    mark, images = ours.placeholder_id, [png(0, 200, 32), png(1, 100, 100)]
    short = [mark, mark, 3]
    prompt = ours.expand(short, images)
    ids, (first, second) = prompt
    assert ids[second.start : second.end] == ours.expansion(images[1]) and first.end == second.start
    assert ours.place(short, images) == ours.place(ids, images) == prompt
    assert ours.locate(TokenIds(np.array(ids, np.int32)), images).images == prompt.images
    assert ours.collapse(prompt) == short
    assert ours.expand(short, images, offset=5).images[0] == ImageSpan(images[0], 5, 5 + first.end)
    for wrong in (short[1:], [*ids, mark], [ids[0], 3, *ids[1:]], [*ids[: first.end], mark]):
        with pytest.raises(RequestError, match="placeholder"):
            ours.place(wrong, images)
    with pytest.raises(RequestError, match="placeholder"):
        ours.collapse(Prompt((*ids, mark), prompt.images))


@pytest.mark.parametrize(
    "places", [[(2, 2)], [(-1, 1)], [(3, 5)], [(0, 2), (1, 3)], [(2, 3), (0, 1)], [(0.0, 1)]]
)
def test_a_request_refuses_spans_out_of_order_or_bounds(places):
    with pytest.raises(RequestError, match="images"):
        Request([1] * 6, images=tuple(ImageSpan(png(), *place) for place in places), output_start=4)


def test_loading_imports_neither_pillow_nor_transformers(tmp_path):
    assert load(SMOL) is None
    code = (
        "import sys; from trueroll.vision import ImageProcessor; from trueroll.host.model_files import *;"
        f"assert ImageProcessor.load(ModelFiles({str(qwen_folder(tmp_path))!r})).placeholder_ids == (7, 8);"
        "assert not {'PIL', 'transformers', 'torch'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
