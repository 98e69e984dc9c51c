#include "attention.h"

#include <cmath>
#include <cstring>

namespace trueroll {
namespace {

constexpr int kTaskRows = 2 * kMaxTileRows;  // Query rows that pass over a page while it is in L1.

// Taylor series in double, around the nearest quarter turn. libm's results differ from system to system.
void cos_sin(float angle, float& cosine, float& sine) {
  const int64_t quarters = int64_t(angle * 0x1.45f306dc9c883p-1 + 0.5);
  const double r = angle - double(quarters) * 0x1.921fb5p0 - double(quarters) * 0x1.110b4611a6263p-26;
  double c = 1, s = 1;
  for (int n = 12; n > 0; n -= 2) {
    c = 1 - c * (r * r) * (1.0 / (n * (n - 1)));
    s = 1 - s * (r * r) * (1.0 / (n * (n + 1)));
  }
  const double around[4] = {c, -s * r, -c, s * r};
  cosine = float(around[quarters % 4]);
  sine = float(around[(quarters + 3) % 4]);
}

}  // namespace

Rope::Rope(std::vector<float> frequencies, float factor, std::vector<int> axes)
    : frequencies_(std::move(frequencies)), factor_(factor), axes_(std::move(axes)) {
  if (axes_.empty()) axes_.resize(frequencies_.size());
  require(axes_.size() == frequencies_.size(), "RoPE needs an axis for each frequency");
  for (int axis : axes_) require(axis >= 0 && axis < kAxes, "an axis is out of range");
  for (float frequency : frequencies_) require(frequency >= 0 && frequency <= 4, "a frequency is out of range");
  require(std::isfinite(factor), "RoPE's factor is out of range");
}

void Rope::turn(int position, float* y) const {
  const int32_t on_every_axis[kAxes] = {position, position, position};
  turn(on_every_axis, y);
}

void Rope::turn(const int32_t* position, float* y) const {
  for (int i = 0; i < pairs(); ++i) cos_sin(float(position[axes_[i]]) * frequencies_[i], y[i], y[pairs() + i]);
  for (int i = 0; i < 2 * pairs(); ++i) y[i] *= factor_;
}

Cache::Cache(int pages, int layers, int heads, int dim, Dtype dtype)
    : pages(within(pages, 0, 1 << 24)), layers(within(layers, 0, 1 << 10)), heads(within(heads, 1, 1 << 10)),
      dim(within(dim, 1, 1 << 10)), page_size(trueroll::page_size(dtype)), dtype(dtype),
      key_bytes(Matrix::bytes(kChainPage, dim, dtype, dtype != Dtype::kFloat32, false)),
      value_panel_bytes(Matrix::bytes(kPanel, kChainPage, dtype, dtype != Dtype::kFloat32, false)),
      head_bytes(dtype == Dtype::kInt16 ? PageLayout(dim).words * 4 : key_bytes + parts_of(dim, kPanel) * value_panel_bytes),
      // An odd number of heads' worth, so that one head's pages spread over the CPU cache's sets.
      page_bytes(layers ? (size_t(layers) * heads | 1) * head_bytes : 0), memory_(pages * page_bytes),
      data_(memory_.take(pages * page_bytes)) {
  require(dim % 2 == 0, "the head dimension must be even");
  require(dtype != Dtype::kInt16 || dim <= kMaxHeadDim, "the head dimension is too large for exact sums");
}

void Cache::copy_page(int from, int to) {
  if (layers == 0) return;
  require(from >= 0 && from < pages && to >= 0 && to < pages, "a page is outside the cache");
  std::memmove(data_ + to * page_bytes, data_ + from * page_bytes, page_bytes);
}

Attention::Attention(Context& context, Cache& cache, const Batch& batch, PageTables tables)
    : context_(context), cache_(cache), batch_(batch), tables_(std::move(tables)) {
  if (cache.layers == 0) return;
  require(tables_.size() == batch.sequences.size(), "a batch needs one page table per sequence");
  require(batch.positions.empty() || batch.positions.size() == size_t(batch.tokens) * kAxes,
          "the positions have the wrong shape");
  for (int32_t position : batch.positions) require(position >= 0 && position < kMaxPosition, "a position is out of range");
  for (size_t index = 0; index < tables_.size(); ++index) {
    const Sequence& s = batch.sequences[index];
    std::vector<int32_t>& pages = tables_[index];
    const size_t used = parts_of(s.start + s.count, cache_.page_size);
    require(used <= pages.size(), "a page table is too short");
    pages.resize(used);
    for (int32_t page : pages) require(page >= 0 && page < cache.pages, "a page is outside the cache");
    for (int i = s.start; i < s.start + s.count; ++i) slots_.push_back({pages[i / cache_.page_size], i});
  }
}

const float* Attention::turns(const Rope& rope) {
  std::vector<float>& table = turns_[rope];
  if (!table.empty()) return table.data();
  require(rope.pairs() <= cache_.dim / 2, "RoPE has more frequencies than the head dimension has pairs");
  table.resize(slots_.size() * cache_.dim);
  context_.each_row(Dtype::kFloat32, batch_.tokens, cache_.dim * 4, [&](int row) {
    float* turn = table.data() + size_t(row) * cache_.dim;
    if (batch_.positions.empty()) rope.turn(slots_[row].position, turn);
    else rope.turn(&batch_.positions[size_t(row) * kAxes], turn);
  });
  return table.data();
}

std::vector<Attention::Task> Attention::cut(bool outputs_only, int group) const {
  const int queries = outputs_only ? int(batch_.output_rows.size()) : batch_.tokens;
  const int most = std::max(1, int(std::min<int64_t>(kTaskRows / group,
                                                     int64_t(queries) * cache_.heads / context_.pool.threads())));
  std::vector<Task> tasks;
  int y_row = 0;
  for (size_t index = 0; index < tables_.size(); ++index) {
    const Sequence& s = batch_.sequences[index];
    for (int i = outputs_only ? s.count - s.outputs : 0; i < s.count; i += most) {
      const int least_end = batch_.causal ? 0 : s.start + s.count;
      const Span span{tables_[index].data(), s.start + i, std::min(most, s.count - i), s.row + i, y_row, least_end};
      const int before = span.position / cache_.page_size;
      y_row += span.count;
      if (!tasks.empty() && tasks.back().tokens + span.count <= most) {
        Task& task = tasks.back();
        const int32_t* end = span.pages + std::min(before, task.shared);
        const int shared = int(std::mismatch(span.pages, end, task.spans[0].pages).first - span.pages);
        // Joining must not cost the task most of what its spans already share.
        if (shared > 0 && (task.spans.size() == 1 || 2 * shared > task.shared)) {
          task.spans.push_back(span);
          task.tokens += span.count;
          task.shared = shared;
          continue;
        }
      }
      tasks.push_back({{span}, span.count, before});
    }
  }
  return tasks;
}

void Attention::check(const AttentionLayer& layer, int qkv_width, int y_width) const {
  const int dim = cache_.dim;
  require(layer.score_divisor > 0, "the scores' divisor is out of range");
  require(layer.index >= 0 && layer.index < cache_.layers && layer.window >= 0, "the layer is out of range");
  require(layer.heads > 0 && layer.heads <= 1 << 10 && layer.heads % cache_.heads == 0,
          "query heads must be a multiple of KV heads");
  require(cache_.dtype != Dtype::kInt16 || layer.heads / cache_.heads <= kMaxQueries,
          "too many query heads share a KV head");
  require(qkv_width == (layer.heads + 2 * cache_.heads) * dim, "qkv has the wrong shape");
  require(y_width == layer.heads * dim, "the output has the wrong shape");
  for (auto* norm : {&layer.query_norm, &layer.key_norm}) {
    require(norm->empty() || int(norm->size()) == dim, "a head norm has the wrong size");
  }
}

void Attention::run(const AttentionLayer& layer, Rows qkv, bool outputs_only, Rows y) {
  const int dim = cache_.dim, tokens = batch_.tokens;
  check(layer, qkv.width, y.width);
  require(qkv.count == tokens, "qkv has the wrong shape");
  require(y.count == (outputs_only ? int(batch_.output_rows.size()) : tokens), "the output has the wrong shape");
  // Two tokens share each word of a page's values, so one thread stores a page's tokens, in order.
  std::vector<int> edges;
  for (int row = 0; row < tokens; ++row) {
    if (row == 0 || slots_[row].page != slots_[row - 1].page) edges.push_back(row);
  }
  edges.push_back(tokens);
  const float* turn = turns(layer.rope);
  context_.run(cache_.dtype, int(edges.size()) - 1, [&](int item) {
    for (int row = edges[item]; row < edges[item + 1]; ++row) store(layer, turn + size_t(row) * dim, qkv.row(row), row);
  });
  std::vector<Task>& tasks = tasks_[outputs_only];
  if (tasks.empty()) tasks = cut(outputs_only, layer.heads / cache_.heads);
  const int count = int(tasks.size());
  context_.run(cache_.dtype, count * cache_.heads, [&](int item) {
    if (cache_.dtype == Dtype::kInt16) attend_exactly(layer, tasks[item % count], item / count, qkv, y);
    else attend_in_chains(layer, tasks[item % count], item / count, qkv, y);
  });
}

void Attention::store(const AttentionLayer& layer, const float* turn, float* qkv, int row) const {
  const Primitives& isa = context_.isa;
  const int dim = cache_.dim, slot = slots_[row].position % cache_.page_size;
  const bool narrow = cache_.dtype == Dtype::kBfloat16;
  for (int head = 0; head < layer.heads + cache_.heads; ++head) {
    const std::vector<float>& norm = head < layer.heads ? layer.query_norm : layer.key_norm;
    if (!norm.empty()) context_.rms_norm(cache_.dtype, qkv + head * dim, norm.data(), dim, layer.eps, qkv + head * dim);
    isa.rotate(qkv + head * dim, turn, turn + layer.rope.pairs(), layer.rope.pairs());
  }
  float* key = qkv + layer.heads * dim;
  float* value = key + cache_.heads * dim;
  if (narrow) isa.round_bf16(key, 2 * cache_.heads * dim);
  for (int head = 0; head < cache_.heads; ++head, key += dim, value += dim) {
    if (cache_.dtype == Dtype::kInt16) {
      context_.exact_sums.store_kv(key, value, dim, cache_.words(layer.index, head, slots_[row].page), slot);
      continue;
    }
    // A masked or stale slot has weight 0 and must add exactly nothing, so no value may be NaN or infinite.
    // The key carries the fault instead, to the queries that really see it.
    if (!isa.finite(value, dim)) {
      std::fill(value, value + dim, 0.f);
      key[0] = NAN;
    }
    char* keys = cache_.keys(layer.index, head) + slots_[row].page * cache_.page_bytes;
    isa.to_column(narrow, key, dim, keys, slot);
    isa.to_row(narrow, value, dim, keys + cache_.key_bytes, cache_.value_panel_bytes, slot);
  }
}

// visit(row of the task, span, token of the span, offset of the query head in a row of qkv or y)
template <class Visit>
void Attention::each_query(const Task& task, int head, int group, const Visit& visit) const {
  int row = 0;
  for (const Span& span : task.spans) {
    for (int token = 0; token < span.count; ++token) {
      for (int g = 0; g < group; ++g) visit(row++, span, token, (head * group + g) * cache_.dim);
    }
  }
}

// visit(first row, row count, pages, first key, end key, the page that is read next, or null): the shared keys for all
// rows, and then each span's own.
template <class Visit>
void Attention::each_stretch(const Task& task, int group, const Visit& visit) const {
  const int shared = task.spans.size() > 1 ? task.shared : 0, shared_keys = shared * cache_.page_size;
  if (shared) visit(0, task.tokens * group, task.spans[0].pages, 0, shared_keys, task.spans[0].pages + shared);
  int row = 0;
  for (const Span& span : task.spans) {
    const int32_t* next = &span == &task.spans.back() ? nullptr : (&span)[1].pages + shared;
    visit(row, span.count * group, span.pages, shared_keys, span.end(), next);
    row += span.count * group;
  }
}

void Attention::attend_exactly(const AttentionLayer& layer, const Task& task, int head, Rows qkv, Rows y) const {
  thread_local const auto queries = std::make_unique<Queries>();
  Queries& q = *queries;
  const ExactSums& exact = context_.exact_sums;
  const int dim = cache_.dim, group = layer.heads / cache_.heads;
  const float scale = float(0x1.71547652b82fep0 / layer.score_divisor);  // Scores are in bits: log2(e).
  each_query(task, head, group, [&](int row, const Span& span, int token, int offset) {
    const int end = span.end(token);
    exact.set_query(qkv.row(span.row + token) + offset, dim, scale, layer.first_key(end), end, q, row);
  });
  each_stretch(task, group, [&](int top, int rows, const int32_t* pages, int begin, int end, const int32_t* next) {
    const int first = std::max(begin, *std::min_element(q.first + top, q.first + top + rows));
    for (int page = first / kExactPage; page * kExactPage < end; ++page) {
      const int32_t following = (page + 1) * kExactPage < end ? pages[page + 1] : next ? *next : pages[page];
      const uint32_t* ahead = cache_.words(layer.index, head, following);
      exact.attend(q, top, rows, dim, cache_.words(layer.index, head, pages[page]), page, ahead);
    }
  });
  each_query(task, head, group, [&](int row, const Span& span, int token, int offset) {
    exact.get_output(q, row, dim, y.row(span.y_row + token) + offset);
  });
}

void Attention::attend_in_chains(const AttentionLayer& layer, const Task& task, int head, Rows qkv, Rows y) const {
  thread_local struct {
    Operand queries, weights;
    Scratch scores, sums, totals;
  } local;
  const Primitives& isa = context_.isa;
  const Dtype dtype = cache_.dtype;
  const Product product = dtype == Dtype::kBfloat16 ? Product::kBf16 : Product::kWide;
  const int dim = cache_.dim, group = layer.heads / cache_.heads, rows = task.tokens * group;
  const char* keys = cache_.keys(layer.index, head);
  int longest = 0;
  for (const Span& span : task.spans) longest = std::max(longest, span.end());

  Operand &queries = local.queries, &weights = local.weights;
  queries.shape(isa, dtype, rows, dim);
  weights.shape(isa, dtype, rows, longest);
  const size_t score_stride = size_t(parts_of(longest, kChainPage)) * kChainPage + kBlock;
  const size_t sum_stride = size_t(parts_of(dim, kPanel)) * kPanel;
  float* scores = local.scores.hold(rows * score_stride);
  float* sums = local.sums.hold(rows * sum_stride);
  float* totals = local.totals.hold(rows);

  each_query(task, head, group, [&](int row, const Span& span, int token, int offset) {
    isa.to_operand(dtype, qkv.row(span.row + token) + offset, dim, queries.at(row), queries.stride);
  });
  each_stretch(task, group, [&](int top, int count, const int32_t* pages, int begin, int end, const int32_t* next) {
    const int lines = parts_of(int(cache_.head_bytes / kLine), queries.blocks * parts_of(count, isa.tile_rows));
    for (int key = begin; key < end; key += kChainPage) {
      const int32_t* page = pages + key / kChainPage;
      const int32_t* following = key + kChainPage < end ? page + 1 : next ? next : page;
      const char* ahead = keys + *following * cache_.page_bytes;
      each_tile(isa, count, [&](int first, int tile_rows) {
        isa.tile(product, tile_rows,
                 {queries.at(top + first), queries.stride, queries.blocks, keys, page, cache_.page_bytes,
                  queries.blocks, scores + (top + first) * score_stride + key, score_stride, false, ahead, lines});
        ahead += size_t(lines) * queries.blocks * kLine;
      });
    }
  });
  const float scale = 1.f / float(layer.score_divisor);
  each_query(task, head, group, [&](int row, const Span& span, int token, int) {
    const int end = span.end(token);
    totals[row] = isa.softmax(dtype, scores + row * score_stride, layer.first_key(end), end,
                              parts_of(span.end(), kBlock), scale, weights.at(row), weights.stride);
  });
  each_stretch(task, group, [&](int top, int count, const int32_t* pages, int begin, int end, const int32_t*) {
    for (int panel = 0; panel * kPanel < dim; ++panel) {
      each_tile(isa, count, [&](int first, int tile_rows) {
        isa.tile(product, tile_rows,
                 {weights.at(top + first, begin / kBlock), weights.stride, parts_of(end - begin, kBlock),
                  keys + cache_.key_bytes + panel * cache_.value_panel_bytes, pages + begin / kChainPage,
                  cache_.page_bytes, kChainPage / kBlock, sums + (top + first) * sum_stride + panel * kPanel,
                  sum_stride, begin > 0, nullptr, 0});
      });
    }
  });
  each_query(task, head, group, [&](int row, const Span& span, int token, int offset) {
    isa.divide(sums + row * sum_stride, totals[row], dim, y.row(span.y_row + token) + offset);
  });
}

}  // namespace trueroll
