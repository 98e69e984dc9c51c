"""Images on their way to each kind of upstream, and through weight updates."""

from dataclasses import replace

import pytest

from tests.support.fake_upstream import GENERATE, Fake, client_of, pool_of, request, run, sglang_event
from tests.support.images import picture, png, qwen_folder, saved
from tests.support.in_place import BUCKET, HALVES, MODEL, InPlace
from tests.support.operating import call, load_weights, pause, resume
from trueroll.control import snapshots
from trueroll.core import BackendError, RequestError, Sample
from trueroll.gateway.clients.chat import ChatClient
from trueroll.gateway.clients.dynamo import DynamoClient
from trueroll.gateway.clients.sglang import SglangClient, SglangRouterClient
from trueroll.gateway.clients.vllm import CompletionsClient, VllmClient
from trueroll.gateway.pool.placement import Placement
from trueroll.host.model_files import ModelFiles
from trueroll.vision import ImageProcessor, data_url, flattened

IMAGE = png(0, 64, 64)
SHORT, EXPANDED = [5, 7, 6], [5, 7, 7, 7, 7, 6]
TEXT = [*HALVES[0], *HALVES[1]]
TOWER = ["model.visual.blocks.0.w", "model.visual.blocks.1.w", "model.visual.merger.w", "model.visual.norm"]


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    return ImageProcessor.load(ModelFiles(qwen_folder(tmp_path_factory.mktemp("qwen"))))


@pytest.fixture
def model(processor):
    return replace(MODEL, image_processor=processor)


@pytest.fixture
def asking(processor):
    def asking(image=IMAGE, short=SHORT, **settings):
        ids, spans = processor.expand(short, [image])
        return request(ids, images=spans, **settings)

    return asking


def expanded(ids):
    return [token for token in ids for _ in range(4 if token == 7 else 1)]


def vllm_event(token, **fields):
    entries = {"content": [{"token_id": token, "logprob": -1.0}]}
    return {"choices": [{"token_ids": [token], "logprobs": entries} | fields]}


class Seeing(InPlace):
    """It expands placeholders as vLLM does."""

    def __init__(self):
        super().__init__()
        self.routes["/reset_encoder_cache"] = {}

    def _vllm(self, body):
        return super()._vllm(body) | {"prompt_token_ids": expanded(body["token_ids"])}


@run
async def test_a_sample_that_moves_takes_its_images_and_its_ban_along(model, asking):
    def first_token_only(body):
        ending = {} if body["token_ids"] == SHORT else {"finish_reason": "length"}
        return [vllm_event(100, **ending) | {"prompt_token_ids": expanded(body["token_ids"])}]

    fakes = [Fake({GENERATE: first_token_only}, version=None) for _ in range(2)]
    asked = asking(max_tokens=2, logit_bias={7: 5, 9: 1})
    async with pool_of(*fakes, model=model) as pool:
        assert pool.info.placeholder_ids == (7, 8)
        resized_by_us = replace(asked, images=(asked.images[0]._replace(pixels_digest="abc"),))
        (sample,) = Sample.gather([piece async for piece in pool.stream(resized_by_us)])
        bodies = [body for fake in fakes for path, body in fake.calls if path == GENERATE]
    assert (list(sample.prompt_token_ids), sample.token_ids) == (EXPANDED, [100, 100])
    assert (sample.prompt_images, sample.banned_placeholder_ids) == (asked.images, (7, 8))
    assert sorted(body["token_ids"] for body in bodies) == [SHORT, [*SHORT, 100]]
    for body in bodies:
        assert [part["url"] for part in body["content_parts"]] == [data_url(IMAGE)]
        assert body["sampling_params"]["logit_bias"] == {"7": -1e30, "8": -1e30, "9": 1}


@run
async def test_text_is_sent_as_before_and_a_model_without_a_tower_refuses_images(model, asking):
    async with pool_of(upstream := Fake(), model=model) as pool:
        (sample,) = await pool.complete(request([5, 6]))
    (body,) = upstream.bodies
    assert "content_parts" not in body and "logit_bias" not in body["sampling_params"]
    assert not sample.banned_placeholder_ids
    async with pool_of(Fake()) as pool:
        with pytest.raises(RequestError, match="takes no images"):
            await pool.complete(asking())


@pytest.mark.parametrize(
    ("echo", "token", "words"),
    [
        (None, 9, "lacks the prompt's ids"),
        (SHORT, 9, "3 prompt ids where we have 6, and they differ from position 2"),
        ([*EXPANDED[:-1], 4], 9, "differ from position 5"),
        (EXPANDED, 8, "holds the id 8, which it was told never to sample"),
    ],
)
@pytest.mark.parametrize("kind", [VllmClient, SglangClient])
@run
async def test_a_reply_for_other_ids_or_with_a_banned_one_fails(processor, asking, kind, echo, token, words):
    event = vllm_event(token, finish_reason="length")
    if kind is SglangClient:
        event = sglang_event([token], 1, {"type": "length"})
    async with client_of(kind, [event | {"prompt_token_ids": echo}], image_processor=processor) as (
        client,
        _,
    ):
        with pytest.raises(BackendError, match=words):
            await client.sample(asking(banned_token_ids=[7, 8]))


@run
async def test_sglang_is_sent_short_ids_and_a_picture_that_is_already_on_white(processor, asking):
    see_through = picture(0, 64, 64)
    see_through.putalpha(100)
    asked, echo = asking(saved(see_through), banned_token_ids=[7]), {"prompt_token_ids": EXPANDED}
    events = [sglang_event([9], 1) | echo, sglang_event([9, 10], 2, {"type": "length"}) | echo]
    async with client_of(SglangClient, events, image_processor=processor) as (client, fake):
        sample = await client.sample(asked)
        with pytest.raises(RequestError, match="prompt_logprobs"):
            client.check(asking(prompt_logprobs=0))
    ((_, body),) = fake.calls
    assert (sample.token_ids, sample.prompt_images) == ([9, 10], asked.images)
    assert (body["input_ids"], body["sampling_params"]["logit_bias"]) == (SHORT, {"7": -1e30})
    assert body["image_data"] == [data_url(flattened(saved(see_through)))] != [data_url(saved(see_through))]


@run
async def test_the_images_are_found_in_the_prompt_that_a_chat_upstream_makes(processor, asking):
    part = {"type": "image_url", "image_url": {"url": data_url(IMAGE)}}
    asked = asking(conversation={"messages": [{"role": "user", "content": [part]}]}, banned_token_ids=[7])
    answer = vllm_event(9, finish_reason="length") | {"prompt_token_ids": [1, 1, *EXPANDED]}
    async with client_of(ChatClient, answer, image_processor=processor) as (client, fake):
        client.check(asked)
        (span,) = (await client.sample(asked)).prompt_images
        answer["prompt_token_ids"] = SHORT
        with pytest.raises(BackendError, match="other ids for an image"):
            await client.sample(asked)
    body = fake.calls[0][1]
    assert (span.image, span.start, span.end) == (IMAGE, 3, 7)
    assert body["messages"][0]["content"][0].items() >= part.items() and body["logit_bias"] == {"7": -100}


@pytest.mark.parametrize(
    ("kind", "words"),
    [(CompletionsClient, "--enable-scale-out"), (DynamoClient, "Dynamo"), (SglangRouterClient, "router")],
)
@run
async def test_a_route_that_cannot_carry_images_says_so(processor, asking, kind, words):
    async with client_of(kind, {}, image_processor=processor) as (client, _):
        with pytest.raises(RequestError, match=words):
            client.check(asking())
        if kind is not CompletionsClient:
            with pytest.raises(RequestError, match="banned_token_ids"):
                client.check(request(banned_token_ids=[7]))


def test_prompts_that_differ_only_in_their_images_are_not_drawn_to_one_upstream(asking):
    class Upstream:
        running = 0

    upstreams, placement = [Upstream(), Upstream()], Placement()
    requests = [asking(png(seed, 64, 64), [7, *range(100, 164)]) for seed in (0, 1, 1, 0)]
    first, second, *again = [placement.choose(asked, upstreams) for asked in requests]
    assert first is not second and again == [second, first]


async def update(pool, names, version):
    await pause(pool, "keep")
    tensors = {"names": names, "dtypes": ["float32"] * len(names), "shapes": [[1]] * len(names)}
    await call(pool, BUCKET, **tensors, step=0, weight_version=version)
    return all(result.success for result in await resume(pool))


@run
async def test_no_embedding_of_an_image_outlives_an_update(model, asking):
    async with pool_of(upstream := Seeing(), model=model) as pool:
        for _ in range(2):
            await pool.complete(asking())
        assert await update(pool, TEXT, "1")
        await pool.complete(asking())
    names = [
        body["content_parts"][0]["uuid"] for _, body in upstream.calls if "content_parts" in (body or ())
    ]
    assert names[0] == names[1] != names[2]
    paths = [path for path, _ in upstream.calls]
    assert paths.index(BUCKET) < paths.index("/reset_encoder_cache") < paths.index("/resume")


@run
async def test_sglang_is_flushed_after_an_update_only_if_the_model_takes_images(model):
    for served in (model, MODEL):
        async with pool_of(upstream := InPlace("sglang"), model=served) as pool:
            assert await update(pool, TEXT, "1")
        paths = [path for path, _ in upstream.calls]
        before_resume = paths[paths.index(BUCKET) : paths.index("/continue_generation")]
        assert ("/flush_cache" in before_resume) == (served is model)


@run
async def test_an_update_is_whole_without_the_tower_and_not_with_the_tower_alone(model, asking):
    async with pool_of(Seeing(), model=model) as pool:
        assert not await update(pool, TOWER, "1")
        assert await update(pool, TEXT + TOWER, "2")
        assert await update(pool, TEXT, "3")
        assert (await pool.complete(asking()))[0].weight_versions[0].version == "3"


@run
async def test_buckets_that_nobody_ends_wait_for_a_tower_that_came_before(model):
    async with pool_of(Seeing(), model=model) as pool:
        assert await update(pool, TEXT + TOWER, "1")
        for names, version in ((TEXT, "1"), (TOWER, "2")):
            await call(
                pool,
                BUCKET,
                names=names,
                dtypes=["float32"] * 4,
                shapes=[[1]] * 4,
                step=0,
                weight_version="2",
            )
            assert pool.info.weight_version == version


@pytest.mark.parametrize("loss", ["sleep", "restart"])
@run
async def test_an_upstream_that_has_lost_the_tower_serves_text_and_no_images(model, asking, loss):
    upstream = Seeing()
    upstream.routes |= {"/sleep": {}, "/wake_up": {}}
    async with pool_of(upstream, model=model) as pool:
        for way_back in (lambda: update(pool, TEXT + TOWER, "3"), lambda: load_weights(pool, "/0", "4")):
            assert await update(pool, TEXT + TOWER, "1")
            if loss == "sleep":
                await call(pool, "/sleep?level=2")
                await call(pool, "/wake_up")
            else:
                await upstream.restart()
            assert await update(pool, TEXT, "2")
            assert (await pool.complete(request([5])))[0].token_ids == [1000]
            assert '"lacks_tower":true' in snapshots.take(pool._machine).model_dump_json()
            with pytest.raises(BackendError, match="lost its vision tower"):
                await pool.complete(asking())
            await way_back()
            assert (await pool.complete(asking()))[0].token_ids == [1000]
