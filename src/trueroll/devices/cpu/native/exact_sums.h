// The inner loops of arithmetic 2, which reference/exact_sums.py defines. exact_sums.cpp is compiled once per
// instruction set, and every build gives the same bits.
//
// Integers are held in groups of 32, as 16 words: word j has integer j in its low half and integer j + 16 in its
// high half. One multiply-add of two words thus advances a sum by two terms, and packing needs no shuffle.
#pragma once
#include "primitives.h"

namespace trueroll {

constexpr int kGroup = 32, kGroupWords = 16;
constexpr int kExactBlock = 128;  // Inputs that share a step, and whose products are summed as integers.
constexpr int kBlockGroups = kExactBlock / kGroup;
constexpr int kExactPage = 64, kSegmentPages = 16;
constexpr int kMaxHeadDim = 256;  // A longer vector's sums could pass 2^24.
constexpr int kBandRows = 48;     // The most rows that `multiply` takes.
constexpr int kMaxQueries = 128;  // The most rows that `attend` takes.

// One block of one row of a matmul's input. An operand is [block][row] of these.
struct InputBlock {
  uint32_t words[kBlockGroups * kGroupWords];
  float step;      // NaN if an input was not finite; its integers are then 0.
  uint32_t cross;  // See `cross_term`.
};

// The weights of kPanel outputs: for each word of the inputs, a row of kPanel words. A matrix deals those rows out
// to four planes in turn, so that reading it in order makes four long streams, which memory serves fastest.
constexpr int kPlanes = 4;
constexpr int kPlaneGroup = kGroupWords / kPlanes * kPanel;  // A group's words in each plane.

struct Panel {
  INLINE uint32_t* row(int word) const { return words + word % kPlanes * plane + size_t(word / kPlanes) * kPanel; }
  INLINE uint32_t* cross(int block) const { return steps + (1 + block) * kPanel; }  // See `cross_term`.

  uint32_t* words;
  size_t plane;     // Words from plane to plane.
  uint32_t* steps;  // float[kPanel], and then the cross terms.
  int groups;
};

// out[row][0..kPanel) = input rows x one panel.
struct BandProduct {
  const InputBlock* x;  // The first row's first block.
  size_t x_stride;      // InputBlocks from block to block.
  int rows;
  Panel panel, next;  // `next` is prefetched on the way.
  float* out;
};

// Where the parts of one head's KV page lie, in words: two panels of 32 keys, a panel of 64 values for every 32
// dimensions, and the keys' and values' steps.
struct PageLayout {
  INLINE explicit constexpr PageLayout(int dim)
      : groups((dim + kGroup - 1) / kGroup), key_panel(groups * kGroupWords * kPanel), values(2 * key_panel),
        key_steps(values + groups * kValuePanel), value_steps(key_steps + kExactPage), words(value_steps + kExactPage) {}
  static constexpr int kValuePanel = kExactPage / 2 * kPanel;
  int groups, key_panel, values, key_steps, value_steps, words;
};

// A running softmax for each of some query rows: an output is `out` * 2^22 / `mass`, both in units of 2^`peak`.
struct RunningSoftmax {
  alignas(kLine) float peak[kMaxQueries + 16], mass[kMaxQueries + 16];  // With room for a vector at any row.
  alignas(kLine) float out[kMaxQueries][kMaxHeadDim + 16];             // An odd number of lines a row.
};

// The query rows that pass over a run of pages together.
struct Queries {
  alignas(kLine) uint32_t words[kMaxQueries][kMaxHeadDim / 2 + 16];
  float steps[kMaxQueries];                 // Times the softmax's scale, in bits.
  int first[kMaxQueries], end[kMaxQueries];  // A row sees the keys at positions [first, end).
  RunningSoftmax segment, total;
};

struct ExactSums {
  void (*rms_norm)(const float* x, const float* weight, int n, float eps, float* y);
  void (*to_operand)(const float* x, int n, InputBlock* blocks, size_t stride);
  // Rounds one output's weights. They are written to `y`, which may be x, and as a column of `panel`, where given.
  void (*round_weights)(const float* x, int n, float* y, const Panel* panel, int column);
  void (*multiply)(const BandProduct&);

  void (*store_kv)(const float* key, const float* value, int dim, uint32_t* page, int slot);
  void (*set_query)(const float* query, int dim, float scale, int first, int end, Queries&, int row);
  // Rows [top, top + rows) take in the page that holds positions from number * kExactPage. A row takes its pages in
  // order, and may skip those of which it sees nothing. `next` is prefetched.
  void (*attend)(Queries&, int top, int rows, int dim, const uint32_t* page, int number, const uint32_t* next);
  void (*get_output)(Queries&, int row, int dim, float* y);
};

}  // namespace trueroll
