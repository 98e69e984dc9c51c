// From a row of logits to a token, its logprob and the set that it was drawn from.
//
// z = logit / temperature. An id's mass is floor(exp(z - max z) * 2^40), an integer, so any sum of masses is
// the same in any order. Ids rank by z, ties to the lower id; each filter keeps a head of that ranking, and an
// id with no mass is never kept. logprob = (z - max z) - log(kept mass / 2^40), rounded once from double.
// The draw walks the kept ids in ascending order to one Philox4x32-10 number, keyed by the seed and counted by
// (position, sample index).
#pragma once
#include "linear.h"

namespace trueroll {

constexpr int kMaxVocabulary = 1 << 23;  // The masses' sum must fit 63 bits.

// The layout of kernels.DRAW.
struct Draw {
  uint64_t seed;
  double top_p, min_p;
  int32_t row;
  float temperature;  // 0 is greedy.
  int32_t top_k;      // 0 is off.
  uint32_t sample, position;
  int32_t forced;  // Score this id instead of drawing one, unless it is negative.
  // vLLM: min_p, top_k, and then top_p on what they left; an id stays if the mass above it is < p.
  // SGLang: top_p on the unfiltered distribution; an id stays if the mass above it is <= p.
  uint8_t sglang;
  uint8_t want_mask;
};

struct Drawn {
  bool ok = false;  // False if the row holds a NaN or +inf, or nothing finite.
  int32_t token = 0;
  float logprob = 0, peak = 0;
  double log_total = 0;
  std::vector<int32_t> mask;
  std::vector<float> mask_logprobs;
};

std::vector<Drawn> sample(Context&, Rows logits, const std::vector<Draw>&);
// A row that `sample` could not draw from becomes NaN.
void log_softmax(Context&, Rows logits, Rows y);
// The rows of `logits` at their temperatures, and `count` columns of each. A row that `sample` could not draw from
// gives NaN.
struct Scored {
  Rows logits;
  const float* temperatures;
  const int64_t* columns;
  int count;
};
// Those columns' logprobs, with the bits of `log_softmax`, and each row's entropy.
void logprobs(Context&, const Scored&, Rows y, float* entropy);
// The logits' gradient, from those of the two results. `d_entropy` may be null.
void logit_gradient(Context&, const Scored&, Rows d_y, const float* d_entropy, Rows d_logits);
void top_ids(Context&, Rows values, int k, int32_t* ids);

}  // namespace trueroll
