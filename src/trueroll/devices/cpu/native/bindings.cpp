// The boundary with Python: checks shapes, releases the GIL and calls a kernel. Callers own every array.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <numeric>

#include "gradients.h"
#include "program.h"
#include "sampler.h"
#include "tree_attention.h"

namespace nb = nanobind;
using namespace trueroll;

namespace {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using In = Array<const float, 2>;
using Out = Array<float, 2>;
using Vector = Array<const float, 1>;
using Ints = Array<const int32_t, 1>;
using Table = Array<const int32_t, 2>;
using Columns = Array<const int64_t, 2>;
using View = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;
using NoGil = nb::gil_scoped_release;

// An array that is written must be the caller's own, never a converted copy.
const auto kOut = nb::arg().noconvert();
const auto kOptionalOut = nb::arg().noconvert().none();

int length(size_t size) {
  require(size < 1 << 30, "an array is too large");
  return int(size);
}

template <class Array2>
Rows rows_of(const Array2& array) {
  return {const_cast<float*>(array.data()), length(array.shape(0)), length(array.shape(1))};
}

// An axis of length 1 may have any stride.
Strided strided(const View& array) {
  require(array.stride(0) >= 0 && array.stride(1) >= 0, "a matrix runs backwards");
  auto stride = [&](int axis) { return array.shape(axis) > 1 ? size_t(array.stride(axis)) : 1; };
  return {array.data(), length(array.shape(0)), length(array.shape(1)), stride(0), stride(1)};
}

Scored scored(const In& logits, const Vector& temperatures, const Columns& columns) {
  require(temperatures.size() == logits.shape(0) && columns.shape(0) == logits.shape(0), "the arrays' shapes differ");
  return {rows_of(logits), temperatures.data(), columns.data(), length(columns.shape(1))};
}

template <class AnyArray>
auto copy_of(const AnyArray& array) {
  return std::vector(array.data(), array.data() + array.size());
}

template <class T>
nb::ndarray<nb::numpy, T, nb::ndim<1>> to_numpy(std::vector<T> values) {
  values.reserve(1);
  auto* owned = new std::vector<T>(std::move(values));
  nb::capsule owner(owned, [](void* pointer) noexcept { delete static_cast<std::vector<T>*>(pointer); });
  return {owned->data(), {owned->size()}, owner};
}

Batch batch_of(const Ints& starts, const Ints& counts, const Ints& outputs) {
  require(counts.size() == starts.size() && outputs.size() == starts.size(),
          "a batch needs one start, count and output count per sequence");
  Batch batch;
  for (size_t s = 0; s < starts.size(); ++s) batch.add(starts(s), counts(s), outputs(s));
  return batch;
}

PageTables tables_of(const Table& pages) {
  PageTables tables;
  const size_t width = pages.shape(1);
  for (size_t s = 0; s < pages.shape(0); ++s) tables.emplace_back(pages.data() + s * width, pages.data() + (s + 1) * width);
  return tables;
}

const Operand& operand_of(Context& context, Dtype dtype, const In& x) {
  thread_local Operand operand;
  to_operand(context, rows_of(x), nullptr, 0, dtype, operand);
  return operand;
}

void run(Program& program, Ints token_ids, Ints starts, Ints counts, Ints outputs, Table pages, Table window_pages,
         std::optional<Ints> slots, std::optional<Array<int32_t, 3>> routing, std::optional<Table> positions,
         std::optional<Ints> feature_rows, std::optional<In> features, Cache& cache, Cache& window_cache, States& states,
         Out y) {
  require(!routing || routing->shape(0) == token_ids.size(), "the routing has the wrong shape");
  NoGil released;
  Batch batch = batch_of(starts, counts, outputs);
  if (positions) batch.positions = copy_of(*positions);
  Attention full(program.context(), cache, batch, tables_of(pages));
  Attention windowed(program.context(), window_cache, batch, tables_of(window_pages));
  Step step{copy_of(token_ids), batch, full, windowed, {}, states, nullptr, 0, 0, rows_of(y)};
  if (slots) step.slots = copy_of(*slots);
  if (feature_rows) step.feature_rows = copy_of(*feature_rows);
  if (features) step.features = rows_of(*features);
  if (routing) {
    step.routing = routing->data();
    step.routed_layers = length(routing->shape(1)), step.per_token = length(routing->shape(2));
  }
  program.run(step);
}

// The rows of qkv are one sequence, in which every query sees every key. They are rotated in place.
void attend_both_ways(Context& context, Cache& cache, const AttentionLayer& layer, Table positions, Out qkv, Out y) {
  require(cache.layers == 1 && layer.window == 0, "attention both ways takes a cache of one layer, and no window");
  NoGil released;
  Batch batch;
  batch.add(0, rows_of(qkv).count, 0);
  batch.positions = copy_of(positions), batch.causal = false;
  std::vector<int32_t> pages(cache.pages);
  std::iota(pages.begin(), pages.end(), 0);
  Attention(context, cache, batch, {pages}).run(layer, rows_of(qkv), false, rows_of(y));
}

template <class T>
bool place(Matrix& matrix, Context& context, Array<const T, 2> rows, int first, std::optional<Vector> bias,
           std::optional<Array<uint32_t, 1>> sums) {
  const size_t count = rows.shape(0);
  require(rows.shape(1) == size_t(matrix.inputs) && (!sums || sums->size() == count) && (!bias || bias->size() == count),
          "the rows do not fit the matrix");
  NoGil released;
  return matrix.place(context, rows.data(), sizeof(T) == 2, length(count), first, bias ? bias->data() : nullptr,
                      sums ? sums->data() : nullptr);
}

template <class T>
void add_weights(Context& context, Out y, float scale, Array<const T, 2> weights) {
  require(weights.shape(0) == y.shape(0) && weights.shape(1) == y.shape(1), "the arrays' shapes differ");
  NoGil released;
  scale_and_add(context, rows_of(y), scale, weights.data(), sizeof(T) == 2);
}

nb::tuple draw(Context& context, In logits, Array<const uint8_t, 1> settings) {
  require(settings.size() % sizeof(Draw) == 0, "the settings are not an array of DRAW");
  std::vector<Draw> draws(length(settings.size() / sizeof(Draw)));
  if (!draws.empty()) std::memcpy(draws.data(), settings.data(), settings.size());
  std::vector<int32_t> tokens, ids;
  std::vector<float> logprobs, peaks, mask_logprobs;
  std::vector<uint8_t> ok;
  std::vector<double> log_totals;
  std::vector<int64_t> offsets{0};
  {
    NoGil released;
    const std::vector<Drawn> drawn = sample(context, rows_of(logits), draws);
    size_t mask_ids = 0;
    for (const Drawn& one : drawn) mask_ids += one.mask.size();
    ids.reserve(mask_ids), mask_logprobs.reserve(mask_ids);
    for (const Drawn& one : drawn) {
      tokens.push_back(one.token), logprobs.push_back(one.logprob), ok.push_back(one.ok);
      peaks.push_back(one.peak), log_totals.push_back(one.log_total);
      ids.insert(ids.end(), one.mask.begin(), one.mask.end());
      mask_logprobs.insert(mask_logprobs.end(), one.mask_logprobs.begin(), one.mask_logprobs.end());
      offsets.push_back(int64_t(ids.size()));
    }
  }
  auto give = [](auto& values) { return to_numpy(std::move(values)); };
  return nb::make_tuple(give(tokens), give(logprobs), give(ok), give(peaks), give(log_totals), give(offsets),
                        give(ids), give(mask_logprobs));
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // An engine's daemon thread may outlive the module.
  nb::enum_<Dtype>(m, "Dtype").value("float32", Dtype::kFloat32).value("bfloat16", Dtype::kBfloat16)
      .value("int16", Dtype::kInt16);
  nb::enum_<Activation>(m, "Activation").value("silu", Activation::kSilu).value("gelu", Activation::kGelu);
  m.def("page_size", &page_size);
  // Row p becomes the turn of position p. Other devices look them up.
  m.def("rope_table", [](std::vector<float> frequencies, Out y, float factor) {
    const Rope rope(frequencies, factor);
    const Rows table = rows_of(y);
    require(table.width == 2 * rope.pairs() && table.count <= kMaxPosition, "the table has the wrong shape");
    NoGil released;
    for (int position = 0; position < table.count; ++position) rope.turn(position, table.row(position));
  }, nb::arg(), kOut, nb::arg());
  m.attr("DRAW_BYTES") = sizeof(Draw);
  m.def("available_isas", [] {
    std::vector<std::string> names;
    for (const Isa& isa : available_isas()) names.push_back(isa.name);
    return names;
  });

  nb::class_<Memory>(m, "Memory").def("__init__", [](Memory* self, size_t bytes) {
    require(bytes < size_t(1) << 56, "the size is out of range");
    new (self) Memory(bytes);
  });

  nb::class_<Matrix>(m, "Matrix")
      .def(nb::init<std::shared_ptr<Memory>, int, int, Dtype, bool, bool>())
      .def_static("bytes", &Matrix::bytes)
      .def_ro("outputs", &Matrix::outputs)
      .def_ro("inputs", &Matrix::inputs)
      .def("place_float32", &place<float>, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), kOptionalOut)
      .def("place_bfloat16", &place<uint16_t>, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), kOptionalOut);

  nb::class_<Cache>(m, "Cache")
      .def(nb::init<int, int, int, int, Dtype>())
      .def_ro("page_bytes", &Cache::page_bytes)
      .def("copy_page", &Cache::copy_page);

  nb::class_<States>(m, "States")
      .def(nb::init<int, int, size_t>())
      .def_ro("slot_bytes", &States::slot_bytes)
      .def("copy", &States::copy);

  using Floats = std::vector<float>;
  nb::class_<Rope>(m, "Rope").def(nb::init<Floats, float, std::vector<int>>());
  nb::class_<AttentionLayer>(m, "AttentionLayer").def(nb::init<int, int, int, Rope, double, Floats, Floats, float>());
  nb::class_<DeltaShape>(m, "DeltaShape")
      .def(nb::init<int, int, int, int, int>())
      .def_prop_ro("state_floats", &DeltaShape::state_floats);
  nb::class_<DeltaLayer>(m, "DeltaLayer").def(nb::init<int, DeltaShape, Floats, Floats, Floats, Floats, float>());
  nb::class_<Router>(m, "Router").def(nb::init<int, bool, bool, int, int, float, Floats>());
  nb::class_<Expert>(m, "Expert").def(nb::init<std::shared_ptr<Matrix>, std::shared_ptr<Matrix>>());

  nb::class_<Context>(m, "Context")
      .def("__init__", [](Context* self, const std::string& name, int threads, uintptr_t team) {
        require(threads >= 1 && threads <= 1024, "the thread count is out of range");
        for (const Isa& isa : available_isas()) {
          if (name == isa.name) return void(new (self) Context(isa, threads, reinterpret_cast<Team>(team)));
        }
        require(false, "this CPU lacks that instruction set");
      })
      .def("linear", [](Context& self, In x, const Matrix& w, Out y, bool add) {
        NoGil released;
        const Operand& operand = operand_of(self, w.dtype, x);
        linear(self, operand, {{&w, 0, operand.rows}}, add, rows_of(y));
      }, nb::arg(), nb::arg(), kOut, nb::arg() = false)
      .def("embed", [](Context& self, const Matrix& table, Ints ids, Out y) {
        const Rows out = rows_of(y);
        require(ids.size() == y.shape(0) && out.width == table.inputs && !table.gated, "the output has the wrong shape");
        for (size_t i = 0; i < ids.size(); ++i) require(ids(i) >= 0 && ids(i) < table.outputs, "there is no such row");
        NoGil released;
        self.each_row(table.dtype, out.count, out.width, [&](int row) { table.get(ids(row), out.row(row)); });
      }, nb::arg(), nb::arg(), kOut)
      .def("layer_norm", [](Context& self, Dtype dtype, In x, Vector weight, Vector bias, float eps, Out y) {
        require(weight.size() == x.shape(1) && bias.size() == x.shape(1), "the norm has the wrong size");
        NoGil released;
        layer_norm(self, dtype, rows_of(x), weight.data(), bias.data(), eps, rows_of(y));
      }, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), kOut)
      .def("gelu", [](Context& self, Dtype dtype, std::vector<float> polynomial, In x, Out y) {
        const Rows in = rows_of(x), out = rows_of(y);
        require(in.count == out.count && in.width == out.width, "the output has the wrong shape");
        require(!polynomial.empty(), "the polynomial has no terms");
        NoGil released;
        self.each_row(dtype, in.count, in.width, [&](int row) {
          self.isa.gelu(in.row(row), polynomial.data(), length(polynomial.size()), in.width, out.row(row));
        });
      }, nb::arg(), nb::arg(), nb::arg(), kOut)
      .def("attend_both_ways", &attend_both_ways, nb::arg(), nb::arg(), nb::arg(), kOut, kOut)
      .def("scale_and_add", &add_weights<float>, kOut, nb::arg(), nb::arg().noconvert())
      .def("scale_and_add", &add_weights<uint16_t>, kOut, nb::arg(), nb::arg().noconvert())
      .def("rms_norm", [](Context& self, Dtype dtype, In x, Vector weight, float eps, Out y) {
        require(weight.size() == x.shape(1), "the norm has the wrong size");
        NoGil released;
        rms_norm(self, dtype, rows_of(x), weight.data(), eps, rows_of(y));
      }, nb::arg(), nb::arg(), nb::arg(), nb::arg(), kOut)
      .def("swiglu", [](Context& self, Dtype dtype, Activation activation, In x, Out y) {
        const Rows in = rows_of(x), out = rows_of(y);
        require(in.count == out.count && in.width == 2 * out.width, "a row must hold its gates and then its ups");
        NoGil released;
        self.each_row(dtype, in.count, in.width, [&](int row) {
          self.isa.swiglu(activation, in.row(row), in.row(row) + out.width, out.width, out.row(row));
        });
      }, nb::arg(), nb::arg(), nb::arg(), kOut)
      .def("gate", [](Context& self, Dtype dtype, In x, In gates, Out y) {
        NoGil released;
        gate(self, dtype, rows_of(x), rows_of(gates), rows_of(y));
      }, nb::arg(), nb::arg(), nb::arg(), kOut)
      .def("route", [](Context& self, Dtype dtype, const Router& router, In logits) {
        Routes routes;
        {
          NoGil released;
          routes = route(self, dtype, router, rows_of(logits));
        }
        return nb::make_tuple(to_numpy(std::move(routes.ids)), to_numpy(std::move(routes.weights)));
      })
      .def("mix", [](Context& self, Dtype dtype, In x, Table ids, In weights, const std::vector<Expert>& experts, Out y) {
        NoGil released;
        const Routes routes{length(ids.shape(1)), copy_of(ids), copy_of(weights)};
        mix(self, operand_of(self, dtype, x), routes, experts, rows_of(y));
      }, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), kOut)
      .def("gated_delta", [](Context& self, Dtype dtype, In x, Ints starts, Ints counts, Ints slots, States& states,
                             const DeltaLayer& layer, Out y) {
        NoGil released;
        gated_delta(self, dtype, layer, batch_of(starts, counts, counts), copy_of(slots), states, rows_of(x), rows_of(y));
      }, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), kOut)
      .def("round_weights", [](Context& self, Dtype dtype, Out x) {
        const Rows rows = rows_of(x);
        NoGil released;
        self.each_row(dtype, rows.count, rows.width, [&](int row) {
          if (dtype == Dtype::kBfloat16) self.isa.round_bf16(rows.row(row), rows.width);
          if (dtype == Dtype::kInt16) self.exact_sums.round_weights(rows.row(row), rows.width, rows.row(row), nullptr, 0);
        });
      }, nb::arg(), kOut)
      .def("restrict", [](Context& self, Out logits, Array<const int64_t, 1> rows, Array<const uint8_t, 2> bits) {
        const Rows z = rows_of(logits);
        require(bits.shape(0) == rows.size() && bits.shape(1) * 8 >= logits.shape(1), "the bitmasks have the wrong shape");
        for (size_t i = 0; i < rows.size(); ++i) require(rows(i) >= 0 && rows(i) < z.count, "there is no such row");
        NoGil released;
        self.each_row(Dtype::kFloat32, length(rows.size()), z.width, [&](int i) {
          self.isa.restrict_to(&bits(i, 0), z.width, z.row(int(rows(i))));
        });
      }, kOut, nb::arg(), nb::arg())
      .def("sample", &draw)
      .def("log_softmax", [](Context& self, In logits, Out y) {
        NoGil released;
        log_softmax(self, rows_of(logits), rows_of(y));
      }, nb::arg(), kOut)
      .def("logprobs", [](Context& self, In logits, Vector temperatures, Columns columns, Out y, Array<float, 1> entropy) {
        require(entropy.size() == logits.shape(0), "the arrays' shapes differ");
        NoGil released;
        logprobs(self, scored(logits, temperatures, columns), rows_of(y), entropy.data());
      }, nb::arg(), nb::arg(), nb::arg(), kOut, kOut)
      .def("logit_gradient", [](Context& self, In logits, Vector temperatures, Columns columns, In d_y,
                                std::optional<Vector> d_entropy, Out d_logits) {
        require(!d_entropy || d_entropy->size() == logits.shape(0), "the arrays' shapes differ");
        NoGil released;
        logit_gradient(self, scored(logits, temperatures, columns), rows_of(d_y), d_entropy ? d_entropy->data() : nullptr,
                       rows_of(d_logits));
      }, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), kOut)
      .def("product", [](Context& self, View a, View b, bool add, Out c) {
        NoGil released;
        product(self, strided(a), strided(b), add, rows_of(c));
      }, nb::arg(), nb::arg(), nb::arg(), kOut)
      .def("swiglu_gradient", [](Context& self, Activation activation, In x, In d_y, Out d_x) {
        NoGil released;
        swiglu_gradient(self, activation, rows_of(x), rows_of(d_y), rows_of(d_x));
      }, nb::arg(), nb::arg(), nb::arg(), kOut)
      .def("rms_norm_gradients", [](Context& self, In x, Vector weight, float eps, In d_y, Out d_x, Array<float, 1> d_weight) {
        require(weight.size() == x.shape(1) && d_weight.size() == x.shape(1), "the norm has the wrong size");
        NoGil released;
        rms_norm_gradients(self, rows_of(x), weight.data(), eps, rows_of(d_y), rows_of(d_x), d_weight.data());
      }, nb::arg(), nb::arg(), nb::arg(), nb::arg(), kOut, kOut)
      .def("top_ids", [](Context& self, In values, Array<int32_t, 2> ids) {
        require(ids.shape(0) == values.shape(0), "the arrays' shapes differ");
        NoGil released;
        top_ids(self, rows_of(values), length(ids.shape(1)), ids.data());
      }, nb::arg(), kOut);

  nb::class_<TreeAttention>(m, "TreeAttention")
      .def("__init__", [](TreeAttention* self, std::shared_ptr<Context> context, std::shared_ptr<Cache> cache, Ints starts,
                          Ints counts, Ints outputs, Table pages, Ints paths, std::optional<Table> positions) {
        Batch batch = batch_of(starts, counts, outputs);
        if (positions) batch.positions = copy_of(*positions);
        new (self) TreeAttention(context, cache, std::move(batch), tables_of(pages), copy_of(paths));
      }, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("forward", [](TreeAttention& self, const AttentionLayer& layer, In qkv, Out y) {
        NoGil released;
        self.forward(layer, rows_of(qkv), rows_of(y));
      }, nb::arg(), nb::arg(), kOut)
      .def("backward", [](TreeAttention& self, const AttentionLayer& layer, In qkv, In d_y, Out d_qkv) {
        NoGil released;
        self.backward(layer, rows_of(qkv), rows_of(d_y), rows_of(d_qkv));
      }, nb::arg(), nb::arg(), nb::arg(), kOut);

  nb::class_<Program>(m, "Program")
      .def(nb::init<std::shared_ptr<Context>, Dtype>())
      .def("embed", &Program::embed)
      .def("rms_norm", &Program::rms_norm)
      .def("operand", &Program::operand)
      .def("linear", &Program::linear)
      .def("gated_linear", &Program::gated_linear)
      .def("attention", &Program::attention)
      .def("gated_delta", &Program::gated_delta)
      .def("experts", &Program::experts)
      .def("columns", &Program::columns)
      .def("concat", &Program::concat)
      .def("scale", &Program::scale)
      .def("add", &Program::add)
      .def("gate", &Program::gate)
      .def("with_features", &Program::with_features)
      .def("keep_outputs", &Program::keep_outputs)
      .def("finish", &Program::finish)
      .def("run", &run, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
           nb::arg().noconvert().none(), nb::arg().none(), nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(),
           kOut);
}
