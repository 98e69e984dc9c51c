"""Weights without a disk: whole or not at all, under their own version, and never a hang."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save

from tests.support.broadcasts import Sender, as_bytes
from tests.support.engines import prompt, small_engine
from tests.support.served import serve_process, serving
from tests.support.tiny import write_tiny_model
from trueroll.core import ModelError
from trueroll.engine.transfer.literals import nccl_id, tensors_by_dtype

pytestmark = pytest.mark.slow

REQUEST = {"token_ids": prompt(9), "sampling_params": {"seed": 3, "max_tokens": 6, "logprobs": 0}}
SAFETENSORS = "/update_weights_from_safetensors"


def sampled(http):
    """Its ids and logprobs, and the version that they are said to come from."""
    reply = http.post("/inference/v1/generate", json=REQUEST)
    assert reply.status_code == 200, reply.text
    (choice,) = reply.json()["choices"]
    (span,) = choice["weight_versions"]
    return (choice["token_ids"], choice["logprobs"]), span["version"]


@pytest.fixture(scope="module")
def models(tiny_model, tmp_path_factory):
    """Three sets of weights, each with what a fresh engine samples from it."""
    folders = [tiny_model, *(write_tiny_model(tmp_path_factory.mktemp("m"), seed=seed) for seed in (1, 2))]
    made = []
    for folder in folders:
        with small_engine(folder) as engine, serving(engine) as server:
            tensors = load_file(f"{folder}/model.safetensors")
            items = list(tensors.items())
            halves = dict(items[: len(items) // 2]), dict(items[len(items) // 2 :])
            bits = sampled(server.http)[0]
            made.append(SimpleNamespace(folder=folder, tensors=tensors, halves=halves, bits=bits))
    assert made[0].bits != made[1].bits != made[2].bits
    return made


@pytest.fixture
def http(tiny_model):
    with small_engine(tiny_model) as engine, serving(engine, weight_transfer_backend="gloo") as server:
        yield server.http


def sender(http, **options):
    return Sender(lambda path, body: http.post(path, json=body), **options)


def ok(reply):
    assert reply.status_code == 200, reply.text
    return reply


def refused(reply, words):
    assert (reply.status_code, reply.json()["success"]) == (400, False)
    assert words in reply.json()["message"]


def test_buckets_and_a_version_sent_after_them_take_effect_together_at_the_end(http, models):
    old, new, _ = models
    trainer = sender(http)
    ok(http.post("/begin_weight_update"))
    for half in new.halves:
        ok(trainer.send(half))
        ok(http.post("/update_weight_version", json={"new_version": "1"}))
        assert sampled(http) == (old.bits, "default")
    ok(http.post("/end_weight_update"))
    assert sampled(http) == (new.bits, "1")
    refused(http.post("/end_weight_update"), "No weight update is open")


def test_a_version_sent_before_the_first_bucket_does_not_name_the_old_weights(http, models):
    old, new, _ = models
    trainer = sender(http)
    ok(http.post("/begin_weight_update"))
    ok(http.post("/update_weight_version", json={"new_version": "1"}))
    assert sampled(http) == (old.bits, "default")
    ok(trainer.send(new.tensors))
    ok(http.post("/end_weight_update"))
    assert sampled(http) == (new.bits, "1")


def test_buckets_of_a_pause_take_effect_before_the_requests_that_waited(http, models):
    trainer, new = sender(http), models[1]
    ok(http.post("/pause_generation"))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(sampled, http)
        for half in new.halves:
            ok(trainer.send(half, weight_version="1"))
        ok(http.post("/continue_generation"))
        assert waiting.result() == (new.bits, "1")


def test_half_an_update_is_refused_however_it_ends(http, models):
    old, new, _ = models
    trainer = sender(http)
    refused(trainer.send(new.halves[0], weight_version="1"), "pause first")
    for begin, end in (("/begin_weight_update", "/end_weight_update"), ("/pause", "/resume")):
        ok(http.post(begin))
        ok(trainer.send(new.halves[0], weight_version="1"))
        refused(http.post(end), "lacks")
        assert sampled(http) == (old.bits, "default")
    ok(http.post("/start_weight_update"))
    refused(http.post("/finish_weight_update", json={"weight_version": "1"}), "No weights have come")
    ok(trainer.send(new.tensors, weight_version="1"))
    assert sampled(http) == (new.bits, "1")


@pytest.mark.parametrize("restart", ["version", "repeat", "begin", "group"])
def test_an_abandoned_update_is_never_mixed_with_the_next(http, models, restart):
    old, abandoned, new = models
    trainer = sender(http)
    ok(http.post("/pause_generation"))
    ok(trainer.send(abandoned.halves[0], weight_version="1"))
    if restart == "repeat":
        ok(trainer.send(dict([next(iter(new.halves[0].items()))])))
    elif restart == "begin":
        ok(http.post("/begin_weight_update"))
    elif restart == "group":
        trainer = sender(http)
    ok(trainer.send(new.halves[1], weight_version="2" if restart == "version" else "1"))
    refused(http.post("/end_weight_update"), "lacks")
    ok(http.post("/continue_generation"))
    assert sampled(http) == (old.bits, "default")


def test_a_begin_that_is_never_ended_does_not_swallow_the_next_trainers_update(http, models):
    trainer, new = sender(http), models[1]
    ok(http.post("/begin_weight_update"))
    ok(http.post("/pause_generation"))
    assert "Staged" in ok(trainer.send(new.tensors)).json()["message"]
    ok(http.post("/continue_generation"))
    assert sampled(http) == (new.bits, "default+1")
    ok(http.post("/update_weight_version", json={"new_version": "2"}))
    assert sampled(http) == (new.bits, "2")


def test_buckets_that_announce_more_are_staged_until_the_last(http, models):
    old, new, _ = models
    trainer = sender(http)
    ok(trainer.send(new.halves[0], weight_version="1", flush_cache=False))
    assert sampled(http) == (old.bits, "default")
    ok(trainer.send(new.halves[1], weight_version="1"))
    assert sampled(http) == (new.bits, "1")


def test_health_tells_of_a_pause_and_of_discarded_weights(http, models):
    ok(http.post("/pause"))
    assert ok(http.get("/health")).json() == {"status": "paused"}
    ok(http.post("/resume"))
    ok(http.post("/weights_checker", json={"action": "reset_tensors"}))
    assert http.get("/health").status_code == 503
    ok(http.post(SAFETENSORS, content=save(models[1].tensors)))
    ok(http.get("/health"))


def test_an_update_from_disk_replaces_what_is_staged(http, models):
    _, staged, new = models
    ok(http.post("/pause_generation"))
    ok(sender(http).send(staged.tensors, weight_version="1"))
    ok(http.post("/update_weights_from_disk", json={"model_path": new.folder, "weight_version": "2"}))
    ok(http.post("/continue_generation"))
    assert sampled(http) == (new.bits, "2")


@pytest.mark.parametrize("fault", ["dies", "stalls"])
def test_a_trainer_that_stops_in_a_bucket_leaves_the_old_weights(http, models, fault):
    old, new, _ = models
    trainer = sender(http, timeout=3 if fault == "stalls" else 120)
    ok(http.post("/begin_weight_update"))
    reply = trainer.announce(new.tensors, weight_version="1")
    trainer.broadcast(new.halves[0].values())
    assert sampled(http) == (old.bits, "default")
    if fault == "dies":
        trainer.die()
    refused(reply.result(), "Make the group again")
    ok(http.post("/update_weight_version", json={"new_version": "1"}))
    refused(http.post("/end_weight_update"), "A bucket of this update failed")
    assert sampled(http) == (old.bits, "default")
    ok(sender(http).send(new.tensors, weight_version="1"))
    assert sampled(http) == (new.bits, "1")


def test_wrong_tensors_are_received_before_they_are_refused(http, models):
    old, new, _ = models
    trainer, name = sender(http), "model.norm.weight"
    norm = new.tensors[name]
    for wrong, words in ((norm[1:], "shape"), (norm.to(torch.int64), "int64"), (norm / 0, "infinity")):
        refused(trainer.send(new.tensors | {name: wrong}), words)
    reply = trainer.announce(new.tensors)
    trainer.broadcast((new.tensors | {name: norm[:-1]}).values())  # Less than it said.
    refused(reply.result(), "NaN")
    assert sampled(http) == (old.bits, "default")


@pytest.mark.parametrize(
    ("fields", "words"),
    [({"dtypes": ["object"]}, "'object'"), ({"shapes": [[2**30, 2**30]]}, "Out of memory")],
)
def test_a_bucket_that_cannot_be_received_fails_its_sender_too(http, fields, words):
    trainer, bucket = sender(http), {"a": torch.zeros(2**20)}
    refused(trainer.announce(bucket, **fields).result(), words)
    with pytest.raises(RuntimeError, match=r"closed|reset|Broken"):
        trainer.broadcast(bucket.values())
    refused(trainer.announce(bucket).result(), "in no group")


@pytest.mark.parametrize("extra_values", [1, 2**22])
def test_a_broadcast_that_is_longer_than_announced_leaves_the_old_weights(models, extra_values):
    old, new, _ = models
    *sound, last = new.tensors.values()
    with serve_process(old.folder, "--skip-tokenizer-init") as (_, http, _):
        before = sampled(http)
        trainer = sender(http)
        reply = trainer.announce(new.tensors, weight_version="1")
        trainer.broadcast(sound)
        with suppress(RuntimeError):  # A small broadcast leaves at once, and a large one times out.
            trainer.broadcast([last.new_zeros(last.numel() + extra_values)], timedelta(seconds=5))
        refused(reply.result(), f"longer than the {last.nbytes:,} bytes that were announced")
        assert sampled(http) == before
        ok(sender(http).send(new.tensors, weight_version="1"))
        assert sampled(http) == (new.bits, "1")


def test_packed_buckets(http, models):
    _, first, second = models
    trainer = sender(http)
    reply = trainer.announce(first.tensors, load_format="flattened_bucket")
    trainer.broadcast([as_bytes(first.tensors)])
    ok(reply.result())
    assert sampled(http)[0] == first.bits

    assert all(tensor.nbytes % 16 == 0 for tensor in second.tensors.values())  # So there is no padding.
    trainer = sender(http, vllm={"packed": True, "packed_buffer_size_bytes": 5000})
    ok(http.post("/start_weight_update"))
    reply = trainer.announce_to_vllm(second.tensors)
    trainer.broadcast(as_bytes(second.tensors).split(4992))
    ok(reply.result())
    ok(http.post("/finish_weight_update", json={"weight_version": "2"}))
    assert sampled(http) == (second.bits, "2")


@pytest.mark.skipif(torch.cuda.is_available(), reason="NCCL would try to connect.")
def test_groups_that_cannot_form_are_refused_at_once(http):
    group = {
        "master_address": "127.0.0.1",
        "master_port": http.base_url.port,
        "rank_offset": 1,
        "world_size": 2,
    }
    for change, words in (
        ({}, "NCCL needs a GPU"),
        ({"rank_offset": 2}, "rank_offset"),
        ({"backend": "mpi"}, "gloo"),
    ):
        refused(http.post("/init_weights_update_group", json=group | change), words)
    refused(http.post("/collective_rpc", json={"method": "save_sharded_state"}), "skyrl_start_weight_update")


def test_prime_rls_layers_come_under_their_folders_name(http, models):
    new = models[1]
    trainer = sender(http, prime_rl=True)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(http.post, "/update_weights", json={"weight_dir": "broadcasts/step_4"})
        trainer.broadcast([torch.tensor([2])])
        for half in new.halves:
            listed = pickle.dumps({torch.bfloat16: [(k, v.shape, v.numel()) for k, v in half.items()]})
            sent = torch.tensor([len(listed)]), torch.tensor(list(listed), dtype=torch.uint8), as_bytes(half)
            trainer.broadcast(sent)
        ok(reply.result())
    assert sampled(http) == (new.bits, "step_4")


def test_a_body_of_safetensors_whole_or_in_buckets(http, models):
    old, first, second = models
    whole = save(first.tensors)
    for bad, words in ((whole[:-1], "cut short"), (b"", "not safetensors"), (save(first.halves[0]), "lacks")):
        refused(http.post(SAFETENSORS, content=bad, params={"weight_version": "1"}), words)
    assert sampled(http) == (old.bits, "default")
    ok(http.post(SAFETENSORS, content=whole, params={"weight_version": "1"}))
    assert sampled(http) == (first.bits, "1")

    ok(http.post("/start_weight_update"))
    for half in second.halves:
        ok(
            http.post(
                SAFETENSORS, content=save({k: v.float() for k, v in half.items()}), params={"bucket": True}
            )
        )
    ok(http.post("/finish_weight_update", json={"weight_version": "2"}))
    assert sampled(http) == (second.bits, "2")


def test_the_routes_need_the_key_and_vllms_need_their_flag(tiny_model):
    with small_engine(tiny_model) as engine, serving(engine, api_key="k") as server:
        for path in (
            SAFETENSORS,
            "/sleep",
            "/init_weights_update_group",
            "/collective_rpc",
            "/weights_checker",
        ):
            assert server.http.post(path).status_code == 401
        group = {"host": "127.0.0.1", "port": server.port, "rank_offset": 0, "inference_world_size": 1}
        reply = server.http.post("/init_broadcaster", json=group, headers={"x-api-key": "k"})
        assert (reply.status_code, "--weight-transfer-config" in reply.text) == (404, True)


def test_a_server_without_torch_sleeps_and_takes_safetensors(models, tmp_path):
    old, new, _ = models
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError('torch', name='torch')")
    with serve_process(old.folder, "--skip-tokenizer-init", PYTHONPATH=str(tmp_path)) as (_, http, _):
        ok(http.post("/sleep", params={"level": 2}))
        assert ok(http.post("/wake_up", params={"tags": "weights"})).json()["status"] == "sleeping"
        ok(http.post(SAFETENSORS, content=Path(new.folder, "model.safetensors").read_bytes()))
        ok(http.post("/wake_up"))
        assert http.get("/is_sleeping").json() == {"is_sleeping": False}
        assert sampled(http)[0] == new.bits
        group = {"master_address": "127.0.0.1", "master_port": http.base_url.port, "rank_offset": 1}
        for backend in ("nccl", "gloo"):
            body = group | {"world_size": 2, "backend": backend}
            refused(http.post("/init_weights_update_group", json=body), "'train' extra")


def test_the_checker_passes_only_once_the_same_weights_are_back(http, models):
    old, other, _ = models

    def check(action):
        return http.post("/weights_checker", json={"action": action})

    refused(check("compare"), "snapshot first")
    ok(check("snapshot"))
    ok(check("reset_tensors"))
    refused(check("compare"), "discarded")
    assert http.post("/inference/v1/generate", json=REQUEST).status_code == 503
    ok(http.post(SAFETENSORS, content=save(other.tensors)))
    refused(check("compare"), "differ")
    ok(http.post(SAFETENSORS, content=save(old.tensors)))
    ok(check("compare"))


def test_a_pickle_is_read_for_its_literals_and_never_run(tmp_path):
    described = {torch.bfloat16: [("a", torch.Size([2, 3]), 6), ("b", torch.Size([70000]), 70000)]}
    described[torch.float32] = [("c", torch.Size([]), 1)]
    assert tensors_by_dtype(pickle.dumps(described)) == [
        [("a", "bfloat16", [2, 3]), ("b", "bfloat16", [70000])],
        [("c", "float32", [])],
    ]

    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    assert tensors_by_dtype(pickle.dumps(Touches())) == []
    assert nccl_id(pickle.dumps([Touches(), bytes(range(128))])) == bytes(range(128))
    assert not (tmp_path / "ran").exists()
    with pytest.raises(ModelError, match="damaged"):
        nccl_id(pickle.dumps(bytes(128))[:-9])
