// Attention over the rows of a prefix tree, forward and backward. One object serves every layer of a trainer's pass.
#pragma once
#include "attention.h"

namespace trueroll {

class TreeAttention {
 public:
  // The batch has a sequence for each branch, whose outputs are the branch's own tokens: together, the tree's rows.
  // `paths` holds the row at every position of each branch, end to end. The cache has one layer.
  TreeAttention(std::shared_ptr<Context>, std::shared_ptr<Cache>, Batch, PageTables, std::vector<int32_t> paths);

  void forward(const AttentionLayer&, Rows qkv, Rows y);
  // In float32, for a layer without head norms.
  void backward(const AttentionLayer&, Rows qkv, Rows d_y, Rows d_qkv);

 private:
  // Consecutive queries of one branch: each token's query heads that share a KV head, token by token.
  struct Block {
    const int32_t* path;
    int first, count;  // A query's number is its position * the group's size + its place in the group.
    int first_key, end_key;
  };
  // One KV head's keys and values after RoPE, or their gradients, with a padded row for each of the tree's.
  struct Heads {
    float *keys, *values;
  };
  struct Pass {
    const AttentionLayer& layer;
    Rows qkv, d_y, d_qkv;
    const float* turns;
    int group;
  };

  std::vector<Block> cut(const AttentionLayer&, int group) const;
  void rotate(const Pass&, int row, bool back, float* head) const;
  void block_gradients(const Pass&, const Block&, int head, Heads inputs, Heads gradients) const;

  std::shared_ptr<Context> context_;
  std::shared_ptr<Cache> cache_;
  const Batch batch_;
  Attention attention_;
  const std::vector<int32_t> paths_;
  std::vector<int32_t> fed_rows_;  // The row of each of the batch's tokens.
  const int rows_, span_;          // A head's padded width is `span_`.
  Scratch scratch_;
  std::mutex running_;
};

}  // namespace trueroll
