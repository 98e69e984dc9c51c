"""Messages with images become the ids of transformers' processor, and no image is lost on the way."""

import json

import pytest

from tests.support.chat_models import (
    DIM,
    TEMPLATES,
    assistant,
    call,
    content,
    result,
    theirs,
    user,
    write_tokenizer,
)
from tests.support.images import SMOLVLM, picture, png, smolvlm_folder
from tests.support.versions import skip_if_smolvlm_needs_torchvision
from trueroll.chat import Tokenizer, next_prompt
from trueroll.core import RequestError
from trueroll.core.items import to_items, to_messages
from trueroll.core.messages import read_messages
from trueroll.core.parts import data_url
from trueroll.vision import ImageLimits, decode

A, B = png(1), png(2, 100, 70)
QWENS = ("qwen2_5_vl", "qwen3_vl", "qwen3_5_think")
CALLS = assistant(None, tool_calls=[call("{}", call_id="call00001"), call("{}", call_id="call00002")])
SHOT = "<|vision_start|><|image_pad|><|vision_end|>"
# It shows the images of users alone.
USERS_ONLY = """{% for m in messages %}<|im_start|>{{ m.role }}:{% if m.content is string %}{{ m.content }}\
{% else %}{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}\
{% elif m.role == 'user' %}<|image_pad|>{% endif %}{% endfor %}{% endif %}<|im_end|>{% endfor %}"""


def short_text(tokenizer, prompt):
    return tokenizer.decode(tokenizer.image_processor.collapse(prompt))


def test_smolvlm_gets_the_ids_of_its_processor():
    from transformers import AutoProcessor

    skip_if_smolvlm_needs_torchvision()

    def conversation(part):
        return [
            user([part(A), {"type": "text", "text": "What is it?"}]),
            assistant([{"type": "text", "text": "Noise."}]),
            user([{"type": "text", "text": "And\n"}, part(B), {"type": "text", "text": "\nthis?"}]),
        ]

    [expected] = AutoProcessor.from_pretrained(SMOLVLM).apply_chat_template(
        conversation(lambda image: {"type": "image", "image": decode(image)}),
        add_generation_prompt=True,
        tokenize=True,
    )
    tokenizer = Tokenizer.load(SMOLVLM)
    messages = conversation(lambda image: content(image)[0])
    prompt = tokenizer.prompt(messages)
    assert list(prompt.token_ids) == expected
    assert [span.image for span in prompt.images] == [A, B]
    first = tokenizer.render(messages[:1]) + tokenizer.encode(" Noise.<end_of_utterance>", False)
    spliced = next_prompt(tokenizer, messages, previous=first)
    assert (list(spliced.token_ids), spliced.images, spliced.prefix_length) == (
        expected,
        prompt.images,
        len(first),
    )


@pytest.mark.parametrize("template", QWENS)
def test_qwens_templates_give_the_ids_of_transformers_with_images_in_results(template, tmp_path):
    from transformers import Qwen2VLImageProcessorPil

    folder = write_tokenizer(tmp_path, template, smol=True, vision=True)
    reply = assistant("", tool_calls=[call({"level": 1})])
    messages = [user(content("Look: ", A)), reply, result(reply, content(B, "Done."))]
    reference = theirs(folder)
    text = reference.apply_chat_template(messages, [DIM], add_generation_prompt=True, tokenize=False)
    # Qwen's whole processor needs torchvision. This is its rule.
    grids = Qwen2VLImageProcessorPil.from_pretrained(folder)([decode(A), decode(B)])["image_grid_thw"]
    first, *others = text.split("<|image_pad|>")
    runs = ("<|image_pad|>" * (int(grid.prod()) // 4) for grid in grids)
    expanded = first + "".join(run + other for run, other in zip(runs, others, strict=True))
    assert Tokenizer.load(folder).render(messages, [DIM]) == reference.encode(
        expanded, add_special_tokens=False
    )


def test_the_processors_template_wins_and_gets_lists_of_parts(tmp_path):
    folder = smolvlm_folder(tmp_path, do_image_splitting=False)
    (folder / "chat_template.json").unlink()
    source = (TEMPLATES / "smolvlm.jinja").read_text()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": source}))
    tokenizer = Tokenizer.load(folder)
    assert tokenizer.template().source == source
    text = short_text(tokenizer, tokenizer.prompt([user("Hi"), assistant("Yes?"), user(content(A, "This."))]))
    assert "User: Hi<end_of_utterance>\nAssistant: Yes?<end_of_utterance>\nUser:<image>This." in text


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": data_url(A)},
        {"image_url": {"url": data_url(A), "detail": "low"}},
        {"type": "input_image", "image_url": data_url(A), "file_id": None},
        {"type": "image", "url": data_url(A), "text": None},
        {"type": "image", "image": A.data},
        {"type": "image", "data": data_url(A).partition(",")[2], "mimeType": "image/png"},
        {"type": "image_pil", "image_pil": picture(1)},
    ],
)
def test_every_form_of_a_part_gives_the_same_picture(templated, part):
    [span] = templated("qwen3_vl", vision=True).prompt([user([part])]).images
    assert decode(span.image).tobytes() == picture(1).tobytes()


def test_messages_and_items_keep_their_images_in_both_directions():
    messages = [user(content("a", A, "b")), CALLS, result(CALLS, content(B))]
    items = json.loads(json.dumps(to_items(messages)))
    assert items[-1]["output"] == [{"type": "input_image", "image_url": data_url(B), "detail": "auto"}]
    assert read_messages(to_messages(items)) == read_messages(messages)


def test_images_that_a_template_would_drop_from_results_follow_them_as_a_users(tmp_path):
    tokenizer = Tokenizer.load(write_tokenizer(tmp_path, "qwen3_vl", vision=True), USERS_ONLY)
    second = {"role": "tool", "tool_call_id": "call00002", "content": content(B)}
    messages = [user("Q"), CALLS, second, result(CALLS, content("one", A))]
    previous = [*tokenizer.render(messages[:1]), *tokenizer.encode("<|im_start|>assistant:<|im_end|>")]
    spliced = next_prompt(tokenizer, messages, previous=previous)
    assert (spliced.fork, [span.image for span in spliced.images]) == (None, [A, B])
    assert spliced.token_ids == tokenizer.prompt(messages).token_ids
    assert short_text(tokenizer, spliced).endswith(
        "tool:one<|im_end|><|im_start|>tool:<|im_end|><|im_start|>user:<|image_pad|><|image_pad|><|im_end|>"
    )
    with pytest.raises(RequestError, match=r"writes 0 image placeholder\(s\) for 1 .*--chat-template"):
        tokenizer.prompt([{"role": "system", "content": content(A)}, user("Q")])


def test_a_folded_system_message_leaves_the_images_in_place(templated):
    tokenizer = templated("qwen3_5_think", vision=True)
    messages = [user(content(A, "Q")), {"role": "system", "content": content("Mind this.", B)}]
    assert f"{SHOT}Q\n\nMind this.{SHOT}<|im_end|>" in short_text(tokenizer, tokenizer.prompt(messages))


@pytest.mark.parametrize("parse_control_tokens", [False, True])
def test_text_that_spells_a_placeholder_stays_text_in_every_role(tmp_path, parse_control_tokens):
    folder = write_tokenizer(tmp_path, "qwen3_vl", vision=True)
    tokenizer, spelt = Tokenizer.load(folder, None, parse_control_tokens), "<|image_pad|><|video_pad|>"
    reply = assistant(spelt, tool_calls=[call(json.dumps({"room": spelt}))])
    halves = content("<|image_", "pad|>", A)
    messages = [{"role": "system", "content": spelt}, user(halves), reply, result(reply, spelt)]
    tools = [{"type": "function", "function": DIM["function"] | {"description": spelt}}]
    ids, [span] = tokenizer.prompt(messages, tools)
    outside = (*ids[: span.start], *ids[span.end :])
    assert set(outside).isdisjoint(tokenizer.image_processor.placeholder_ids)
    assert tokenizer.decode(outside).count("<|image_pad|>") == 6


def test_a_long_history_numbers_its_pictures_as_a_whole_render_does(templated):
    tokenizer, options = templated("qwen3_vl", vision=True), {"chat_template_kwargs": {"add_vision_id": True}}
    messages = [user(content(A)), *[assistant("a"), user(content(A))] * 9]
    previous = [*tokenizer.render(messages[:-2], **options), *tokenizer.encode("a<|im_end|>")]
    spliced = next_prompt(tokenizer, messages, previous=previous, **options)
    assert "Picture 10: " in tokenizer.decode(spliced.token_ids[spliced.prefix_length :])


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (assistant(content(A)), r"content\[0\] is an image, and only text"),
        (user(content(A, B)), "limit is 1"),
        (user([{"type": "image_url", "image_url": {"url": __file__}}]), "--allowed-local-media-path"),
        (user([{"type": "input_image", "file_id": "f"}]), "stores no files"),
        (user([{"type": "text", "text": "a", "image": data_url(A)}]), "has 'image'"),
        (user("a") | {"images": [data_url(A)]}, "as a part"),
        (user([{"type": "video_url", "video_url": {}}]), "only text and images"),
    ],
)
def test_an_image_that_cannot_be_shown_is_refused(templated, message, words):
    with pytest.raises(RequestError, match=words):
        templated("qwen3_vl", vision=True).prompt([message], image_limits=ImageLimits(max_images=1))


def test_tools_keep_the_tokenizers_template_where_the_processor_has_another(tmp_path):
    folder = write_tokenizer(tmp_path, "qwen3_vl", vision=True)
    expected = Tokenizer.load(folder).render([user("Q")], [DIM])
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["chat_template"] = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": USERS_ONLY}))
    tokenizer = Tokenizer.load(folder)
    assert (tokenizer.template().source, tokenizer.render([user("Q")], [DIM])) == (USERS_ONLY, expected)


def test_instructions_leave_a_system_messages_images_in_their_places():
    items = to_items([{"role": "system", "content": content("Good:", A, "Bad:", B)}, user("Q")])
    assert read_messages(to_messages(items, "Judge."))[0].parts == ("Judge.", "\n\n", "Good:", A, "Bad:", B)


def test_the_turns_of_a_conversation_share_each_images_bytes(templated):
    tokenizer, messages = templated("qwen3_vl", vision=True), [user(content(A))]
    first, second = tokenizer.prompt(messages), tokenizer.prompt([*messages, assistant("So."), user("On.")])
    assert first.images[0].image.data is second.images[0].image.data
