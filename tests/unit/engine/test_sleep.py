"""Sleep gives memory back, and staged updates take effect whole."""

import asyncio
import sys

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

from tests.support.engines import Hold, all_bits, prompt, seeded, settled, small_engine
from tests.support.tiny import write_tiny_model
from trueroll.core import ModelError, OverloadedError, RequestError

PROMPT, PARAMS = prompt(20), seeded(max_tokens=8)


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    """Other weights, and what a fresh engine samples from them."""
    folder = write_tiny_model(tmp_path_factory.mktemp("new"), seed=1)
    with small_engine(folder) as fresh:
        return load_file(f"{folder}/model.safetensors"), sampled(fresh)


@pytest.fixture
def engine(tiny_model):
    with small_engine(tiny_model) as engine:
        yield engine


def sampled(engine):
    return all_bits(engine.generate([PROMPT], PARAMS))


def test_buckets_change_nothing_until_the_commit_and_may_reuse_a_buffer(engine, new):
    tensors, expected = new
    old = sampled(engine)
    with engine.begin_update(version="7") as update:
        for name, tensor in tensors.items():
            buffer = tensor.copy()
            update.add({name: buffer})
            buffer[...] = 0
        assert (sampled(engine), engine.info.weight_version) == (old, "default")
    assert (sampled(engine), engine.info.weight_version) == (expected, "7")
    assert expected != old


def test_a_partial_repeated_or_interrupted_update_leaves_the_old_weights(engine, new):
    tensors, old = list(new[0].items()), sampled(engine)
    with pytest.raises(ModelError, match="lacks"), engine.begin_update(version="7") as update:
        update.add(tensors[1:])
    with pytest.raises(ModelError, match="already"), engine.begin_update(version="7") as update:
        update.add(tensors + tensors[:1])
    with pytest.raises(ModelError, match="committed or discarded"):
        update.commit()
    assert (sampled(engine), engine.info.weight_version) == (old, "default")


@pytest.mark.parametrize("level", [0, 1])
def test_a_kept_request_and_a_new_one_wait_for_the_wake_and_keep_their_bits(engine, level):
    expected = sampled(engine)

    async def run():
        hold = Hold.after_tokens(engine, 3)
        kept = asyncio.create_task(engine.agenerate([PROMPT], PARAMS))
        await hold.wait()
        engine.sleep(level, running="recompute")
        late = asyncio.create_task(engine.agenerate([PROMPT], PARAMS))
        await asyncio.sleep(0)
        engine.wake_up(["weights"])
        assert engine.is_sleeping
        assert (await settled(engine)).generated_tokens == 8 + 3
        engine.wake_up()
        return await asyncio.gather(kept, late)

    assert list(map(all_bits, asyncio.run(run()))) == [expected, expected]
    assert not engine.is_sleeping


def test_a_sleep_aborts_what_is_running(engine):
    async def run():
        hold = Hold.after_tokens(engine, 3)
        running = asyncio.create_task(engine.agenerate([PROMPT], PARAMS))
        await hold.wait()
        engine.sleep()
        return (await running)[0]

    sample = asyncio.run(run())
    assert (sample.finish_reason, len(sample.token_ids)) == ("abort", 3)


def test_discarded_weights_are_refused_until_an_update(engine, new):
    engine.sleep(2)
    engine.wake_up()
    with pytest.raises(OverloadedError, match="Update the weights first"):
        sampled(engine)
    with pytest.raises(ModelError, match="Update the weights first"):
        next(engine.logits(PROMPT, [5]))
    engine.update_weights(new[0])
    assert sampled(engine) == new[1]


def test_bad_levels_and_tags_leave_it_awake(engine):
    for arguments in ({"level": 3}, {"level": True}, {"tags": ["kv"]}, {"running": "stop"}):
        with pytest.raises(RequestError, match=next(iter(arguments))):
            engine.sleep(**arguments)
    assert not engine.is_sleeping


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Other systems count resident memory in their own ways.")
def test_sleep_frees_resident_memory(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4}
    folder = write_tiny_model(tmp_path, vocab_size=65536, head_dim=64, num_hidden_layers=4, **sizes)
    tensors = load_file(f"{folder}/model.safetensors")
    weight_bytes = sum(tensor.nbytes for tensor in tensors.values())

    def resident():
        return psutil.Process().memory_info().rss

    with small_engine(folder, device="cpu") as engine:
        expected = sampled(engine)
        prompts = np.random.default_rng(0).integers(3, 200, (64, 128)).tolist()
        engine.generate(prompts, seeded(max_tokens=1))
        kv_bytes = 64 * 128 * engine.model.kv_bytes_per_token
        awake = resident()
        engine.sleep(1)
        without_kv = resident()
        engine.sleep(2)
        assert awake - without_kv > 0.9 * kv_bytes
        assert without_kv - resident() > 0.9 * weight_bytes
        engine.wake_up(["weights"])
        engine.update_weights(tensors)
        engine.wake_up(["kv_cache"])
        assert sampled(engine) == expected
