"""Images on vLLM's and SGLang's token routes: on the engine, and through a gateway to it."""

from contextlib import aclosing

import pytest

from tests.support.fake_upstream import GENERATE, request, run
from tests.support.images import png
from tests.support.served import serving
from tests.support.towers import PLACEHOLDER, image_prompt, tower_folder
from trueroll import Engine
from trueroll.core import BackendError, Image, SamplingParams
from trueroll.gateway import ServedModel, UpstreamPool
from trueroll.vision import data_url

FAMILY = "idefics3"
FIRST, SECOND = png(0, 48, 32), png(1, 16, 64)
SHORT = [5, PLACEHOLDER, 6, PLACEHOLDER, 9]
PARTS = [{"type": "image_url", "url": data_url(image)} for image in (FIRST, SECOND)]
# But for the ban, this bias would make every token a placeholder.
SAMPLING = {"max_tokens": 6, "seed": 3, "ignore_eos": True, "logit_bias": {str(PLACEHOLDER): 100}}
NATIVE = {"max_new_tokens": 6, "sampling_seed": 3, "ignore_eos": True, "logit_bias": {str(PLACEHOLDER): 100}}


def engine_of(**options):
    return Engine(tower_folder(FAMILY, **options), skip_tokenizer_init=True, max_model_len=512, threads=1)


@pytest.fixture(scope="module")
def server():
    with engine_of() as engine, serving(engine) as server:
        yield server


@pytest.fixture(scope="module")
def prompt():
    return image_prompt(FAMILY, [5], FIRST, [6], SECOND, [9])


def sampled(server, prompt):
    asked = request(prompt.token_ids, images=prompt.images, **vars(SamplingParams.from_json(SAMPLING)))
    return server.run(server.backend.complete(asked))[0]


def test_vllms_route_takes_short_or_expanded_ids_and_returns_the_expanded(server, prompt):
    expected = sampled(server, prompt)
    assert PLACEHOLDER not in expected.token_ids
    for ids in (SHORT, prompt.token_ids):
        body = {
            "token_ids": ids,
            "content_parts": PARTS,
            "sampling_params": SAMPLING,
            "return_token_ids": True,
        }
        whole, (first_event, *_) = server.post(GENERATE, body), server.events(GENERATE, body)
        assert whole["choices"][0]["token_ids"] == expected.token_ids
        for reply in (whole, first_event):
            assert tuple(reply["prompt_token_ids"]) == prompt.token_ids
            assert reply["mm_hashes"] == {"image": [FIRST.digest, SECOND.digest]}
            for place, span in zip(reply["mm_placeholders"]["image"], prompt.images, strict=True):
                assert (place["offset"], place["length"]) == (span.start, span.end - span.start)
                assert sum(place["is_embed"]) == prompt.token_ids[span.start : span.end].count(PLACEHOLDER)


def test_a_resumed_sample_counts_its_start_in_the_ids_that_were_sent(server):
    body = {"token_ids": SHORT, "content_parts": PARTS, "sampling_params": SAMPLING}
    output = server.post(GENERATE, body)["choices"][0]["token_ids"]
    rest = body | {"token_ids": SHORT + output[:2], "output_start": len(SHORT)}
    assert server.post(GENERATE, rest)["choices"][0]["token_ids"][:4] == output[2:]


def test_sglangs_route_takes_each_shape_of_image_data(server, prompt):
    first, second = data_url(FIRST), data_url(SECOND).partition(",")[2]

    def prompts(input_ids, image_data):
        body = {"input_ids": input_ids, "image_data": image_data, "sampling_params": NATIVE}
        replies = server.post("/generate", body | {"return_prompt_token_ids": True})
        return [
            tuple(reply["prompt_token_ids"]) for reply in ([replies] if "meta_info" in replies else replies)
        ]

    alone, one = [PLACEHOLDER], image_prompt(FAMILY, FIRST).token_ids
    assert (
        prompts(SHORT, [first, second]) == prompts(prompt.token_ids, [{"url": first}, second]) == [prompt[0]]
    )
    assert prompts(alone, first) * 2 == prompts([alone, alone], first) == [one, one]
    assert prompts([SHORT, [5], alone], [[first, second], None, first]) == [prompt.token_ids, (5,), one]
    body = {"input_ids": SHORT, "image_data": [first, second], "sampling_params": NATIVE}
    assert server.post("/generate", body)["output_ids"] == sampled(server, prompt).token_ids


def test_what_cannot_be_honoured_is_a_400_with_its_cause(server, tmp_path):
    (tmp_path / "a.png").write_bytes(FIRST.data)

    def part(url, kind="image_url"):
        return {"content_parts": [PARTS[0], {"type": kind, "url": url}]}

    for path, fields, words in [
        (GENERATE, {"content_parts": PARTS[:1]}, "1 image(s) and 2 image placeholder(s)"),
        (GENERATE, part(data_url(Image(SECOND.data[:-99]))), "content_parts[1] cannot be decoded"),
        (GENERATE, part(f"{server.url}/health"), "--allowed-media-domains"),
        (GENERATE, part(None), "has no url"),
        (GENERATE, part(PARTS[0]["url"], "video_url"), "video_url"),
        (GENERATE, {"features": {"mm_hashes": {}}}, "in content_parts"),
        (GENERATE, {"mm_processor_kwargs": {"size": 1}}, "preprocessor_config.json"),
        (GENERATE, {"content_parts": PARTS * 129}, "--max-images"),
        (GENERATE, {"token_ids": [PLACEHOLDER] * 8, "content_parts": PARTS * 4}, "maximum context length"),
        ("/generate", {"image_data": str(tmp_path / "a.png")}, "--allowed-local-media-path"),
        ("/generate", {"input_ids": [SHORT], "image_data": ["a", "b"]}, "2 entries for 1 prompts"),
        ("/generate", {"image_data": [{"format": "processor_output"}]}, "image_data"),
    ]:
        response = server.http.post(path, json={"token_ids": SHORT, "input_ids": SHORT} | fields)
        assert response.status_code == 400 and words in response.json()["error"]["message"], response.text


@pytest.mark.parametrize("kind", ["trueroll", "vllm", "sglang"])
@run
async def test_a_gateway_gets_the_engines_sample_in_each_dialect(server, prompt, kind):
    asked = request(prompt.token_ids, images=prompt.images, **vars(SamplingParams.from_json(SAMPLING)))
    model, expected = ServedModel.load(tower_folder(FAMILY)), sampled(server, prompt)
    async with aclosing(await UpstreamPool.open([server.url], model, kind=kind)) as pool:
        (sample,) = await pool.complete(asked)
        evidence = pool.pin_weights()
    assert (sample.token_ids, sample.prompt_images) == (expected.token_ids, prompt.images)
    if kind != "vllm":  # That route gives this server's raw logprobs.
        assert sample.drawn_logprobs == expected.drawn_logprobs
    info = server.backend.info
    assert (evidence["fingerprint"], evidence["image_fingerprint"]) == (
        info.fingerprint,
        info.image_fingerprint,
    )


@run
async def test_engines_that_differ_only_in_their_towers_make_no_pool(server):
    with engine_of(tower_seed=1) as engine, serving(engine) as other:
        assert engine.info.fingerprint == server.backend.info.fingerprint
        with pytest.raises(BackendError, match="fingerprints differ"):
            await UpstreamPool.open([server.url, other.url], ServedModel.load(tower_folder(FAMILY)))
