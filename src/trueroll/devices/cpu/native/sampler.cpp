#include "sampler.h"

#include <cmath>
#include <cstring>
#include <functional>

namespace trueroll {
namespace {

using Wide = unsigned __int128;

constexpr float kNoMassBelow = -28;  // exp(-28) < 2^-40
constexpr float kSlack = 0.01f;      // Widens a shortcut's threshold past any rounding.
constexpr int kMinBuckets = 128;

// Series of atanh, in double. libm's results differ from system to system.
double logarithm(double x) {
  int exponent;
  double m = std::frexp(x, &exponent);
  if (m < 0x1.6a09e667f3bcdp-1) m *= 2, --exponent;
  const double s = (m - 1) / (m + 1);
  double series = 0;
  for (int n = 21; n > 0; n -= 2) series = series * (s * s) + 1.0 / n;
  return exponent * 0x1.62e42fefa39efp-1 + 2 * s * series;
}

double log_mass(uint64_t mass) { return logarithm(double(mass) * 0x1p-40); }
uint64_t mass_of(float weight) { return uint64_t(int64_t(weight * 0x1p40f)); }
float logprob_of(float z, float peak, double log_total) { return float(double(z - peak) - log_total); }

// A point in [0, total).
uint64_t random_point(const Draw& draw, uint64_t total) {
  uint32_t a = draw.position, b = draw.sample, c = 0, d = 0;
  uint32_t low = uint32_t(draw.seed), high = uint32_t(draw.seed >> 32);
  for (int round = 0; round < 10; ++round, low += 0x9e3779b9u, high += 0xbb67ae85u) {
    const uint64_t first = uint64_t(a) * 0xd2511f53u, second = uint64_t(c) * 0xcd9e8d57u;
    a = uint32_t(second >> 32) ^ b ^ low, b = uint32_t(second);
    c = uint32_t(first >> 32) ^ d ^ high, d = uint32_t(first);
  }
  return uint64_t(Wide(uint64_t(b) << 32 | a) * total >> 64);
}

// Larger ranks first.
uint64_t rank_key(float z, int32_t id) {
  uint32_t bits;
  std::memcpy(&bits, &z, 4);
  if (z == 0) bits = 0;
  return uint64_t(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | ~uint32_t(id);
}

struct Candidate {
  uint64_t key, mass;
  int32_t id() const { return int32_t(~uint32_t(key)); }
  bool operator<(const Candidate& other) const { return key > other.key; }
};

// One row of logits, and what can be asked of it. Nothing sorts the vocabulary.
class Distribution {
 public:
  // False if the row cannot be drawn from. `top_k` sizes the buckets that `floor_of_top` uses.
  bool open(const Primitives& isa, const float* logits, int size, float temperature, int top_k) {
    isa_ = &isa, size_ = size, z = logits;
    if (temperature != 0 && temperature != 1) {
      float* scaled = scaled_.hold(size);
      isa.divide(logits, temperature, size, scaled);
      z = scaled;
    }
    peaks_.resize(std::max(kMinBuckets, parts_of(2 * top_k, kBlock) * kBlock));
    const bool usable = isa.peaks(z, size, peaks_.data(), int(peaks_.size()));
    peak = *std::max_element(peaks_.begin(), peaks_.end()) + 0.f;
    return usable && peak > -INFINITY;
  }

  // No id of the top k is below this: k buckets hold an id at least as high.
  float floor_of_top(int k) {
    std::nth_element(peaks_.begin(), peaks_.begin() + k - 1, peaks_.end(), std::greater<>());
    return peaks_[k - 1];
  }

  uint64_t total_mass() {
    uint64_t total = 0;
    chunks_.clear();
    for (int i = 0; i < size_; i += kMassChunk) {
      chunks_.push_back(total);
      total += isa_->mass(z + i, std::min(kMassChunk, size_ - i), peak);
    }
    return total;
  }

  // The id at a point of the mass that `total_mass` summed.
  int32_t id_at(uint64_t point) {
    const auto chunk = std::upper_bound(chunks_.begin(), chunks_.end(), point) - 1;
    const int first = int(chunk - chunks_.begin()) * kMassChunk;
    float weights[kMassChunk];
    isa_->exp_below(z + first, std::min(kMassChunk, size_ - first), peak, weights);
    int i = 0;
    for (uint64_t below = *chunk; (below += mass_of(weights[i])) <= point;) ++i;
    return first + i;
  }

  // The ids with z >= floor, ascending.
  std::vector<Candidate>& candidates(float floor) {
    int32_t* ids = ids_.hold<int32_t>(size_);
    const int count = isa_->at_least(z, size_, floor, ids);
    float* weights = weights_.hold(count);
    for (int i = 0; i < count; ++i) weights[i] = z[ids[i]];
    isa_->exp_below(weights, count, peak, weights);
    candidates_.resize(count);
    for (int i = 0; i < count; ++i) candidates_[i] = {rank_key(z[ids[i]], ids[i]), mass_of(weights[i])};
    return candidates_;
  }

  // The ids that have any mass, ascending.
  std::vector<int32_t> support() {
    float* weights = weights_.hold(size_);
    int32_t* ids = ids_.hold<int32_t>(size_);
    isa_->exp_below(z, size_, peak, weights);
    return {ids, ids + isa_->at_least(weights, size_, 0x1p-40f, ids)};
  }

  const float* z;
  float peak;

 private:
  const Primitives* isa_;
  int size_;
  Scratch scaled_, ids_, weights_;
  std::vector<float> peaks_;
  std::vector<uint64_t> chunks_;  // The mass before each chunk.
  std::vector<Candidate> candidates_;
};

thread_local Distribution this_thread;

template <class Iterator>
uint64_t mass_between(Iterator begin, Iterator end) {
  uint64_t mass = 0;
  for (; begin != end; ++begin) mass += begin->mass;
  return mass;
}

template <class Test>
void remove_where(std::vector<Candidate>& candidates, const Test& test) {
  candidates.erase(std::remove_if(candidates.begin(), candidates.end(), test), candidates.end());
}

// The ids that the filters keep, ascending.
std::vector<Candidate>& survivors(Distribution& row, const Draw& draw, int size, int top_k) {
  const float least = draw.min_p > 0x1p-60 ? float(logarithm(draw.min_p)) : kNoMassBelow;
  float floor = row.peak + (std::max(least, kNoMassBelow) - kSlack);
  if (top_k) floor = std::max(floor, row.floor_of_top(top_k));
  uint64_t total = 0;
  if (draw.top_p < 1 && (draw.sglang || (!top_k && draw.min_p == 0))) {
    total = row.total_mass();
    // Ids below this hold less than 1 - p between them, so none of them stays.
    floor = std::max(floor, row.peak + (float(log_mass(total) + logarithm((1 - draw.top_p) / size)) - kSlack));
  }
  std::vector<Candidate>& kept = row.candidates(floor);
  remove_where(kept, [&](const Candidate& c) { return c.mass == 0 || row.z[c.id()] - row.peak < least; });
  if (!top_k && draw.top_p == 1) return kept;

  thread_local std::vector<Candidate> ranked;
  ranked = kept;
  auto begin = ranked.begin(), end = ranked.end();
  uint64_t last_key = 0;
  if (top_k && top_k < end - begin) {
    std::nth_element(begin, begin + top_k - 1, end);
    end = begin + top_k;
    last_key = end[-1].key;
  }
  if (draw.top_p < 1) {
    if (!total) total = mass_between(begin, end);
    const Wide bound = Wide(std::max<uint64_t>(1, uint64_t(draw.top_p * 0x1p62))) * total + (draw.sglang != 0);
    for (uint64_t above = 0; begin < end;) {  // Those before `begin` stay, and those from `end` go.
      const auto middle = begin + (end - begin) / 2;
      std::nth_element(begin, middle, end);
      const uint64_t above_middle = above + mass_between(begin, middle);
      if (Wide(above_middle) << 62 < bound) above = above_middle + middle->mass, last_key = middle->key, begin = middle + 1;
      else end = middle;
    }
  }
  remove_where(kept, [&](const Candidate& c) { return c.key < last_key; });
  return kept;
}

void sample_row(const Primitives& isa, const float* logits, int size, const Draw& draw, Drawn& out) {
  Distribution& row = this_thread;
  const int top_k = draw.temperature == 0 ? 1 : draw.top_k < size ? draw.top_k : 0;
  if (!(out.ok = row.open(isa, logits, size, draw.temperature, top_k))) return;
  const bool filtered = top_k || draw.top_p < 1 || draw.min_p > 0;
  bool possible = true;
  out.peak = row.peak;
  out.token = draw.forced;
  if (filtered) {
    const std::vector<Candidate>& kept = survivors(row, draw, size, top_k);
    const uint64_t total = mass_between(kept.begin(), kept.end());
    out.log_total = log_mass(total);
    if (draw.forced < 0) {
      auto chosen = kept.begin();
      for (uint64_t point = random_point(draw, total); point >= chosen->mass; ++chosen) point -= chosen->mass;
      out.token = chosen->id();
    } else {
      possible = std::any_of(kept.begin(), kept.end(), [&](const Candidate& c) { return c.id() == draw.forced; });
    }
    if (draw.want_mask) {
      out.mask.resize(kept.size());
      std::transform(kept.begin(), kept.end(), out.mask.begin(), [](const Candidate& c) { return c.id(); });
    }
  } else {
    const uint64_t total = row.total_mass();
    out.log_total = log_mass(total);
    if (draw.forced < 0) out.token = row.id_at(random_point(draw, total));
    if (draw.want_mask) out.mask = row.support();
  }
  out.mask_logprobs.resize(out.mask.size());
  std::transform(out.mask.begin(), out.mask.end(), out.mask_logprobs.begin(),
                 [z = row.z, peak = row.peak, log_total = out.log_total](int32_t id) {
                   return logprob_of(z[id], peak, log_total) + 0.f;
                 });
  out.logprob = possible ? logprob_of(row.z[out.token], row.peak, out.log_total) + 0.f : -INFINITY;
}

void check_width(Rows logits) {
  require(logits.width > 0 && logits.width < kMaxVocabulary, "the vocabulary's size is out of range");
}

// visit(row's index, its logits over its temperature, their peak, the logarithm of their mass, its columns)
template <class Visit>
void each_scored_row(Context& context, const Scored& scored, Rows y, const Visit& visit) {
  const Rows& logits = scored.logits;
  check_width(logits);
  require(y.count == logits.count && y.width == scored.count, "the logprobs have the wrong shape");
  for (size_t i = 0; i < size_t(y.count) * y.width; ++i) {
    require(scored.columns[i] >= 0 && scored.columns[i] < logits.width, "there is no such column");
  }
  context.each_row(Dtype::kFloat32, logits.count, logits.width, [&](int index) {
    Distribution& row = this_thread;
    const bool usable = row.open(context.isa, logits.row(index), logits.width, scored.temperatures[index], 0);
    visit(index, row.z, row.peak, usable ? log_mass(row.total_mass()) : NAN, scored.columns + size_t(index) * y.width);
  });
}

}  // namespace

std::vector<Drawn> sample(Context& context, Rows logits, const std::vector<Draw>& draws) {
  check_width(logits);
  for (const Draw& draw : draws) {
    require(draw.row >= 0 && draw.row < logits.count, "a draw names a row that is not there");
    require(draw.forced < logits.width, "a forced id is out of vocabulary");
    require((draw.temperature == 0 || (std::isnormal(draw.temperature) && draw.temperature > 0)) &&
                draw.top_k >= 0 && draw.top_p > 0 && draw.top_p <= 1 && draw.min_p >= 0 && draw.min_p <= 1,
            "a sampling setting is out of range");
  }
  std::vector<Drawn> results(draws.size());
  context.run(Dtype::kFloat32, int(draws.size()), [&](int i) {
    sample_row(context.isa, logits.row(draws[i].row), logits.width, draws[i], results[i]);
  });
  return results;
}

void log_softmax(Context& context, Rows logits, Rows y) {
  check_width(logits);
  require(y.count == logits.count && y.width == logits.width, "the output has the wrong shape");
  context.each_row(Dtype::kFloat32, logits.count, logits.width, [&](int index) {
    Distribution& row = this_thread;
    const double log_total = row.open(context.isa, logits.row(index), logits.width, 1, 0) ? log_mass(row.total_mass()) : NAN;
    const float *z = row.z, peak = row.peak;
    float* out = y.row(index);
    for (int i = 0; i < logits.width; ++i) out[i] = logprob_of(z[i], peak, log_total) + 0.f;
  });
}

void logprobs(Context& context, const Scored& scored, Rows y, float* entropy) {
  each_scored_row(context, scored, y, [&](int row, const float* z, float peak, double log_total, const int64_t* columns) {
    for (int i = 0; i < y.width; ++i) y.row(row)[i] = logprob_of(z[columns[i]], peak, log_total) + 0.f;
    entropy[row] = context.gradients.entropy(z, scored.logits.width, peak, float(log_total));
  });
}

void logit_gradient(Context& context, const Scored& scored, Rows d_y, const float* d_entropy, Rows d_logits) {
  const int width = scored.logits.width;
  require(d_logits.count == scored.logits.count && d_logits.width == width, "the output has the wrong shape");
  each_scored_row(context, scored, d_y, [&](int row, const float* z, float peak, double log_total, const int64_t* columns) {
    const float temperature = scored.temperatures[row], slope = d_entropy ? -d_entropy[row] / temperature : 0;
    float constant = slope == 0 ? 0 : slope * context.gradients.entropy(z, width, peak, float(log_total));
    for (int i = 0; i < d_y.width; ++i) constant -= d_y.row(row)[i] / temperature;
    context.gradients.weigh_probabilities(z, width, peak, float(log_total), constant, slope, d_logits.row(row));
    for (int i = 0; i < d_y.width; ++i) d_logits.row(row)[columns[i]] += d_y.row(row)[i] / temperature;
  });
}

void top_ids(Context& context, Rows values, int k, int32_t* ids) {
  check_width(values);
  require(k >= 0 && k <= values.width, "k is out of range");
  if (k == 0) return;
  std::atomic<bool> usable{true};
  context.each_row(Dtype::kFloat32, values.count, values.width, [&](int index) {
    Distribution& row = this_thread;
    if (!row.open(context.isa, values.row(index), values.width, 1, k)) return void(usable = false);
    std::vector<Candidate>& best = row.candidates(row.floor_of_top(k));
    std::partial_sort(best.begin(), best.begin() + k, best.end());
    for (int i = 0; i < k; ++i) ids[size_t(index) * k + i] = best[i].id();
  });
  require(usable, "a row holds a NaN or +inf, or nothing finite");
}

}  // namespace trueroll
