"""A model on the GPU has the CPU's fingerprint and logits, however its tokens are batched."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

from tests.cuda.gpus import tiles_of
from tests.support.arrays import normal, same_bits
from tests.support.families import FAMILIES, family_folder, family_tensors, write_family
from tests.support.tiny import tiny_config, tiny_tensors, write_tiny_model
from trueroll.core import ModelError, RequestError
from trueroll.core.arithmetic import BFLOAT16, FLOAT32, INT16
from trueroll.devices import Batch, Model
from trueroll.devices.cpu import CpuDevice
from trueroll.models.adapter import Adapter

MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "dtype": np.float16},
    "mistral": {"sliding_window": 50, "hidden_size": 136, "dtype": np.float32},
    "qwen2": {"tie_word_embeddings": True, "intermediate_size": 260},
    "qwen3": {"head_dim": 128, "num_attention_heads": 4},
}
# The interpreter is slow on experts. These keep a layer of each kind; qwen3_next keeps all three.
FEWER_LAYERS = {
    **{name: {"num_hidden_layers": 1} for name in ("olmo2", "granite", "phi3", "yarn")},
    **{name: {"num_hidden_layers": 1} for name in ("mixtral", "olmoe", "granitemoe")},
    **{name: {"num_hidden_layers": 2} for name in ("glm4_moe", "qwen3_moe")},
    **{
        name: {"num_hidden_layers": 2, "layer_types": ["full_attention", "linear_attention"]}
        for name in ("qwen3_5", "qwen3_5_moe")
    },
}


class Both:
    """The same steps on the CPU and on the GPU."""

    def __init__(self, folder, cpu, device, pages=40):
        self.models = [Model.load(folder, INT16, one) for one in (CpuDevice(cpu), device)]
        self.caches = [model.device.new_cache(model, pages, pages, pages) for model in self.models]
        self.last_page = pages - 1

    def fork(self, source, target):
        for cache in self.caches:
            cache.copy("pages", source, target)
            cache.copy("window_pages", self.last_page - source, self.last_page - target)
            cache.copy("slots", source, target)

    def update(self, tensors, adapters=None):
        self.models = [model.with_weights(tensors, adapters) for model in self.models]
        assert self.models[0].fingerprint == self.models[1].fingerprint

    def step(self, *sequences):
        """Each is (start, count, outputs, pages). Its ids follow from its positions and its last page.

        Its state slot has the number of its first page, and its window pages are the others, mirrored.
        """
        ids = [
            (7 * p + pages[-1]) % 203
            for start, count, _, pages in sequences
            for p in range(start, start + count)
        ]
        tables = np.zeros((len(sequences), max(len(one[3]) for one in sequences)), np.int32)
        for table, one in zip(tables, sequences, strict=True):
            table[: len(one[3])] = one[3]
        columns = np.array([one[:3] for one in sequences], np.int32).T.copy()
        batch = Batch(np.array(ids, np.int32), *columns, tables, self.last_page - tables, tables[:, 0].copy())
        logits, routings = [], []
        for model, cache in zip(self.models, self.caches, strict=True):
            if specs := list(model.config.expert_layers.values()):
                batch = batch._replace(
                    routing=np.full((len(ids), len(specs), specs[0].per_token), -1, np.int32)
                )
            outputs = model.device.forward(model, cache, batch)
            routings.append(batch.routing)
            logits.append(model.device.sampler.download(model.device.logits(model, outputs)))
        assert np.isfinite(logits[0]).all() and same_bits(*logits) and np.array_equal(*routings)
        return logits[0]


@pytest.mark.parametrize("family", MODELS)
def test_chunks_pages_and_decode_give_the_cpus_logits(tmp_path, cpu, device, family):
    both = Both(write_tiny_model(tmp_path, family, **MODELS[family]), cpu, device)
    assert both.models[0].fingerprint == both.models[1].fingerprint
    both.step((0, 70, 0, [5, 2]))
    both.step((70, 61, 3, [5, 2, 9]), (0, 5, 5, [1]), (64, 2, 1, [5, 7]))
    both.fork(9, 0)
    both.step((131, 1, 1, [5, 2, 9]), (131, 1, 1, [5, 2, 0]), (5, 1, 1, [1]))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_the_cpus_logits_and_routing(tmp_path, cpu, device, family):
    """Through prefill, a fork, and padded decode."""
    both = Both(write_family(tmp_path, family, **FEWER_LAYERS.get(family, {})), cpu, device)
    assert both.models[0].fingerprint == both.models[1].fingerprint
    tokens = 5 if both.models[0].state_bytes else 75  # Past each window; but a recurrence is slow.
    both.step((0, 2, 1, [0]), (0, tokens, 2, [5, 2]))
    both.fork(0, 3)
    both.step((2, 1, 1, [3]), (tokens, 1, 1, [5, 2]), (0, 1, 1, [1]))  # Padding names page 0 and slot 0.
    if family == "qwen3_next":  # It has states and routing, which a replay must move on and return.
        both.step((tokens + 1, 1, 1, [5, 2]), (2, 1, 1, [0]), (3, 1, 1, [3]))
        both.step((4, 1, 1, [3]), (tokens + 2, 9, 0, [5, 2]), (3, 1, 1, [0]))
        both.step((tokens + 11, 1, 1, [5, 2]), (4, 9, 1, [0]))
        assert len(both.caches[1].graphs) == 2


def test_each_expert_merges_its_own_adapter(cpu, device):
    both, experts = Both(family_folder("olmoe"), cpu, device), "model.layers.1.mlp.experts"
    before = both.models[1].fingerprint
    adapters = {
        f"{experts}.gate_up_proj": (normal(0, 6, 3, 72), normal(1, 6, 80, 3), 0.3),
        f"{experts}.down_proj": (normal(2, 6, 3, 40), normal(3, 6, 72, 3), 0.3),
    }
    both.update(family_tensors("olmoe"), adapters)
    assert both.models[1].fingerprint != before


def test_a_graph_replays_on_new_inputs_and_its_padding_stores_nothing(tiny_model, cpu, device):
    both = Both(tiny_model, cpu, device)
    graphs = both.caches[1].graphs
    both.step(*[(0, 3, 0, [page]) for page in range(4)])  # A shape that comes once is not recorded.
    both.step(*[(3, 1, 1, [page]) for page in (3, 2, 1, 0)])
    both.step(*[(4, 1, 1, [page]) for page in (1, 2, 3)])  # Padding's page table names page 0.
    both.step(*[(4 + (page > 0), 1, 1, [page]) for page in range(4)])
    assert len(graphs) == 1
    both.step((5, 1, 1, [0]))
    both.step((6, 1, 1, [0]))
    assert len(graphs) == 2


def test_steps_that_mix_prefill_and_decode_share_a_graph(tiny_model, cpu, device, gpus):
    both = Both(tiny_model, cpu, device)
    both.step((0, 3, 0, [0]), (0, 3, 0, [1]))
    with tiles_of(gpus[0]):
        both.step((3, 1, 1, [0]), (0, 20, 1, [2]), (3, 1, 1, [1]))
        both.step((0, 9, 0, [3]), (4, 1, 1, [0]), (20, 15, 1, [2]))
    assert len(both.caches[1].graphs) == 1


def test_padded_decode_on_both_sides_of_a_segments_edge(tmp_path, cpu, device):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    both, pages = Both(write_tiny_model(tmp_path, **sizes), cpu, device), [*range(17, 0, -1)]
    both.step((0, 1022, 0, pages))
    for step in range(4):
        both.step((step, 1, 1, [0]), (1022 + step, 1, 1, pages), (step, 1, 1, [20]))
    assert len(both.caches[1].graphs) == 2


def test_new_weights_reach_the_graphs_and_free_the_old(tiny_model, cpu, device):
    both = Both(tiny_model, cpu, device)
    both.step((0, 1, 1, [0]))
    before, old = both.step((0, 1, 1, [0])), weakref.ref(both.models[1].packed.norms["model.norm"])
    gc.disable()
    try:
        both.update(tiny_tensors(tiny_config(), seed=1))
        assert old() is None
    finally:
        gc.enable()
    assert not same_bits(before, both.step((0, 1, 1, [0])))


def test_graphs_outlast_an_update_and_every_model_keeps_its_values(tiny_model, cpu, device):
    """The models share matrices in each way: a base and an adapter change, and another adapter stays."""
    both = Both(tiny_model, cpu, device)
    cache, old_base = both.caches[1], both.models
    graphs = cache.graphs

    def adapted(bases, name, rows):
        adapter = Adapter({f"model.layers.0.{name}.weight": (normal(0, 2, 72), normal(1, rows, 2), 0.3)})
        return [base.with_adapter(adapter) for base in bases]

    def run(models):
        both.models = models
        return both.step((0, 1, 1, [0])).tobytes()

    new_base = [base.with_weights(tiny_tensors(tiny_config(), seed=1)) for base in old_base]
    old, new = (adapted(bases, "mlp.up_proj", 100) for bases in (old_base, new_base))
    unloaded = adapted(old_base, "self_attn.o_proj", 72)
    before = [run(models) for models in (old_base, old, unloaded) * 2][:3]
    device.keep_graphs(cache, {old_base[1]: new_base[1], old[1]: new[1]})
    assert [graphs.point_into(models[1]) for models in (new_base, new, old_base, unloaded)] == [
        True,
        True,
        False,
        False,
    ]
    assert not {run(new_base), run(new)} & set(before)
    assert [run(models) for models in (old_base, old, unloaded)] == before


def test_no_graph_points_to_where_the_weights_lay_before_a_sleep(tiny_model, cpu, device):
    both = Both(tiny_model, cpu, device)
    for _ in ("seen", "recorded"):
        both.step((0, 1, 1, [0]))
    for to_host in (True, False):
        device.move_weights(both.models[1], to_host=to_host)
    assert not both.caches[1].graphs.point_into(both.models[1])
    both.step((0, 1, 1, [0]))


def test_torch_tensors_and_adapters_pack_as_on_the_cpu(tiny_model, cpu, device, put):
    both = Both(tiny_model, cpu, device)
    arrays = tiny_tensors(tiny_config(), 2, np.float32)
    tensors = {name: torch.nn.Parameter(put(array)) for name, array in arrays.items()}
    tensors["lm_head.weight"] = put(arrays["lm_head.weight"].T).bfloat16().T
    a, b = normal(0, 5, 72), normal(1, 100, 5).astype(ml_dtypes.bfloat16)
    both.update(tensors, {"model.layers.1.mlp.up_proj.weight": (put(a), b, 0.3)})
    for tensor in tensors.values():
        tensor.data.zero_()  # The trainer goes on with its own.
    both.step((0, 9, 9, [0]))


@pytest.mark.parametrize("name", ["model.layers.0.mlp.up_proj.weight", "model.norm.weight"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_weights_that_are_not_finite_are_refused(tiny_model, device, name, value):
    tensors = tiny_tensors(tiny_config())
    tensors[name].flat[-1] = value
    with pytest.raises(ModelError, match=f"NaN or an infinity in {name}"):
        Model.load(tiny_model, INT16, device).with_weights(tensors)


@pytest.mark.parametrize("arithmetic", [BFLOAT16, FLOAT32])
def test_other_dtypes_are_refused_by_name(tiny_model, device, arithmetic):
    with pytest.raises(RequestError, match=f"(?=.*{arithmetic.dtype}).*int16 on a GPU"):
        Model.load(tiny_model, arithmetic, device)
