#include "tree_attention.h"

#include <cstring>
#include <numeric>

namespace trueroll {
namespace {

constexpr int kBlockQueries = 3 * kPanel;
constexpr int kQueryStride = kBlockQueries + kLine / 4;  // An odd number of lines, for the cache's sets.
constexpr int kRunKeys = 16 * kMaxTileRows;

// visit(first key, its row, count), for the keys [first, end) of a path, in runs of adjacent rows.
template <class Visit>
void each_run(const int32_t* path, int first, int end, const Visit& visit) {
  for (int key = first, count; key < end; key += count) {
    for (count = 1; count < kRunKeys && key + count < end && path[key + count] == path[key] + count;) ++count;
    visit(key - first, size_t(path[key]), count);
  }
}

}  // namespace

TreeAttention::TreeAttention(std::shared_ptr<Context> context, std::shared_ptr<Cache> cache, Batch batch,
                             PageTables tables, std::vector<int32_t> paths)
    : context_(std::move(context)), cache_(std::move(cache)), batch_(std::move(batch)),
      attention_(*context_, *cache_, batch_, std::move(tables)), paths_(std::move(paths)),
      rows_(int(batch_.output_rows.size())), span_(parts_of(cache_->dim, kPanel) * kPanel) {
  require(cache_->layers == 1, "the cache must have one layer");
  for (int32_t row : paths_) require(row >= 0 && row < rows_, "a path leaves the tree");
  size_t path = 0;
  for (const Sequence& s : batch_.sequences) {
    require(path + s.start + s.count <= paths_.size(), "a path is too short");
    fed_rows_.insert(fed_rows_.end(), paths_.begin() + path + s.start, paths_.begin() + path + s.start + s.count);
    path += s.start + s.count;
  }
  for (int row = 0; row < rows_; ++row) require(fed_rows_[batch_.output_rows[row]] == row, "the rows are out of order");
}

void TreeAttention::forward(const AttentionLayer& layer, Rows qkv, Rows y) {
  require(qkv.count == rows_, "qkv has the wrong shape");
  std::lock_guard lock(running_);
  const Rows fed{scratch_.hold(size_t(batch_.tokens) * qkv.width), batch_.tokens, qkv.width};
  context_->each_row(cache_->dtype, fed.count, fed.width, [&](int token) {
    std::memcpy(fed.row(token), qkv.row(fed_rows_[token]), size_t(qkv.width) * 4);
  });
  attention_.run(layer, fed, true, y);
}

void TreeAttention::backward(const AttentionLayer& layer, Rows qkv, Rows d_y, Rows d_qkv) {
  const int dim = cache_->dim, heads = cache_->heads, threads = context_->pool.threads();
  require(layer.query_norm.empty() && layer.key_norm.empty(), "head norms have a backward pass of their own");
  attention_.check(layer, qkv.width, d_y.width);
  require(qkv.count == rows_ && d_y.count == rows_ && d_qkv.count == rows_ && d_qkv.width == qkv.width,
          "the gradients have the wrong shape");
  std::lock_guard lock(running_);
  const Pass pass{layer, qkv, d_y, d_qkv, attention_.turns(layer.rope), layer.heads / heads};
  const std::vector<Block> blocks = cut(layer, pass.group);

  // Blocks share keys. So a head's blocks are dealt out in parts, and each part sums its own gradients for them.
  const int parts = std::min({threads / std::gcd(threads, heads), parts_of(2 * threads, heads), int(blocks.size())});
  const size_t floats = size_t(rows_) * span_;
  float* memory = scratch_.hold(2 * floats * heads * (1 + parts));
  auto heads_at = [&](int head, int copy) -> Heads {
    float* keys = memory + 2 * floats * (head * (1 + parts) + copy);
    return {keys, keys + floats};
  };
  context_->each_row(Dtype::kFloat32, rows_, qkv.width, [&](int row) {
    for (int head = 0; head < heads; ++head) {
      float *key = heads_at(head, 0).keys + size_t(row) * span_, *value = key + floats;
      std::fill(std::copy_n(qkv.row(row) + (layer.heads + head) * dim, dim, key), key + span_, 0.f);
      std::fill(std::copy_n(qkv.row(row) + (layer.heads + heads + head) * dim, dim, value), value + span_, 0.f);
      rotate(pass, row, false, key);
    }
  });
  context_->run(Dtype::kFloat32, heads * parts, [&](int item) {
    const int head = item / parts, part = item % parts;
    const Heads gradients = heads_at(head, 1 + part);
    std::fill_n(gradients.keys, 2 * floats, 0.f);
    for (size_t index = part; index < blocks.size(); index += parts) {
      block_gradients(pass, blocks[index], head, heads_at(head, 0), gradients);
    }
  });
  context_->each_row(Dtype::kFloat32, rows_, qkv.width, [&](int row) {
    std::fill(d_qkv.row(row) + layer.heads * dim, d_qkv.row(row + 1), 0.f);
    for (int head = 0; head < heads; ++head) {
      float *key = d_qkv.row(row) + (layer.heads + head) * dim, *value = key + heads * dim;
      for (int part = 0; part < parts; ++part) {
        context_->isa.add_scaled(heads_at(head, 1 + part).keys + size_t(row) * span_, 1, dim, key);
        context_->isa.add_scaled(heads_at(head, 1 + part).values + size_t(row) * span_, 1, dim, value);
      }
      rotate(pass, row, true, key);
    }
  });
}

std::vector<TreeAttention::Block> TreeAttention::cut(const AttentionLayer& layer, int group) const {
  std::vector<Block> blocks;
  const int32_t* path = paths_.data();
  for (const Sequence& s : batch_.sequences) {
    const int end = s.start + s.count;
    require(int64_t(end) * group < 1 << 30, "a sequence has too many queries");
    for (int first = (end - s.outputs) * group; first < end * group; first += kBlockQueries) {
      const int count = std::min(kBlockQueries, end * group - first);
      blocks.push_back({path, first, count, layer.first_key(first / group + 1), (first + count - 1) / group + 1});
    }
    path += end;
  }
  return blocks;
}

// With the halves' places swapped, the same turn goes the other way.
void TreeAttention::rotate(const Pass& pass, int row, bool back, float* head) const {
  const int pairs = pass.layer.rope.pairs();
  const float* turn = pass.turns + size_t(batch_.output_rows[row]) * cache_->dim;
  if (back) std::swap_ranges(head, head + pairs, head + pairs);
  context_->isa.rotate(head, turn, turn + pairs, pairs);
  if (back) std::swap_ranges(head, head + pairs, head + pairs);
}

// Scores lie as [key][query], so that the keys and values are read where they are, run by run.
void TreeAttention::block_gradients(const Pass& pass, const Block& block, int head, Heads inputs, Heads gradients) const {
  thread_local Scratch scratch;
  const GradientLoops& loops = context_->gradients;
  const int dim = cache_->dim, keys = block.end_key - block.first_key, count = block.count;
  const int padded = parts_of(count, kPanel) * kPanel;
  const size_t span = span_, by_query = kBlockQueries * span, by_dimension = size_t(dim) * kQueryStride;
  float* queries = scratch.hold(3 * by_query + 2 * by_dimension + 2 * size_t(keys) * kQueryStride);
  float *d_outputs = queries + by_query, *d_queries = d_outputs + by_query;
  float *queries_across = d_queries + by_query, *d_outputs_across = queries_across + by_dimension;
  float *weights = d_outputs_across + by_dimension, *d_scores = weights + size_t(keys) * kQueryStride;
  std::fill(queries, queries_across, 0.f);

  auto row_of = [&](int query) { return block.path[(block.first + query) / pass.group]; };
  auto column_of = [&](int query) { return (head * pass.group + (block.first + query) % pass.group) * dim; };
  int32_t first[kBlockQueries], end[kBlockQueries];
  for (int query = 0; query < padded; ++query) {
    const int position = (block.first + std::min(query, count - 1)) / pass.group;
    first[query] = pass.layer.first_key(position + 1) - block.first_key, end[query] = position + 1 - block.first_key;
    if (query >= count) continue;
    std::copy_n(pass.qkv.row(row_of(query)) + column_of(query), dim, queries + query * span);
    std::copy_n(pass.d_y.row(row_of(query)) + column_of(query), dim, d_outputs + query * span);
    rotate(pass, row_of(query), false, queries + query * span);
  }
  for (int query = 0; query < padded; ++query) {
    for (int i = 0; i < dim; ++i) {
      queries_across[i * kQueryStride + query] = queries[query * span + i];
      d_outputs_across[i * kQueryStride + query] = d_outputs[query * span + i];
    }
  }

  each_run(block.path, block.first_key, block.end_key, [&](size_t key, size_t row, int run) {
    auto scores = [&](const float* heads, const float* across, float* to) {
      loops.multiply({run, dim, padded, heads + row * span, span, 1, across, kQueryStride, kPanel,
                      to + key * kQueryStride, kQueryStride, false});
    };
    scores(inputs.keys, queries_across, weights);
    scores(inputs.values, d_outputs_across, d_scores);
  });
  loops.softmax({weights, d_scores, keys, padded, kQueryStride, first, end, float(1 / pass.layer.score_divisor)});
  each_run(block.path, block.first_key, block.end_key, [&](size_t key, size_t row, int run) {
    auto add_to_heads = [&](const float* scores, const float* by_queries, float* heads) {
      loops.multiply({run, count, span_, scores + key * kQueryStride, kQueryStride, 1, by_queries, span, kPanel,
                      heads + row * span, span, true});
    };
    add_to_heads(weights, d_outputs, gradients.values);
    add_to_heads(d_scores, queries, gradients.keys);
    loops.multiply({count, run, span_, d_scores + key * kQueryStride, 1, kQueryStride, inputs.keys + row * span, span,
                    kPanel, d_queries, span, true});
  });
  for (int query = 0; query < count; ++query) {
    rotate(pass, row_of(query), true, d_queries + query * span);
    std::copy_n(d_queries + query * span, dim, pass.d_qkv.row(row_of(query)) + column_of(query));
  }
}

}  // namespace trueroll
