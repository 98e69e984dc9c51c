// Attention over paged KV, with the head norms and RoPE that come before it.
//
// In arithmetic 1, a score is one chain over the head dimension. A weight is exp((score - the row's maximum) /
// the divisor). An output is one chain of weight x value over key position, divided by the row sum of the weights.
// In arithmetic 2, a running softmax takes in page after page, counted from the sequence's first token.
// So in both, neither the split into chunks nor reading shared pages once for many sequences shows in the bits.
#pragma once
#include <map>
#include <tuple>

#include "batch.h"
#include "linear.h"

namespace trueroll {

// In arithmetic 1, a page's keys are one panel, and its values one run of panels. Arithmetic 2 has `PageLayout`.
constexpr int kChainPage = kPanel;
constexpr int page_size(Dtype dtype) { return dtype == Dtype::kInt16 ? kExactPage : kChainPage; }

class Rope {
 public:
  // `axes` says which axis of a position each frequency reads. If it is empty, all read the first.
  Rope(std::vector<float> frequencies, float factor, std::vector<int> axes = {});
  int pairs() const { return int(frequencies_.size()); }
  // Writes the cosines and then the sines by which a position turns, times the factor.
  void turn(const int32_t* position, float* y) const;
  void turn(int position, float* y) const;  // The same on every axis.
  bool operator<(const Rope& other) const {
    return std::tie(factor_, frequencies_, axes_) < std::tie(other.factor_, other.frequencies_, other.axes_);
  }

 private:
  std::vector<float> frequencies_;
  float factor_;
  std::vector<int> axes_;
};

// The KV pages of some layers, or of none.
class Cache {
 public:
  Cache(int pages, int layers, int heads, int dim, Dtype dtype);
  void copy_page(int from, int to);
  // In page 0. A head's values follow its keys.
  char* keys(int layer, int head) const { return data_ + (size_t(layer) * heads + head) * head_bytes; }

  uint32_t* words(int layer, int head, int page) const {
    return reinterpret_cast<uint32_t*>(keys(layer, head) + page * page_bytes);
  }

  const int pages, layers, heads, dim, page_size;
  const Dtype dtype;
  const size_t key_bytes, value_panel_bytes, head_bytes, page_bytes;

 private:
  Memory memory_;
  char* data_;
};

using PageTables = std::vector<std::vector<int32_t>>;  // One for each sequence.

struct AttentionLayer {
  int index, heads, window;  // A window of 0 sees every earlier key.
  Rope rope;
  double score_divisor;
  std::vector<float> query_norm, key_norm;  // Empty: no norm.
  float eps;
  int first_key(int end) const { return window ? std::max(0, end - window) : 0; }  // Of the query at end - 1.
};

// One step's sequences, checked against the cache and cut into tasks. It serves every layer.
class Attention {
 public:
  Attention(Context&, Cache&, const Batch&, PageTables);

  // A row of `qkv` holds a token's query heads, key heads and value heads; it is rotated in place. Stores
  // every token's KV, and then writes a row of `y` per token, or per output.
  void run(const AttentionLayer&, Rows qkv, bool outputs_only, Rows y);

  // Refuses a layer that does not fit the cache, or these widths of qkv and y.
  void check(const AttentionLayer&, int qkv_width, int y_width) const;
  // A row of `dim` floats for each token, which begins with its turn.
  const float* turns(const Rope&);
  const Cache& cache() const { return cache_; }

 private:
  struct Slot {
    int32_t page;
    int position;
  };
  struct Span {  // Consecutive queries of one sequence.
    const int32_t* pages;
    int position, count, row, y_row;
    int least_end;  // The keys that all of them see: none in causal attention, or else the whole sequence.
    int end(int token) const { return std::max(least_end, position + token + 1); }  // Of the keys that a query sees.
    int end() const { return end(count - 1); }
  };
  struct Task {  // Spans whose first `shared` pages are the same, and wholly before their queries.
    std::vector<Span> spans;
    int tokens, shared;
  };

  std::vector<Task> cut(bool outputs_only, int group) const;
  void store(const AttentionLayer&, const float* turn, float* qkv, int row) const;
  void attend_in_chains(const AttentionLayer&, const Task&, int head, Rows qkv, Rows y) const;
  void attend_exactly(const AttentionLayer&, const Task&, int head, Rows qkv, Rows y) const;
  template <class Visit>
  void each_query(const Task&, int head, int group, const Visit&) const;
  template <class Visit>
  void each_stretch(const Task&, int group, const Visit&) const;

  Context& context_;
  Cache& cache_;
  const Batch& batch_;
  PageTables tables_;
  std::vector<Slot> slots_;
  std::map<Rope, std::vector<float>> turns_;  // Each token's.
  std::vector<Task> tasks_[2];  // By outputs_only.
};

}  // namespace trueroll
