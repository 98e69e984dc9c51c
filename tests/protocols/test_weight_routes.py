"""Aborts, pauses and weight updates over HTTP, with requests in flight."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.adapters import write_adapter
from tests.support.faults import Faults
from tests.support.routes import GENERATE, MESSAGES, ROUTES, outcome_of, request_for
from tests.support.scripted import ScriptedBackend
from tests.support.served import serving, wait_until
from tests.support.tiny import write_tiny_model
from trueroll import Engine, Request, SamplingParams

LENGTH = 200
SETTINGS = {"max_tokens": LENGTH, "seed": 5, "top_k": 20, "ignore_eos": True, "frequency_penalty": -1.0}
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    """Other weights, and a fresh engine on them."""
    folder = write_tiny_model(tmp_path_factory.mktemp("weights") / "step_1", seed=1, tokenizer=True)
    with Engine(folder, threads=1) as engine:
        yield folder, engine


class Scene:
    def __init__(self, server, pool):
        self.server, self.engine, self.pool = server, server.backend, pool
        self.prompt = server.service.tokenizer.render(MESSAGES)

    def body(self, path, **changes):
        return request_for(path, self.prompt, **SETTINGS | {"extra_args": {"fault": "slow"}} | changes)

    def send(self, path, body):
        return self.pool.submit(self.server.post, path, body)

    def start(self, path, fields=(), **changes):
        """A request that has sampled a few tokens, and crawls until `finish`."""
        running = self.engine.stats().running + changes.get("n", 1)
        future = self.send(path, self.body(path, **changes) | dict(fields))
        wait_until(lambda: self.engine.stats().running == running)
        tokens = self.engine.stats().generated_tokens
        wait_until(lambda: self.engine.stats().generated_tokens >= tokens + 2 * running)
        return future

    def finish(self, future):
        Faults.crawling = False
        return future.result()

    def direct(self, engine=None, **changes):
        samples = (engine or self.engine).generate(self.prompt, SamplingParams(**SETTINGS | changes))
        return samples[-1].token_ids, samples[-1].logprobs


@pytest.fixture
def scene(tiny_chat_model, monkeypatch):
    monkeypatch.setattr(Faults, "crawling", True)
    with (
        Engine(tiny_chat_model, threads=1, logits_processors=[Faults]) as engine,
        ThreadPoolExecutor(8) as pool,
        serving(engine, engine.tokenizer, return_sampling_mask=True) as server,
    ):
        yield Scene(server, pool)


def test_an_aborted_sample_has_its_rows_and_resumes_as_if_never_stopped(scene):
    future = scene.start(GENERATE, {"request_id": "r1"}, n=2)
    assert scene.server.post("/abort_requests", {"request_ids": ["generate-tokens-r1"]})["aborted"] == 1
    choice = scene.finish(future)["choices"][1]
    ids, logprobs = outcome_of(GENERATE, {"choices": [choice]})
    assert choice["finish_reason"] == "abort"
    assert 0 < len(ids) == len(choice["sampling_mask"]) < LENGTH
    for path in (GENERATE, "/generate"):
        rest = request_for(path, scene.prompt + ids, **SETTINGS | {"max_tokens": LENGTH - len(ids)})
        more = outcome_of(
            path, scene.server.post(path, rest | {"sample_index": 1, "output_start": len(scene.prompt)})
        )
        assert (ids + more[0], logprobs + more[1]) == scene.direct(n=2)


def test_a_request_aborted_in_the_queue_says_so_and_has_no_rows(scene):
    scene.server.post("/pause")
    plain, native = (scene.send(path, scene.body(path)) for path in (GENERATE, "/generate"))
    streamed = scene.pool.submit(scene.server.events, GENERATE, scene.body(GENERATE))
    wait_until(lambda: scene.engine.stats().waiting == 3)
    assert scene.server.post("/abort_requests") == {"status": "aborted", "aborted": 3}
    for reply in (plain.result(), *streamed.result()):
        [choice] = reply["choices"]
        assert (choice["finish_reason"], choice["token_ids"], choice["sampling_mask"]) == ("abort", [], None)
    assert outcome_of("/generate", native.result()) == ([], [])
    assert native.result()["meta_info"]["finish_reason"]["type"] == "abort"


def test_sglangs_abort_takes_an_id_before_a_prefix(scene):
    first, tenth, other = (scene.start("/generate", {"rid": rid}) for rid in ("r1", "r10", "s1"))
    for rid, future, left in (("", None, 3), ("r1", first, 2), ("r", tenth, 1)):
        assert scene.server.http.post("/abort_request", json={"rid": rid}).content == b""
        assert not future or future.result()["meta_info"]["finish_reason"]["type"] == "abort"
        assert scene.engine.stats().running == left
    assert scene.finish(other)["meta_info"]["finish_reason"]["type"] == "length"


@pytest.mark.parametrize(
    ("pause", "resume"), [("/pause", "/resume"), ("/pause_generation", "/continue_generation")]
)
def test_a_pause_aborts_token_requests_and_holds_chat(scene, pause, resume):
    wanted = scene.direct()
    running = {path: scene.start(path) for path in (GENERATE, *ROUTES[3:])}
    scene.server.post(pause)
    assert running.pop(GENERATE).result()["choices"][0]["finish_reason"] == "abort"
    late = scene.send(CHAT, scene.body(CHAT))
    wait_until(lambda: scene.engine.stats().waiting == 4)
    assert scene.server.get("/is_paused") == {"is_paused": True}
    assert scene.server.http.get("/health").status_code == 200
    assert not any(future.done() for future in (late, *running.values()))
    scene.server.post(resume)
    for path, future in (*running.items(), (CHAT, late)):
        assert outcome_of(path, scene.finish(future)) == wanted


@pytest.mark.parametrize(
    ("path", "pause", "body", "recomputed"),
    [
        (GENERATE, None, None, True),
        (GENERATE, "/pause?mode=keep", None, True),
        (GENERATE, "/pause?mode=keep&clear_cache=false", None, False),
        (GENERATE, "/pause_generation", {"mode": "retract"}, True),
        (GENERATE, "/pause_generation", {"mode": "in_place"}, False),
        (CHAT, "/pause?mode=abort", None, True),
    ],
)
def test_a_request_that_straddles_an_update_has_a_span_for_each_version(
    scene, newer, path, pause, body, recomputed
):
    folder, fresh = newer
    old_ids, _ = scene.direct()
    future = scene.start(path, {"return_weight_versions": True})
    if pause:
        scene.server.post(pause, body)
    assert scene.server.post("/update_weights", {"weight_dir": folder})["status"] == "ok"
    scene.server.post("/resume")
    reply = scene.finish(future)
    ids, logprobs = outcome_of(path, reply)
    before, after = reply["choices"][0]["weight_versions"]
    cut = before["end"]
    assert (before["version"], after) == ("default", {"version": "step_1", "start": cut, "end": LENGTH})
    assert ids[:cut] == old_ids[:cut]
    request = Request(scene.prompt + ids[:cut], SamplingParams(**SETTINGS), output_start=len(scene.prompt))
    assert (fresh.score_batch([(request, ids[cut:])])[0].logprobs == logprobs[cut:]) == recomputed
    assert outcome_of(GENERATE, scene.server.post(GENERATE, scene.body(GENERATE))) == scene.direct(fresh)


@pytest.mark.parametrize("abort", [False, True])
def test_sglangs_update_waits_for_running_requests_or_aborts_them(scene, newer, abort):
    folder, fresh = newer
    old_ids, _ = scene.direct(max_tokens=40)
    running = scene.start("/generate", max_tokens=40 + LENGTH * abort)
    update = {"model_path": folder, "weight_version": "7", "abort_all_requests": abort}
    assert scene.server.post("/update_weights_from_disk", update)["success"] is True
    reply = scene.finish(running)
    assert reply["meta_info"]["finish_reason"]["type"] == ("abort" if abort else "length")
    assert reply["meta_info"]["weight_version"] == "default"
    assert reply["output_ids"][:40] == old_ids[: len(reply["output_ids"])]
    later = scene.server.post("/generate", scene.body("/generate"))
    assert (later["meta_info"]["weight_version"], outcome_of("/generate", later)) == (
        "7",
        scene.direct(fresh),
    )
    for route in ("/weight_info", "/get_weight_version", "/model_info"):
        assert scene.server.get(route)["weight_version"] == "7"


def test_a_bad_checkpoint_is_a_400_and_the_old_weights_go_on(scene, newer, tmp_path):
    before = scene.direct(max_tokens=8)
    cut = Path(write_tiny_model(tmp_path / "cut", vocab_size=49152)) / "model.safetensors"
    cut.write_bytes(cut.read_bytes()[:-100])
    for folder in (
        cut.parent,
        write_tiny_model(tmp_path / "narrow"),
        tmp_path / "absent",
        tmp_path / ("x" * 999),
    ):
        for path, field in (("/update_weights", "weight_dir"), ("/update_weights_from_disk", "model_path")):
            body = {field: str(folder), "weight_version": "bad", "keep_pause": True}
            response = scene.server.http.post(path, json=body)
            assert (response.status_code, response.json()["success"]) == (400, False)
            assert not scene.engine.stats().paused
    refusal = scene.server.http.post("/update_weights", json={"update_info": [1]})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "update_info.0")
    assert (scene.direct(max_tokens=8), scene.engine.info.weight_version) == (before, "default")


def test_a_new_version_aborts_only_when_asked_to(scene):
    future = scene.start(GENERATE)
    assert scene.server.post("/update_weight_version", {"new_version": "a"})["new_version"] == "a"
    tokens = scene.engine.stats().generated_tokens
    wait_until(lambda: scene.engine.stats().generated_tokens > tokens)
    scene.server.post("/update_weight_version", {"new_version": 2, "abort_all_requests": True})
    [choice] = future.result()["choices"]
    assert choice["finish_reason"] == "abort"
    assert [span["version"] for span in choice["weight_versions"]] == ["default", "a"]
    assert scene.engine.info.weight_version == "2"


@pytest.mark.parametrize("route", ["/flush_cache", "/reset_prefix_cache"])
def test_a_flushed_cache_serves_no_prefix(scene, route):
    def cached():
        reply = scene.server.post(GENERATE, {"token_ids": [7] * 100, "sampling_params": {"max_tokens": 1}})
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert (cached(), cached()) == (0, 64)
    assert scene.server.http.post(route).status_code == 200
    assert cached() == 0


@pytest.mark.parametrize("path", ["/pause?mode=wait", "/update_weights_from_disk"])
def test_a_waiting_pause_returns_once_running_requests_have_ended(scene, newer, path):
    future = scene.start(GENERATE, max_tokens=30)
    scene.server.post(path, {"model_path": newer[0], "keep_pause": True})
    assert (scene.engine.stats().running, scene.engine.stats().paused) == (0, True)
    assert future.result()["choices"][0]["finish_reason"] == "length"


class Aborting(ScriptedBackend):
    def piece(self, *args):
        return replace(super().piece(*args), finish_reason="abort")


@pytest.mark.parametrize(("reply", "penalty", "tries"), [([], 0, 17), ([7], 1, 1)])
def test_chat_is_not_resumed_for_ever_nor_where_an_upstream_would_lose_its_state(
    smol_tokenizer, reply, penalty, tries
):
    backend = Aborting(lambda request, index: reply)
    with serving(backend, smol_tokenizer) as server:
        [choice] = server.post(CHAT, {"messages": MESSAGES, "presence_penalty": penalty})["choices"]
    assert (choice["stop_reason"], len(backend.requests)) == ("abort", tries)


def test_an_adapter_that_is_replaced_in_the_middle_of_a_sample_shows_in_its_label(
    scene, tiny_chat_model, tmp_path
):
    def load(seed):
        folder = write_adapter(tmp_path / str(seed), tiny_chat_model, seed)
        scene.server.post("/load_lora_adapter", {"lora_name": "policy", "lora_path": folder})

    load(1)
    future = scene.start(GENERATE, {"model": "policy", "return_weight_versions": True})
    load(2)
    before, after = scene.finish(future)["choices"][0]["weight_versions"]
    assert before["version"] == "default"
    assert after == {"version": "default#2", "start": before["end"], "end": LENGTH}
