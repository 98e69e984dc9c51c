"""`decoder.Ops` over one whole sequence, and `TowerOps`, in NumPy: the bits that every device must give."""

from functools import partial

import numpy as np

from tests.reference import chains, delta, exact_sums, experts, towers
from tests.support.arrays import by_head
from trueroll.core.arithmetic import INT16
from trueroll.models import decoder, tower
from trueroll.models.weights import output_layer


class ReferenceOps:
    """In int16 or float32. `tensors` go by the names of `weight_shapes`. The rest is as in a `Batch`."""

    def __init__(
        self, config, tensors, ids, arithmetic=INT16, positions=None, feature_rows=None, features=None
    ):
        self.positions, self.feature_rows, self.features = positions, feature_rows, features
        self.config, self.ids, self.exact = config, ids, arithmetic == INT16
        self.tensors = {name: np.asarray(tensor, np.float32) for name, tensor in tensors.items()}
        self.routing = {}  # By layer: [tokens, k].
        self._linear = exact_sums.linear if self.exact else partial(chains.linear, arithmetic=arithmetic)
        self._attend = exact_sums.attend if self.exact else partial(chains.attend, arithmetic=arithmetic)
        self._norm = partial((exact_sums if self.exact else chains).rms_norm, eps=config.rms_norm_eps)

    def logits(self):
        hidden = decoder.forward(self, self.config, images=self.features is not None)
        return self.linear(hidden, output_layer(self.config))

    def embed(self, table, ids=None):
        rows = self.tensors[f"{table}.weight"][self.ids if ids is None else ids]
        return exact_sums.rounded_weights(rows) if self.exact else rows

    def rms_norm(self, x, norm):
        weight = self.tensors[f"{norm}.weight"]
        return self._norm(x, 1 + weight if self.config.centered_norms else weight)

    def linear(self, x, *projections, add=None):
        parts = [(self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias")) for name in projections]
        y = np.hstack([self._linear(x, weight, bias=bias) for weight, bias in parts])
        return y if add is None else y + add

    def swiglu(self, x, *projections):
        return chains.swiglu(*np.split(self.linear(x, *projections), 2, axis=1), self.config.activation)

    def attention(self, qkv, layer, head_norms, outputs_only):
        spec = self.config.layers[layer].attention
        rates = np.array(spec.rope_frequencies, np.float32)
        positions = None if self.positions is None else self.positions[:, self.config.tower.decoder_rope_axes]

        def attend(q, k, v):
            if head_norms:
                q, k = map(self.rms_norm, (q, k), head_norms)
            q, k = (chains.rotate(x, rates, spec.rope_factor, positions) for x in (q, k))
            return self._attend(q, k, v, window=spec.window, divisor=spec.score_divisor)

        heads = qkv.reshape(len(qkv), -1, self.config.head_dim)
        return by_head(attend, heads, [len(qkv)], self.config.num_attention_heads)

    def gated_delta(self, x, layer, module):
        names = ("conv1d.weight", "A_log", "dt_bias", "norm.weight")
        weights = delta.DeltaWeights(*(self.tensors[f"{module}.{name}"] for name in names))
        return delta.gated_delta(x, self.config.layers[layer].attention, weights, self._norm)

    def experts(self, x, layer, router, module):
        bias = self.tensors.get(f"{router}.e_score_correction_bias")
        self.routing[layer], weights = experts.route(
            self.linear(x, router), self.config.layers[layer].mlp, bias
        )
        gate_up, down = self.tensors[f"{module}.gate_up_proj"], self.tensors[f"{module}.down_proj"]
        return experts.mix(x, self.routing[layer], weights, gate_up, down, self._linear)

    def with_features(self, x, level):
        features = self.features[:, level * x.shape[1] : (level + 1) * x.shape[1]]
        x[self.feature_rows] = x[self.feature_rows] + features if level else features
        return x

    def outputs(self, x):
        return x

    def columns(self, x, indices):
        return x[:, indices]

    def concat(self, *parts):
        return np.hstack(parts)

    def scale(self, x, factor):
        return x * np.float32(factor)

    def add(self, x, y):
        return x + y

    def gate(self, x, gates):
        return chains.times_sigmoid(x, gates)


class ReferenceTowerOps(ReferenceOps):
    def __init__(self, config, tensors, arithmetic=INT16):
        matrices = {name: t.reshape(len(t), -1) if t.ndim > 3 else t for name, t in tensors.items()}
        super().__init__(config, matrices, None, arithmetic)
        self.spec = config.tower

    def encode(self, view):
        return tower.forward(self, self.spec, view)

    def constant(self, values):
        return values

    def layer_norm(self, x, norm):
        weight, bias = self.tensors[f"{norm}.weight"], self.tensors[f"{norm}.bias"]
        return towers.layer_norm(
            x, weight, bias, self.spec.norm_eps, (exact_sums if self.exact else chains).rms_norm
        )

    def gelu(self, x, kind):
        return towers.gelu(x, tower.GELU_POLYNOMIALS[kind])

    def attention(self, qkv, positions):
        rates, by_frequency = np.float32(self.spec.rope_frequencies), positions[:, list(self.spec.rope_axes)]

        def attend(q, k, v):
            q, k = (chains.rotate(x, rates, positions=by_frequency) for x in (q, k))
            return self._attend(q, k, v, causal=False)

        return by_head(attend, qkv.reshape(len(qkv), -1, self.spec.head_dim), [len(qkv)], self.spec.heads)

    def merge(self, x, count):
        return x.reshape(len(x) // count, -1)

    def scale_rows(self, x, factors):
        return x * factors[:, None]
