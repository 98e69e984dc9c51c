// One step's sequences, whose tokens lie end to end as rows.
#pragma once
#include "context.h"

namespace trueroll {

constexpr int kMaxPosition = 1 << 24;  // Positions must be exact in fp32.
constexpr int kAxes = 3;               // Of a position in M-RoPE: time, row and column.

struct Sequence {
  int start, count;  // It feeds positions [start, start + count),
  int outputs;       // of which the last `outputs` need a result.
  int row;           // Of its first token.
};

struct Batch {
  void add(int start, int count, int outputs) {
    require(start >= 0 && count > 0 && count <= kMaxPosition - start, "a position is out of range");
    require(count <= kMaxPosition - tokens, "the batch is too large");
    require(outputs >= 0 && outputs <= count, "a sequence has more outputs than tokens");
    sequences.push_back({start, count, outputs, tokens});
    tokens += count;
    for (int row = tokens - outputs; row < tokens; ++row) output_rows.push_back(row);
  }

  std::vector<Sequence> sequences;
  std::vector<int> output_rows;
  std::vector<int32_t> positions;  // [token][kAxes], for RoPE. If empty, a token's index is its position on every axis.
  bool causal = true;              // If not, every query sees all the keys of its sequence.
  int tokens = 0;
};

}  // namespace trueroll
