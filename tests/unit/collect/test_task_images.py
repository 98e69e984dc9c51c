"""Images in task files, and in what environments return."""

import json

import pytest

from tests.support.chat_clients import Script
from tests.support.chat_models import content, user
from tests.support.collecting import call, speaking, write_jsonl
from tests.support.images import picture, png
from trueroll.collect import Environment
from trueroll.collect.tasks import TaskFile
from trueroll.core import DataError
from trueroll.core.messages import read_messages
from trueroll.core.parts import data_url
from trueroll.rollouts import read_rollouts
from trueroll.vision import ImageLimits, decode

A, B = png(1), png(2)
SLOT = {"type": "image", "text": None}


def parts_of(path, **options):
    [task] = TaskFile(path, **options)
    return read_messages(task.messages)[-1].parts


def gym(*parts):
    return {"responses_create_params": {"input": [user(list(parts))]}, "image": "python:3.12"}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "set" / "shots").mkdir(parents=True)
    (folder / "a.png").write_bytes(A.data)
    return folder.parent


@pytest.mark.parametrize(
    ("row", "parts"),
    [
        ({"prompt": "Q", "image": "shots/a.png"}, (A, "Q")),
        ({"question": "Q", "Images": ["shots/a.png", data_url(B)]}, (A, B, "Q")),
        ({"prompt": "Q", "image": {"bytes": None, "path": "shots/a.png"}}, (A, "Q")),
        ({"prompt": "Q", "img_path": "shots/a.png"}, (A, "Q")),
        ({"prompt": "Q", "image_base64": data_url(B).partition(",")[2]}, (B, "Q")),
        ({"prompt": "Q", "screenshots": 3}, ("Q",)),
        ({"prompt": "<image> is a tag.", "images": []}, ("<image> is a tag.",)),
        (
            {"prompt": [user("Is <image> <image>?")], "images": [data_url(B), "shots/a.png"]},
            ("Is ", B, " ", A, "?"),
        ),
        ({"prompt": [user([*content("<image>"), SLOT])], "image": "shots/a.png"}, ("<image>", A)),
        ({"messages": [user([{"type": "image", "path": "shots/a.png"}])]}, (A,)),
        (gym({"type": "input_image", "image_url": "shots/a.png"}, *content("Q", B)), (A, "Q", B)),
    ],
)
def test_each_layout_puts_its_images_in_their_places(folder, row, parts):
    assert parts_of(write_jsonl(folder / "tasks.jsonl", [row])) == parts


@pytest.mark.parametrize("cell", ["shots/a.png", "\"['shots/a.png']\""])
def test_a_csv_cell_names_a_file_or_lists_some(folder, cell):
    (path := folder / "tasks.csv").write_text(f"prompt,images\nQ,{cell}\n")
    assert parts_of(path) == (A, "Q")


@pytest.mark.parametrize("name", ["image", "images"])
def test_parquet_as_the_datasets_library_writes_it(tmp_path, name):
    import datasets

    pictures = picture(1) if name == "image" else [picture(1), picture(2)]
    datasets.Dataset.from_list([{"problem": "Q", name: pictures}]).to_parquet(tmp_path / "tasks.parquet")
    *images, text = parts_of(tmp_path / "tasks.parquet")
    expected = [picture(seed).tobytes() for seed in ((1,) if name == "image" else (1, 2))]
    assert ([decode(image).tobytes() for image in images], text) == (expected, "Q")


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (
            {"prompt": "<image><image>", "image": "shots/a.png"},
            r"1 image\(s\), and the prompt has places for 2",
        ),
        ({"prompt": [user([SLOT])]}, "is empty"),
        ({"prompt": "Q", "image": "shots/a.png", "image_url": data_url(B)}, "both 'image' and 'image_url'"),
        ({"prompt": "Q", "image": "tasks.jsonl"}, "not a PNG"),
        ({"prompt": "Q", "image_1": "shots/a.png"}, "would not see its column 'image_1'"),
        ({"prompt": "Q", "image": 7}, "not int"),
        ({"prompt": "Q", "images": [None]}, "column 'images'"),
        (gym({"type": "input_image", "image_url": data_url(A)[:-200]}), "cannot be decoded"),
    ],
)
def test_a_bad_image_is_refused_with_its_line(folder, row, words):
    with pytest.raises(DataError, match=f"line 1: .*{words}"):
        TaskFile(write_jsonl(folder / "tasks.jsonl", [row]))


def test_a_file_outside_the_task_files_folder_needs_the_flag(folder):
    (folder.parent / "b.png").write_bytes(B.data)
    path = write_jsonl(folder / "tasks.jsonl", [{"prompt": "Q", "images": ["shots/a.png", "../b.png"]}])
    with pytest.raises(DataError, match="--allowed-local-media-path"):
        TaskFile(path)
    assert parts_of(path, image_limits=ImageLimits(allowed_local_media_path=folder.parent)) == (A, B, "Q")


class Screen(Environment):
    tools = ({"name": "look"}, {"name": "search"})

    def look(self):
        return ["The screen:", picture(2), {"zoom": 1}]

    def search(self):
        return [{"type": "image", "url": "a.png"}]

    def step(self, messages):
        return [user([picture(3), "And now?"])] if len(messages) < 6 else None


def test_tools_and_steps_return_images_and_the_rollout_is_one_row(collect, templated, folder):
    words = templated("qwen3_vl", vision=True)
    backend = Script(words, placeholder_ids=words.image_processor.placeholder_ids)
    backend.play(
        *(f"{text}<|im_end|>" for text in (call("look", "{}") + call("search", "{}"), "So.", "Done."))
    )
    path = write_jsonl(folder / "tasks.jsonl", [{"prompt": "Q", "image": "shots/a.png"}])
    ran = collect(path, backend, "--env", f"{__name__}:Screen", words=words)
    assert (ran.code, "images in 1" in ran.err) == (0, True)
    [rollout] = read_rollouts(ran.path)
    assert (rollout.breaks, [len(turn.images) for turn in rollout.turns]) == ([], [1, 2, 3])
    seen = [decode(span.image).tobytes() for span in rollout.turns[-1].images]
    assert seen == [picture(seed).tobytes() for seed in (1, 2, 3)]
    text = words.decode(rollout.turns[-1].prompt_token_ids)
    assert '{"zoom": 1}' in text and json.dumps(Screen({}).search()) in text
    assert parts_of(ran.path) == (A, "Q")  # Its rows are tasks again, wherever they are moved.


def test_a_run_is_not_resumed_with_another_vision_tower(collect):
    def run(tower, *flags, out="out.jsonl"):
        backend = speaking(lambda *_: "Hi.", image_fingerprint=tower)
        return collect([{"prompt": "Q"}], backend, *flags, out=out)

    assert (run("one").code, run("one", "--resume").code) == (0, 0)
    assert "image_weights was one and is now two" in run("two", "--resume").err
    assert (run(None, out="text.jsonl").code, run("two", "--resume", out="text.jsonl").code) == (0, 0)


def test_a_run_stops_at_once_for_a_text_model_or_an_image_past_a_limit(collect):
    tasks = [{"prompt": "Q", "image": data_url(A)}]
    assert "takes no images" in collect(tasks, speaking(None)).err
    assert "raise --max-image-pixels" in collect(tasks, None, "--max-image-pixels", 100).err
