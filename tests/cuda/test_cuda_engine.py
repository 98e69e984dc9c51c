"""The engine and its commands on the GPU, against the same on the CPU."""

import asyncio
import json
import weakref

import numpy as np
import pytest
import torch

from tests.support.collecting import read_jsonl, write_jsonl
from tests.support.engines import all_bits, prompt, seeded, small_engine
from tests.support.families import write_family
from tests.support.tiny import tiny_config, tiny_tensors, write_tiny_model
from trueroll import Engine, LogitsProcessor, Request
from trueroll.control.operations import LoadWeights
from trueroll.core import BackendError, Grammar, RequestError
from trueroll.devices.cuda import device as cuda_device
from trueroll.engine.control import EngineControl
from trueroll.models import ModelConfig
from trueroll.sampling import vllm_compat

MODES = ("raw_logprobs", "raw_logits", "processed_logits", "unfiltered_logprobs")
SMALL = {"kv_cache_tokens": 2048, "gpu_memory_utilization": 0.5}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), vocab_size=700, num_hidden_layers=1)


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "hidden_size": 16, "tie_word_embeddings": True}
    return write_tiny_model(tmp_path_factory.mktemp("chat"), tokenizer=True, **sizes)


def on_both(model, run, **flags):
    results = []
    for device in ("cpu", "cuda"):
        with small_engine(model, device=device, dtype="int16", **SMALL, **flags) as engine:
            results.append(run(engine))
    assert results[0] == results[1]
    return results[0]


def test_every_setting_gives_the_cpus_bits(model):
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.7, "presence_penalty": 0.2}
    settings = [
        {"n": 3, "return_sampling_mask": True},
        {"top_k": 0, "top_p": 1.0, "temperature": 0.8, "prompt_logprobs": 2, "logprobs": 3},
        {"temperature": 0, "logprobs": -1},
        {"top_k": 0, "min_p": 0.1, "logit_bias": {5: 4.5}, "min_tokens": 2, "ignore_eos": False, **penalties},
        {"allowed_token_ids": [4, 9, 600], "logprobs": 5, "logprob_token_ids": [9, 10]},
        *({"logprobs_mode": mode, "temperature": 0.7, "logprobs": 4, **penalties} for mode in MODES),
    ]
    requests = [
        Request(prompt(5 if at else 70, at), seeded(max_tokens=3, **one)) for at, one in enumerate(settings)
    ]

    def run(engine):
        samples = engine.generate(requests)
        scored = engine.score(requests[0].prompt_ids, samples[0].token_ids, requests[0].params)
        logits = np.vstack([*engine.logits([5, 6], [7, 8])])
        return all_bits([*samples, scored]), logits.tobytes(), engine.info.fingerprint

    on_both(model, run, max_num_batched_tokens=66)


class Halves(LogitsProcessor):
    def is_argmax_invariant(self):
        return True

    def update_state(self, batch_update):
        pass

    def apply(self, logits):
        assert isinstance(logits, np.ndarray)
        return logits * np.float32(0.5)


class BansEvenIds(vllm_compat.LogitsProcessor):
    def __init__(self, vllm_config, device, is_pin_memory):
        self.even = torch.arange(vllm_config.model_config.get_vocab_size(), device=device) % 2 == 0

    def is_argmax_invariant(self):
        return False

    def update_state(self, batch_update):
        pass

    def apply(self, logits):
        assert logits.device == self.even.device
        return logits.masked_fill(self.even, -torch.inf)


def test_our_processors_get_arrays_and_vllms_get_device_tensors(model):
    def run(engine):
        return all_bits(engine.generate(prompt(4), seeded(n=4, max_tokens=2, temperature=0.9)))

    samples = on_both(model, run, logits_processors=[Halves, BansEvenIds])
    assert all(token % 2 for token_ids, *_ in samples for token in token_ids)


def test_a_grammar(chat_model):
    pytest.importorskip("llguidance")
    params = seeded(max_tokens=2, grammar=Grammar("regex", "[0-9]{9}"), return_sampling_mask=True)

    def run(engine):
        (sample,) = engine.generate("Count.", params)
        return sample.text, all_bits([sample])

    assert on_both(chat_model, run, skip_tokenizer_init=False)[0].isdigit()


def test_a_fault_fails_its_own_request_and_spoils_no_page(model):
    """Id 7 alone has a first dimension, which overflows in its values."""
    config = tiny_config(vocab_size=700, num_hidden_layers=1)
    tensors = tiny_tensors(config, dtype=np.float32)
    tensors["model.embed_tokens.weight"][:, 0] = np.arange(700) == 7
    tensors["model.layers.0.input_layernorm.weight"][0] = 3e38
    params = seeded(max_tokens=2)

    async def beside_each_other(engine):
        asked = (engine.complete(Request(ids, params)) for ids in ([4, 5, 6, 8, 7, 9], [4, 5]))
        return await asyncio.gather(*asked, return_exceptions=True)

    def run(engine):
        engine.update_weights(tensors)
        failed, sound = asyncio.run(beside_each_other(engine))
        assert isinstance(failed, BackendError) and "NaN or infinite" in str(failed)
        return all_bits([*sound, *engine.generate([[9], [10]], params)])  # On the same pages.

    on_both(model, run)


def test_what_a_gpu_collects_is_the_cpus_and_verifies_on_both(chat_model, trueroll, tmp_path):
    tasks = write_jsonl(tmp_path / "tasks.jsonl", [{"prompt": "Count to three. " * 9}, {"prompt": "Hello."}])
    flags = "--model", chat_model, "--threads", 1
    sampling = "--max-tokens", 2, "--top-k", 20, "--seed", 1, "-n", 2, "--kv-cache-tokens", 2048
    turns = {}
    for device, dtype in (("cpu", ["--dtype", "int16"]), ("cuda", [])):
        out = tmp_path / f"{device}.jsonl"
        status, _, errors = trueroll(
            "collect", tasks, "--out", out, "--device", device, *flags, *sampling, *dtype
        )
        assert status == 0, errors
        outputs = [item for row in read_jsonl(out) for item in row["response"]["output"]]
        turns[device] = sorted(
            (item["generation_token_ids"], item["generation_log_probs"]) for item in outputs
        )
    assert len(turns["cpu"]) == 4 and turns["cpu"] == turns["cuda"]
    for sampler, verifier in (("cuda", "cpu"), ("cpu", "cuda")):
        status, printed, _ = trueroll(
            "verify", tmp_path / f"{sampler}.jsonl", "--device", verifier, "--json", *flags
        )
        report = json.loads(printed)
        assert (status, report["verdict"], report["scorers"]) == (0, "exact", ["the engine in int16"])


def test_auto_takes_a_gpu_only_if_it_is_real_and_runs_the_dtype(model):
    for dtype, on_gpu in ((None, torch.cuda.is_available()), ("float32", False)):
        with small_engine(model, device="auto", dtype=dtype, **SMALL) as engine:
            assert isinstance(engine.model.device, cuda_device.CudaDevice) == on_gpu


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"device": "gpu"}, "device is 'gpu'.*cuda:N"),
        ({"device": "cuda:-1"}, "cuda:N"),
        ({"device": "cuda", "dtype": "bfloat16"}, "bfloat16.*int16 on a GPU"),
        ({"gpu_memory_utilization": 90}, "at most 1"),
        ({"gpu_memory_utilization": float("nan")}, "above 0"),
    ],
)
def test_refusals(model, flags, words):
    with pytest.raises(RequestError, match=words):
        Engine(model, skip_tokenizer_init=True, **flags)


def test_a_gpu_that_is_not_there_is_refused(model, monkeypatch):
    monkeypatch.setattr(cuda_device, "INTERPRETED", False)
    with pytest.raises(RequestError, match=r"cuda:999 cannot run: .*--device cpu"):
        small_engine(model, device="cuda:999")


def test_running_out_of_memory_names_the_gpu_and_keeps_the_old_weights(model, monkeypatch):
    def full(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    with small_engine(model, device="cuda", **SMALL) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(torch, "empty", full)
            (result,) = asyncio.run(EngineControl(engine).apply(LoadWeights(path=model))).results
        assert "The old weights stay. The GPU cuda:0 ran out of memory while packing" in result.message
        assert engine.generate([5], seeded(max_tokens=1))[0].token_ids


@pytest.mark.parametrize("ending", ["closed", "out of memory"])
def test_a_stopped_engine_frees_its_kv_pool(model, monkeypatch, ending):
    made, new_cache = weakref.WeakSet(), cuda_device.CudaDevice.new_cache

    def noted(*arguments):
        made.add(cache := new_cache(*arguments))
        return cache

    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(cuda_device.CudaDevice, "new_cache", noted)
    with small_engine(model, device="cuda", **SMALL) as engine:
        assert len(made) == 1
        if ending == "closed":
            engine.close()
        else:
            monkeypatch.setattr(cuda_device.Graphs, "run", full)
            with pytest.raises(BackendError, match="ran out of memory while running the model"):
                engine.generate([5, 6], seeded(max_tokens=1))
        assert not made


def test_the_kv_pool_leaves_room_for_work_and_for_a_weight_update():
    sizes = {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
    }
    qwen3 = tiny_config("qwen3", **sizes, head_dim=128, num_hidden_layers=28, vocab_size=151936)
    config, weights = ModelConfig.from_dict(qwen3 | {"tie_word_embeddings": True}), 3.44  # GB

    def room(utilization, free):
        found = cuda_device.kv_room(config, 8192, utilization, free * 10**9, 80 * 10**9)
        return found.free_bytes / 1e9, found.limit

    size, limit = room(0.9, 76)
    assert 72 - 3 * weights - 4 < size < 72 - 3 * weights - 1 and limit == "--gpu-memory-utilization 0.9"
    size, limit = room(0.9, 15)  # A trainer holds the rest.
    assert 15 - weights - 4 < size < 15 - weights - 1 and "free memory, 15,000 MB" in limit
    assert 1 < room(0.1, 76)[0] < 8 - weights  # Too tight for an update, but enough to serve.
    assert room(0.04, 76)[0] == 0


def test_a_sleep_moves_the_weights_to_the_host_and_back(model):
    def places():
        return {matrix.integers.device for matrix in engine.model.packed.matrices.values()}

    with small_engine(model, device="cuda", dtype="int16", **SMALL) as engine:
        before = all_bits(engine.generate([prompt(5)], seeded(max_tokens=2)))
        engine.sleep(1)
        assert places() == {torch.device("cpu")}
        engine.wake_up()
        assert places() == {engine.model.device.torch_device}
        assert all_bits(engine.generate([prompt(5)], seeded(max_tokens=2))) == before


@pytest.mark.slow
def test_a_hybrid_with_experts_forks_and_routes_as_on_the_cpu(tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    folder = write_family(tmp_path, "qwen3_next", mlp_only_layers=[0], **layers)

    def run(engine):
        samples = engine.generate([Request(prompt(4), seeded(n=2, max_tokens=3))])
        return all_bits(samples), [sample.routing.ids.tolist() for sample in samples]

    _, routings = on_both(folder, run, enable_return_routed_experts=True)
    assert np.shape(routings) == (2, 6, 2, 3)


def test_a_model_of_windows_alone_frees_its_pages_as_on_the_cpu(tmp_path):
    folder = write_tiny_model(tmp_path, "mistral", sliding_window=9, num_hidden_layers=1)
    request = Request(prompt(140), seeded(n=2, max_tokens=2))
    on_both(folder, lambda engine: all_bits(engine.generate([request])), max_num_batched_tokens=66)
