"""A live adapter gives the bits of a model that has it merged in, whatever else runs or changes."""

import asyncio
import gc
import shutil
import weakref
from dataclasses import replace

import numpy as np
import pytest

from tests.support.adapters import write_adapter
from tests.support.engines import Hold, all_bits, bits, prompt, seeded, small_engine
from tests.support.families import family_folder, family_tensors
from tests.support.tiny import tiny_config, tiny_tensors, write_tiny_model
from trueroll.core import ModelError, Request, RequestError
from trueroll.devices.cpu import Kernels
from trueroll.models import ModelConfig

PARAMS = seeded(max_tokens=20)


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {
        "a": write_adapter(root / "a", tiny_model, 1),
        "b": write_adapter(root / "b", tiny_model, 2, targets=("v_proj", "up_proj", "lm_head")),
    }


def alone(model, ids, params=PARAMS, **flags):
    with small_engine(model, **flags) as engine:
        return engine.generate(ids, params)


@pytest.mark.parametrize(
    "flags",
    [
        {"dtype": "bfloat16"},
        {"kv_cache_tokens": 320, "max_num_batched_tokens": 17},
        {"speculative_tokens": 3},
    ],
    ids=["bfloat16", "preempted", "drafts"],
)
@pytest.mark.slow
def test_adapters_that_run_together_keep_their_own_bits(tiny_model, folders, flags):
    ids, params = prompt(10) * 12, replace(PARAMS, n=2, max_tokens=40, prompt_logprobs=None)
    models = {None: tiny_model, **folders, "twin": folders["a"]}
    wanted = {name: alone(model, ids, params, dtype=flags.get("dtype")) for name, model in models.items()}
    assert len({tuple(samples[0].logprobs) for samples in wanted.values()}) == 3
    names = ["twin", "a", None, "b", "a", "twin"]
    with small_engine(
        tiny_model, lora_modules={name: models[name] for name in names if name}, **flags
    ) as engine:
        for _ in ("cold", "cached"):
            samples = engine.generate([Request(ids, params, lora_name=name) for name in names])
            expected = [sample for name in names for sample in wanted[name]]
            assert all_bits(samples) == all_bits(expected)
            assert [one.weight_versions for one in samples] == [one.weight_versions for one in expected]
            assert [one.lora_name for one in samples[::2]] == names
        assert engine.stats().preemptions if "kv_cache_tokens" in flags else samples[0].cached_tokens


def test_equal_weights_never_read_a_page_before_it_is_computed(tiny_model, folders):
    """The twin's pass comes first in the step, for a page that the other's would write."""
    ids = prompt(80, 3)
    with small_engine(tiny_model, lora_modules={"a": folders["a"], "twin": folders["a"]}) as engine:
        order = [(prompt(5), "twin"), (ids, "a"), (ids, "twin")]
        _, first, second = engine.generate([Request(one, PARAMS, lora_name=name) for one, name in order])
    assert bits(first) == bits(second)


def test_an_adapter_packs_only_what_it_touches_and_an_unload_frees_it(tiny_model, folders, monkeypatch):
    with small_engine(tiny_model) as engine:
        merged, merge = [], Kernels.merge_lora
        packed, pack = [], Kernels.pack
        monkeypatch.setattr(Kernels, "merge_lora", lambda *a: merged.append(1) or merge(*a))
        monkeypatch.setattr(Kernels, "pack", lambda *a, **k: packed.append(1) or pack(*a, **k))
        engine.add_adapter("a", folders["a"])
        assert len(packed) - len(merged) == 4  # qkv and down, in two layers. A merge packs its A.
        engine.generate(prompt(5), PARAMS, lora_name="a")
        gc.collect()
        models = (one for one in gc.get_objects() if type(one) is type(engine.model))
        [held] = [
            weakref.ref(one) for one in models if one.base is engine.model.base and one is not engine.model
        ]
        engine.remove_adapter("a")
        engine.generate(prompt(5), PARAMS)
        assert held() is None


def interrupted(engine, change):
    """A sample of adapter `a` and one of the base, with `change` after 5 tokens of each."""

    async def run():
        hold = Hold.after_tokens(engine, 10)
        requests = [Request(prompt(70), PARAMS, lora_name=name) for name in ("a", None)]
        sampling = asyncio.create_task(engine.agenerate(requests))
        await hold.wait()
        await asyncio.to_thread(change)
        await engine.resume()  # Any command lets the engine go on.
        return await sampling

    return asyncio.run(run())


@pytest.mark.parametrize("running", ["recompute", "keep", "abort", "wait"])
def test_a_reload_is_a_weight_update_of_that_adapter_alone(tiny_model, folders, running):
    [old], [new], [base] = (alone(model, prompt(70)) for model in (*folders.values(), tiny_model))
    with small_engine(tiny_model, lora_modules={"a": folders["a"]}) as engine:
        ours, other = interrupted(
            engine, lambda: engine.add_adapter("a", folders["b"], replace=True, running=running)
        )
        assert bits(other) == bits(base)
        assert other.weight_versions == base.weight_versions
        prints = [one.weight_versions[0].fingerprint for one in (old, new)]
        spans = [(span.fingerprint, span.end) for span in ours.weight_versions]
        straddling = [(prints[0], 5), (prints[1], 20)]
        assert spans == {"abort": [(prints[0], 5)], "wait": [(prints[0], 20)]}.get(running, straddling)
        assert ours.stale_kv_start == (5 if running == "keep" else None)
        if running == "recompute":
            assert (
                ours.logprobs[5:]
                == engine.score(prompt(70), ours.token_ids, PARAMS, lora_name="a").logprobs[5:]
            )
        assert bits(engine.generate(prompt(70), PARAMS, lora_name="a")[0]) == bits(new)
        assert engine.generate(prompt(70), PARAMS)[0].cached_tokens  # The base's cache has stayed.


def test_a_running_request_outlives_the_unload_of_its_adapter(tiny_model, folders):
    with small_engine(tiny_model, lora_modules={"a": folders["a"]}) as engine:
        ours, _ = interrupted(engine, lambda: engine.remove_adapter("a"))
        assert bits(ours) == bits(alone(folders["a"], prompt(70))[0])
        with pytest.raises(RequestError, match="'a' is not loaded"):
            engine.generate(prompt(5), PARAMS, lora_name="a")


@pytest.mark.parametrize("source", ["folder", "tensors", "adapter"])
def test_adapters_move_to_a_new_base(tiny_model, tmp_path, source):
    other = write_tiny_model(tmp_path / "other", seed=1)
    [wanted] = alone(write_adapter(tmp_path / "on-other", other, 1), prompt(40))
    update = {
        "folder": other,
        "tensors": tiny_tensors(tiny_config(), 1),
        "adapter": write_adapter(tmp_path / "update", other, 9, targets=("o_proj",)),
    }[source]
    with small_engine(tiny_model, lora_modules={"a": write_adapter(tmp_path / "a", tiny_model, 1)}) as engine:
        shutil.rmtree(tmp_path / "a")
        engine.generate(prompt(40), PARAMS, lora_name="a")
        engine.update_weights(update, version="7")
        [sample] = engine.generate(prompt(40), PARAMS, lora_name="a")
        assert bits(sample) == bits(wanted)
        assert sample.weight_versions == [wanted.weight_versions[0]._replace(version="7")]
        assert all_bits(engine.generate(prompt(9), PARAMS)) == all_bits(
            alone(other if source == "tensors" else update, prompt(9))
        )
        if source == "tensors":
            with pytest.raises(ModelError, match="came as tensors"):
                engine.add_adapter("b", tmp_path / "on-other")


def test_no_adapter_is_merged_into_a_base_that_was_overwritten(tmp_path, folders):
    with small_engine(write_tiny_model(tmp_path)) as engine:
        write_tiny_model(tmp_path, seed=1, dtype=np.float32)
        with pytest.raises(ModelError, match="changed or gone"):
            engine.add_adapter("a", folders["a"])


Q = "base_model.model.model.layers.0.self_attn.q_proj"
ONES = np.ones((4, 72), np.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "sets use_dora"),
        ({"a_later_variant": {"on": 1}}, "sets a_later_variant"),
        ({"init_lora_weights": "pissa"}, "sets init_lora_weights to 'pissa'"),
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"r": 8}, "its config gives rank 8"),
        ({"lora_alpha": "8"}, "the lora_alpha '8'"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern that cannot be read"),
        ({"targets": ("nothing",)}, "holds no tensors"),
        ({"extra": {f"{Q}.lora_magnitude_vector": ONES[0]}}, "holds .*lora_magnitude_vector"),
        ({"extra": {f"{Q}.lora_B.weight": None}}, "only half of the LoRA"),
        ({"extra": {f"{Q}.lora_A.weight": ONES[:, :70].copy()}}, "for which the model has no place"),
        ({"extra": {f"{Q}.lora_A.weight": ONES.astype(np.int8)}}, "in I8"),
        ({"extra": {f"{Q}.lora_A.weight": ONES * np.nan}}, "NaN or an infinity"),
    ],
)
def test_what_is_not_implemented_is_refused_and_the_old_adapter_stays(
    tiny_model, folders, tmp_path, changes, message
):
    with small_engine(tiny_model, lora_modules={"a": folders["a"]}) as engine:
        before = engine.fingerprint("a"), engine.info.adapters
        with pytest.raises(ModelError, match=message):
            engine.add_adapter("a", write_adapter(tmp_path, tiny_model, **changes), replace=True)
        assert (engine.fingerprint("a"), engine.info.adapters) == before


def test_an_adapter_needs_its_base_and_leaves_tied_embeddings_alone(tmp_path):
    base = write_tiny_model(tmp_path / "base", tie_word_embeddings=True)
    table = {"base_model.model.model.embed_tokens.weight": np.ones((203, 72), np.float32)}
    with pytest.raises(ModelError, match="which the model ties"):
        small_engine(write_adapter(tmp_path / "a", base, extra=table))
    shutil.rmtree(base)
    with pytest.raises(ModelError, match=r"needs its base.*base_model_name_or_path"):
        small_engine(tmp_path / "a")


def test_an_adapter_comes_back_with_the_update_after_a_sleep(tiny_model, folders):
    def sleep_and_update():
        engine.sleep(2, running="recompute")
        with pytest.raises(RequestError, match="Unload it afterwards"):
            engine.remove_adapter("a")
        engine.update_weights(tiny_model)
        engine.wake_up()

    with small_engine(tiny_model, lora_modules={"a": folders["a"]}) as engine:
        ours, _ = interrupted(engine, sleep_and_update)
    assert bits(ours) == bits(alone(folders["a"], prompt(70))[0])


def test_an_unloaded_adapter_wakes_up_for_its_last_requests(tiny_model, folders, monkeypatch):
    """It shares matrices with the base that went to sleep, which an update has replaced by then."""
    woken = []

    def move_weights(model, *, to_host):
        if not to_host:
            woken.append(model.fingerprint)

    def unload_sleep_and_update():
        asyncio.run(engine.pause("recompute"))
        engine.remove_adapter("a")
        engine.sleep(running="recompute")
        engine.update_weights(tiny_model)
        engine.wake_up()

    with small_engine(tiny_model, lora_modules={"a": folders["a"]}) as engine:
        monkeypatch.setattr(engine.model.device, "move_weights", move_weights)
        fingerprints = [engine.fingerprint(), engine.fingerprint("a")]
        ours, _ = interrupted(engine, unload_sleep_and_update)
    assert sorted(woken) == sorted(fingerprints)
    assert bits(ours) == bits(alone(folders["a"], prompt(70))[0])


def lora_on_single_experts(base, module, matrices):
    """Factors for (expert, matrix) in layer 0, of so few bits that a merge is exact in any order."""
    random, tensors = np.random.RandomState(0), {}
    config = ModelConfig.load(base)
    for expert, matrix in matrices:
        sizes = config.expert_layers[0].intermediate_size, config.hidden_size
        outputs, inputs = sizes[::-1] if matrix in ("down_proj", "w2") else sizes
        for factor, shape in (("A", (4, inputs)), ("B", (outputs, 4))):
            name = f"base_model.model.model.layers.0.{module}.experts.{expert}.{matrix}.lora_{factor}.weight"
            tensors[name] = np.float32(random.randint(-4, 5, shape) / 16)
    return tensors


@pytest.mark.parametrize(
    ("family", "module", "gate", "up", "down"),
    [
        ("qwen3_moe", "mlp", "gate_proj", "up_proj", "down_proj"),
        ("mixtral", "block_sparse_moe", "w1", "w3", "w2"),
    ],
)
def test_lora_on_single_experts_is_merged_into_each(tmp_path, family, module, gate, up, down):
    base, matrices = family_folder(family), [(0, gate), (0, up), (1, up), (3, gate), (2, down)]
    factors = lora_on_single_experts(base, module, matrices)
    merged = {name: np.float32(values) for name, values in family_tensors(family).items()}
    gates, ups = np.split(merged["model.layers.0.mlp.experts.gate_up_proj"], 2, 1)
    stacks = {gate: gates, up: ups, down: merged["model.layers.0.mlp.experts.down_proj"]}
    pairs = iter(factors.values())
    for (expert, matrix), a, b in zip(matrices, pairs, pairs, strict=True):
        stacks[matrix][expert] += b @ a * 2
    with small_engine(write_adapter(tmp_path, base, targets=(), extra=factors)) as engine:
        adapted = engine.fingerprint()
        engine.update_weights(merged)
        assert engine.fingerprint() == adapted


@pytest.mark.parametrize(
    ("expert", "settings", "message"),
    [(6, {}, "experts.6.up_proj.*no place"), (1, {"alpha_pattern": {"up_proj": 1}}, "scales the experts")],
)
def test_single_experts_that_do_not_stack_are_refused(tmp_path, expert, settings, message):
    base = family_folder("qwen3_moe")
    factors = lora_on_single_experts(base, "mlp", [(0, "gate_proj"), (expert, "up_proj")])
    with pytest.raises(ModelError, match=message):
        small_engine(write_adapter(tmp_path, base, targets=(), extra=factors, **settings))


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5_moe"])
@pytest.mark.slow
def test_window_pages_states_and_routing_are_each_adapters_own(tmp_path, family):
    base, ids = family_folder(family), prompt(150)
    models = {None: base, "a": write_adapter(tmp_path, base, targets=("o_proj", "out_proj"))}
    flags, params = {"enable_return_routed_experts": "moe" in family}, replace(PARAMS, n=2)
    wanted = [sample for model in models.values() for sample in alone(model, ids, params, **flags)]
    with small_engine(base, lora_modules={"a": models["a"]}, **flags) as engine:
        for _ in ("cold", "cached"):
            samples = engine.generate([Request(ids, params, lora_name=name) for name in models])
            assert all_bits(samples) == all_bits(wanted)
            assert [one.routing for one in samples] == [one.routing for one in wanted]
        assert all(sample.cached_tokens for sample in samples)
