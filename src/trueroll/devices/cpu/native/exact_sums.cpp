// Arithmetic 2. Every long sum is a sum of integers whose magnitudes add up to at most 2^24, so its order is free.
// All else is single float32 operations in the order of reference/exact_sums.py, with denormals kept.
//
// Nothing here may instantiate a library template: the linker could pick this file's copy, with its wider
// instructions, for every caller.
#include "exact_sums.h"

#include "lanes.h"

namespace trueroll {
namespace {

constexpr float kRadius = 4064, kLevels = 511, kTiny = 0x1p-40f, kNothing = -0x1p30f, kNaN = __builtin_nanf("");
constexpr float kShifter = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
constexpr uint32_t kShifterBits = 0x4b400000u;
constexpr int kSegment = kSegmentPages * kExactPage;
constexpr int kPanelVectors = kPanel / kWidth;

INLINE int least(int a, int b) { return a < b ? a : b; }
INLINE int greatest(int a, int b) { return a > b ? a : b; }
INLINE Bits greatest(Bits a, Bits b) { return a > b ? a : b; }
INLINE float as_float(uint32_t bits) { return read<float>(&bits); }
INLINE uint32_t as_bits(float x) { return read<uint32_t>(&x); }
INLINE Vec as_floats(Bits integers) { return __builtin_convertvector(Ints(integers), Vec); }

// ---- Rounding ----

// The integer nearest to the unrounded product.
INLINE Bits nearest(Vec x, Vec factor) { return Bits(fused(x, factor, splat(kShifter))) - kShifterBits; }

// Past 2048 float16 has only even integers, and a tie goes to the multiple of four.
INLINE Bits in_float16(Bits x) { return x + 2048u > 4096u ? (x + (x >> 1 & 1u)) & ~1u : x; }

INLINE Bits as_word(Bits low, Bits high) { return (low & 0xffffu) | high << 16; }

// The largest magnitude, at least kTiny. Compared as integers, a NaN is larger than all else.
INLINE float top_of(const float* x, int n) {
  Bits top = Bits(splat(kTiny));
  for (int i = 0; i < n; i += kWidth) top = greatest(top, Bits(magnitude(load(x + i, n - i))));
  return as_float(largest_lane(top));
}

// The Euclidean length, or NaN if a value is not finite.
INLINE float length(const float* x, int n) {
  const float top = top_of(x, n);
  if (!(top < kInfinity)) return kNaN;
  const Vec factor = splat(2048.f / top);
  uint64_t total = 0;
  for (int start = 0; start < n; start += 512) {  // 512 squares fit 32 bits.
    Bits squares{};
    for (int i = start; i < least(n, start + 512); i += kWidth) {
      const Bits integers = nearest(load(x + i, n - i), factor);
      squares += integers * integers;
    }
    total += lane_sum(squares);
  }
  const float root = __builtin_sqrtf(float(int64_t(total)));
  return (root > 2048.f ? root : 2048.f) * (top * (1.f / 2048));
}

// Writes whole groups of x's integers, where `size` bounds x's length. Returns their step.
INLINE float to_words(const float* x, int n, float size, uint32_t* words) {
  const Vec factor = splat(kRadius / size);
  const Bits keep = Bits{} - uint32_t(size == size);
  for (int group = 0; group < n; group += kGroup) {
    UNROLL for (int lane = 0; lane < kGroupWords; lane += kWidth, words += kWidth) {
      const int low = group + lane, high = low + kGroupWords;
      write(words, keep & as_word(in_float16(nearest(load(x + low, n - low), factor)),
                                  in_float16(nearest(load(x + high, n - high), factor))));
    }
  }
  return size * float(1.0 / kRadius);
}

// What Winograd's product (see `add_group`) adds to a sum on account of this one factor.
INLINE uint32_t cross_term(const uint32_t* words, int groups) {
  const int16_t* halves = reinterpret_cast<const int16_t*>(words);
  int32_t sum = 0;
  for (int group = 0; group < groups; ++group, halves += kGroup) {
    for (int i = 0; i < kGroup / 2; ++i) sum += halves[i] * halves[i + kGroup / 2];
  }
  return uint32_t(sum);
}

void rms_norm(const float* x, const float* weight, int n, float eps, float* y) {
  const float size = length(x, n), scale = 1.f / __builtin_sqrtf(size * size / float(n) + eps);
  for (int i = 0; i < n; i += kWidth) store(y + i, n - i, load(x + i, n - i) * scale * load(weight + i, n - i));
}

INLINE void to_block(const float* x, int n, float size, InputBlock& block) {
  block.step = to_words(x, n, size, block.words);
  if (kWinograd) block.cross = cross_term(block.words, (n + kGroup - 1) / kGroup);
}

void to_operand(const float* x, int n, InputBlock* blocks, size_t stride) {
  // A length ends in a chain of slow scalar steps, so the next one is begun before this one is used.
  float size = length(x, least(n, kExactBlock));
  for (; n > kExactBlock; n -= kExactBlock, x += kExactBlock, blocks += stride) {
    const float* next = x + kExactBlock;
    const float next_size = n >= 2 * kExactBlock ? length(next, kExactBlock) : length(next, n - kExactBlock);
    to_block(x, kExactBlock, size, *blocks);
    size = next_size;
  }
  to_block(x, n, size, *blocks);
}

void round_weights(const float* x, int n, float* y, const Panel* panel, int column) {
  float size = 0;
  for (int i = 0; i < n; i += kExactBlock) {
    const float own = length(x + i, least(n - i, kExactBlock));
    if (own > size || own != own) size = own;
  }
  for (int block = 0; n > 0; ++block, x += kExactBlock, n -= kExactBlock) {
    uint32_t words[kBlockGroups * kGroupWords];
    const int count = least(n, kExactBlock), groups = (count + kGroup - 1) / kGroup;
    const float step = to_words(x, count, size, words);
    for (int word = 0; y && word < groups * kGroupWords; word += kWidth) {
      const Ints both = read<Ints>(words + word);
      const int low = word / kGroupWords * kGroup + word % kGroupWords, high = low + kGroupWords;
      store(y + block * kExactBlock + low, count - low, as_floats(Bits(Ints(Bits(both) << 16) >> 16)) * step);
      store(y + block * kExactBlock + high, count - high, as_floats(Bits(both >> 16)) * step);
    }
    if (!panel) continue;
    uint32_t* to = panel->row(block * kBlockGroups * kGroupWords) + column;
    const size_t stride = panel->plane;
    for (int row = 0; row < groups * kGroupWords / kPlanes; ++row, to += kPanel) {
      UNROLL for (int plane = 0; plane < kPlanes; ++plane) to[plane * stride] = words[row * kPlanes + plane];
    }
    panel->steps[column] = as_bits(step);
    panel->cross(block)[column] = cross_term(words, groups);
  }
}

// ---- The tile ----

// The rows of a panel from some group on: of a matrix, in planes; or of a KV page, side by side.
struct PlaneRows {
  INLINE const uint32_t* row(int word) const { return words + word % kPlanes * plane + word / kPlanes * kPanel; }
  static constexpr int kGroupStride = kPlaneGroup;
  const uint32_t* words;
  size_t plane;
};

struct PageRows {
  INLINE const uint32_t* row(int word) const { return words + word * kPanel; }
  static constexpr int kGroupStride = kGroupWords * kPanel;
  const uint32_t* words;
};

// Advances R x V sums over one group. Row r of x starts at x + r * kRowWords.
//
// Winograd's form takes words i and i + 8 at once: (x[i] + w[i + 8]) . (x[i + 8] + w[i]) is the two wanted products
// plus x[i] . x[i + 8] and w[i] . w[i + 8], the cross terms, which the caller subtracts. It is as many instructions,
// but only a quarter of them multiply, and additions run on more of a core's pipes.
template <bool kByWinograd, int kRowWords, int R, int V, class PanelRows>
INLINE void add_group(PairSums (&sums)[R][V], const uint32_t* x, PanelRows w) {
  asm("" : "+r"(x), "+r"(w.words));  // A few bases with fixed offsets, not a pointer per load.
  auto input = [&](int r, int word) { return Bits{} + x[r * kRowWords + word]; };
  auto weight = [&](int v, int word) { return read<Bits>(w.row(word) + v * kWidth); };
  if constexpr (kByWinograd) {
    UNROLL for (int i = 0; i < kGroupWords / 2; ++i) {
      Bits first[V], second[V];
      UNROLL for (int v = 0; v < V; ++v) first[v] = weight(v, i), second[v] = weight(v, i + 8);
      UNROLL for (int r = 0; r < R; ++r) {
        const Bits a = input(r, i), b = input(r, i + 8);
        UNROLL for (int v = 0; v < V; ++v) add_pairs(sums[r][v], halves_plus(a, second[v]), halves_plus(b, first[v]));
      }
    }
  } else {
    UNROLL_PAIRS for (int turn = 0; turn < kGroupWords / kPlanes; ++turn) {
      UNROLL for (int i = 0; i < kPlanes; ++i) {
        Bits weights[V];
        UNROLL for (int v = 0; v < V; ++v) weights[v] = weight(v, i);
        UNROLL for (int r = 0; r < R; ++r) {
          const Bits a = input(r, i);
          UNROLL for (int v = 0; v < V; ++v) add_pairs(sums[r][v], a, weights[v]);
        }
      }
      x += kPlanes, w.words = w.row(kPlanes);
    }
  }
}

// As many of a panel's vectors as the registers hold for this many rows.
constexpr int vectors_for(int rows) {
  int vectors = kPanelVectors;
  while (vectors > 2 && rows * vectors > kPairSums - 2) vectors /= 2;
  return vectors;
}

// Brings four streams of memory into the cache, a few lines at each call of `some`. Longer bursts would stall.
struct Prefetcher {
  Prefetcher(const uint32_t* start, size_t stream_stride, int stream_words, int calls)
      : at(reinterpret_cast<uintptr_t>(start)), end(at + stream_words * 4), stride(stream_stride * 4),
        step((stream_words * 4 / kLine + calls - 1) / calls * kLine) {}

  INLINE void some() {
    for (const uintptr_t stop = at + step < end ? at + step : end; at < stop; at += kLine) {
      UNROLL for (int s = 0; s < kPlanes; ++s) __builtin_prefetch(reinterpret_cast<void*>(at + s * stride));
    }
  }

  uintptr_t at, end;
  size_t stride, step;
};

// The sums of R rows of x with each column of a panel, over some groups: finish(row, first column, vector of sums).
template <bool kByWinograd, int kRowWords, int R, class PanelRows, class Finish>
INLINE void tile(const uint32_t* x, PanelRows panel, int groups, Prefetcher& ahead, const Finish& finish) {
  constexpr int V = kByWinograd ? 2 : vectors_for(R);
  for (size_t column = 0; column < kPanel; column += V * kWidth) {
    asm("" : "+r"(column));  // Not unrolled: the hot loops together must fit the cache of decoded instructions.
    PairSums sums[R][V] = {};
    PanelRows w = panel;
    w.words += column;
    int group = 0;
    do {
      ahead.some();
      add_group<kByWinograd, kRowWords>(sums, x + group * kGroupWords, w);
      w.words += w.kGroupStride;
    } while (++group < groups);
    asm volatile("" ::: "memory");  // What follows must not be loaded early: it would take a sum's register.
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < V; ++v) finish(r, column + v * kWidth, total_of(sums[r][v]));
    }
  }
}

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls visit(Count<rows of the tile>, first row) over `rows` rows, in the fewest tiles, evenly filled.
template <int kMost, class Visit>
INLINE void each_tile(int rows, const Visit& visit) {
  for (int first = 0, left = (rows + kMost - 1) / kMost; left > 0; --left) {
    const int count = rows - first >= left * kMost ? kMost : (rows - first + left - 1) / left;
    auto run = [&](auto self, auto size) {
      if constexpr (size.value > 1) {
        if (count < size.value) return self(self, Count<size.value - 1>{});
      }
      visit(size, first);
    };
    run(run, Count<kMost>{});
    first += count;
  }
}

// How often those tiles call `some` between them, for each group.
template <bool kByWinograd, int kMost>
INLINE int passes(int rows) {
  const int tiles = (rows + kMost - 1) / kMost;
  return tiles * (kPanelVectors / (kByWinograd ? 2 : vectors_for(rows / tiles)));
}

// ---- Matmul ----

constexpr int kStreamingRows = 2;

// out += x . w * x's step, for R rows of one block.
template <bool kByWinograd, int R>
NOINLINE void multiply_tile(const InputBlock* x, PlaneRows w, const uint32_t* cross, int groups, Prefetcher& ahead,
                            float* __restrict out) {
  tile<kByWinograd, sizeof(InputBlock) / 4, R>(x->words, w, groups, ahead, [&](int r, size_t column, Bits sums) {
    if (kByWinograd) sums = sums - x[r].cross - read<Bits>(cross + column);
    float* y = out + r * kPanel + column;
    write(y, fused(as_floats(sums), splat(x[r].step), read<Vec>(y)));
  });
}

// Block by block, so that a block of weights stays in L1 while every row passes over it.
template <bool kByWinograd>
void multiply_by(const BandProduct& p) {
  constexpr int kRows = kByWinograd ? 4 : kTileRows;
  const Panel& panel = p.panel;
  const int blocks = (panel.groups + kBlockGroups - 1) / kBlockGroups;
  const int calls = passes<kByWinograd, kRows>(p.rows);
  const uint32_t* const scalars_end = p.next.cross(kByWinograd ? (p.next.groups + kBlockGroups - 1) / kBlockGroups : 0);
  for (const uint32_t* line = p.next.steps; line < scalars_end; line += kLine / 4) __builtin_prefetch(line, 0, 2);

  for (int i = 0; i < p.rows * kPanel; i += kWidth) write(p.out + i, Vec{});
  for (int block = 0; block < blocks; ++block) {
    const int groups = least(kBlockGroups, panel.groups - block * kBlockGroups);
    const PlaneRows w{panel.row(block * kBlockGroups * kGroupWords), panel.plane};
    // The next block is fetched meanwhile. But with few rows the memory sets the pace, and the CPU's own prefetching
    // is the faster.
    const bool last = block + 1 == blocks;
    const Panel& after = last ? p.next : panel;
    const int groups_left = last ? p.next.groups : panel.groups - (block + 1) * kBlockGroups;
    const int words = p.rows <= kStreamingRows ? 0 : least(kBlockGroups, groups_left) * kPlaneGroup;
    Prefetcher ahead(last ? p.next.words : w.words + groups * kPlaneGroup, after.plane, words, groups * calls);
    each_tile<kRows>(p.rows, [&](auto rows, int first) {
      multiply_tile<kByWinograd, rows.value>(p.x + block * p.x_stride + first, w, panel.cross(block), groups, ahead,
                                             p.out + first * kPanel);
    });
  }
  for (float* row = p.out; row < p.out + p.rows * kPanel; row += kPanel) {
    UNROLL for (int i = 0; i < kPanel; i += kWidth) write(row + i, read<Vec>(row + i) * read<Vec>(panel.steps + i));
  }
}

void multiply(const BandProduct& p) {
  if constexpr (kWinograd) {
    if (p.rows > kTileRows) return multiply_by<true>(p);
  }
  multiply_by<false>(p);
}

// ---- Attention ----

// 2^x for x <= 0, exact at integers. A NaN stays one.
INLINE Vec exp2_negative(Vec x) {
  const Vec shifter = splat(kShifter + 128);  // The low bits become the exponent of 2^(n + 1), so p is halved.
  const Vec shifted = x + shifter, f = x - (shifted - shifter);
  const Vec p = fused(fused(fused(splat(0.05500893f / 2), f, splat(0.24221096f / 2)), f, splat(0.69328293f / 2)), f, splat(0.5f));
  return x < -40.f ? Vec{} : p * Vec(Bits(shifted) << 23);
}

void store_kv(const float* key, const float* value, int dim, uint32_t* page, int slot) {
  const PageLayout layout(dim);
  // A masked slot must add exactly nothing, so no value's step may be NaN. The key carries the fault instead, to the
  // queries that really see it.
  const float top = top_of(value, dim);
  const bool sound = top < kInfinity;
  uint32_t words[kMaxHeadDim / 2];
  page[layout.key_steps + slot] = as_bits(to_words(key, dim, sound ? length(key, dim) : kNaN, words));
  uint32_t* column = page + slot / kPanel * layout.key_panel + slot % kPanel;
  for (int word = 0; word < layout.groups * kGroupWords; ++word) column[word * kPanel] = words[word];

  page[layout.value_steps + slot] = as_bits(sound ? top * float(1.0 / kLevels) : 0.f);
  uint32_t* row = page + layout.values + (slot / kGroup * kGroupWords + slot % kGroupWords) * kPanel;
  const bool high = slot / kGroupWords % 2;
  for (int i = 0; i < dim; i += kWidth) {
    uint32_t* to = row + i / kPanel * PageLayout::kValuePanel + i % kPanel;
    const Bits integers = sound ? nearest(load(value + i, dim - i), splat(kLevels / top)) : Bits{}, old = read<Bits>(to);
    write(to, high ? as_word(old, integers) : as_word(integers, old >> 16));
  }
}

INLINE void clear(RunningSoftmax& softmax, int row, int dim) {
  softmax.peak[row] = kNothing, softmax.mass[row] = 0;
  for (int i = 0; i < PageLayout(dim).groups * kGroup; i += kWidth) write(softmax.out[row] + i, Vec{});
}

void set_query(const float* query, int dim, float scale, int first, int end, Queries& q, int row) {
  q.first[row] = first, q.end[row] = end;
  q.steps[row] = to_words(query, dim, length(query, dim), q.words[row]) * scale;
  clear(q.segment, row, dim);
  if (end > kSegment) clear(q.total, row, dim);
}

// Adds a row's segment to its total, and starts a new one. An empty segment changes nothing.
INLINE void join_segment(Queries& q, int row, int dim) {
  RunningSoftmax &segment = q.segment, &total = q.total;
  const float peak = total.peak[row] > segment.peak[row] ? total.peak[row] : segment.peak[row];
  const Vec old = exp2_negative(splat(total.peak[row] - peak)), own = exp2_negative(splat(segment.peak[row] - peak));
  total.peak[row] = peak;
  total.mass[row] = fused(splat(segment.mass[row]), own, total.mass[row] * old)[0];
  for (int i = 0; i < dim; i += kWidth) {
    write(total.out[row] + i, fused(read<Vec>(segment.out[row] + i), own, read<Vec>(total.out[row] + i) * old));
  }
  clear(segment, row, dim);
}

void get_output(Queries& q, int row, int dim, float* y) {
  const bool several = q.end[row] > kSegment;  // A lone segment is its own total.
  if (several) join_segment(q, row, dim);
  const RunningSoftmax& total = several ? q.total : q.segment;
  const float scale = 0x1p22f / total.mass[row];
  for (int i = 0; i < dim; i += kWidth) store(y + i, dim - i, read<Vec>(total.out[row] + i) * scale);
}

// One page's work for some rows. Scalars stand in arrays by row, so that a vector serves several rows.
struct PageWork {
  alignas(kLine) float scores[kMaxQueries][kExactPage];  // And then, in their place, weight x the value's step.
  alignas(kLine) uint32_t weights[kMaxQueries][kExactPage / 2];
  alignas(kLine) float peak[kMaxQueries], shrink[kMaxQueries], top[kMaxQueries], factor[kMaxQueries];
  alignas(kLine) uint32_t units[kMaxQueries];
};

template <int R>
NOINLINE void score_tile(const uint32_t* queries, const float* steps, const uint32_t* keys, const uint32_t* key_steps,
                         int groups, Prefetcher& ahead, float* __restrict scores) {
  tile<false, sizeof(Queries::words[0]) / 4, R>(queries, PageRows{keys}, groups, ahead, [&](int r, size_t key, Bits sums) {
    write(scores + r * kExactPage + key, as_floats(sums) * read<Vec>(key_steps + key) * steps[r]);
  });
}

template <int R>
NOINLINE void value_tile(const PageWork& work, size_t first, const uint32_t* values, int groups, Prefetcher& ahead,
                         float* __restrict out) {
  tile<false, kExactPage / 2, R>(work.weights[first], PageRows{values}, groups, ahead, [&](int r, size_t column, Bits sums) {
    float* y = out + r * (sizeof(RunningSoftmax::out[0]) / 4) + column;
    write(y, fused(as_floats(sums), splat(work.top[first + r]), read<Vec>(y) * work.shrink[first + r]));
  });
}

// From the first kKeys scores of each row to its integer weights, their step (`top`) and the new peak and mass.
// Each stage runs over all rows before the next, as one row's stages wait for each other. A NaN score reaches `top`.
template <int kKeys>
INLINE void weigh(PageWork& work, int rows, const uint32_t* value_steps, float* peaks, float* masses) {
  for (int r = rows; r % kWidth; ++r) work.peak[r] = -kInfinity, work.units[r] = 0, work.top[r] = 1;  // No change.
  for (int r = 0; r < rows; ++r) {
    Vec best = read<Vec>(work.scores[r]);
    UNROLL for (int i = kWidth; i < kKeys; i += kWidth) best = larger(read<Vec>(work.scores[r] + i), best);
    work.peak[r] = __builtin_ceilf(largest_lane(best));
  }
  for (int r = 0; r < rows; r += kWidth) {
    const Vec old = read<Vec>(peaks + r), peak = larger(read<Vec>(work.peak + r), old);
    write(peaks + r, peak);
    write(work.shrink + r, exp2_negative(old - peak));
  }
  for (int r = 0; r < rows; ++r) {
    const Vec peak = splat(peaks[r]);
    Bits units{}, top = Bits(splat(0x1p-100f));
    UNROLL for (int i = 0; i < kKeys; i += kWidth) {
      const Vec weight = exp2_negative(read<Vec>(work.scores[r] + i) - peak), scaled = weight * read<Vec>(value_steps + i);
      units += Bits(fused(weight, splat(0x1p22f), splat(kShifter)));
      top = greatest(top, Bits(scaled));
      write(work.scores[r] + i, scaled);
    }
    work.units[r] = lane_sum(units) - kKeys * kShifterBits;
    work.top[r] = as_float(largest_lane(top));
  }
  for (int r = 0; r < rows; r += kWidth) {
    write(masses + r, fused(read<Vec>(masses + r), read<Vec>(work.shrink + r), as_floats(read<Bits>(work.units + r))));
    write(work.factor + r, kLevels / read<Vec>(work.top + r));
    write(work.top + r, read<Vec>(work.top + r) * float(1.0 / kLevels));
  }
  for (int r = 0; r < rows; ++r) {
    auto integers = [&](int key) { return Bits(fused(read<Vec>(work.scores[r] + key), splat(work.factor[r]), splat(kShifter))); };
    UNROLL for (int word = 0; word < kKeys / 2; word += kWidth) {
      const int low = word / kGroupWords * kGroup + word % kGroupWords;
      write(work.weights[r] + word, as_word(integers(low), integers(low + kGroupWords)));
    }
  }
}

void attend(Queries& q, int top, int rows, int dim, const uint32_t* page, int number, const uint32_t* next) {
  const PageLayout layout(dim);
  const int start = number * kExactPage;
  int seen = 0;
  for (int row = top; row < top + rows; ++row) {
    seen = greatest(seen, q.end[row] - start);
    if (number % kSegmentPages == 0 && number > 0 && q.end[row] > start) join_segment(q, row, dim);
  }
  const int key_groups = seen > kGroup ? 2 : 1;
  const int quarter = layout.words / kPlanes;
  Prefetcher ahead(next, quarter, quarter, 2 * key_groups * layout.groups * passes<false, kTileRows>(rows));
  PageWork work;
  for (int panel = 0; panel < key_groups; ++panel) {
    each_tile<kTileRows>(rows, [&](auto size, int first) {
      score_tile<size.value>(q.words[top + first], q.steps + top + first, page + panel * layout.key_panel,
                             page + layout.key_steps + panel * kPanel, layout.groups, ahead,
                             work.scores[first] + panel * kPanel);
    });
  }
  for (int r = 0; r < rows; ++r) {
    const int keys = key_groups * kGroup;
    for (int key = 0; key < least(keys, q.first[top + r] - start); ++key) work.scores[r][key] = -kInfinity;
    for (int key = greatest(0, q.end[top + r] - start); key < keys; ++key) work.scores[r][key] = -kInfinity;
  }
  float *peaks = q.segment.peak + top, *masses = q.segment.mass + top;
  if (key_groups == 2) weigh<kExactPage>(work, rows, page + layout.value_steps, peaks, masses);
  else weigh<kGroup>(work, rows, page + layout.value_steps, peaks, masses);
  for (int panel = 0; panel < layout.groups; ++panel) {
    each_tile<kTileRows>(rows, [&](auto size, int first) {
      value_tile<size.value>(work, first, page + layout.values + panel * PageLayout::kValuePanel, key_groups, ahead,
                             q.segment.out[top + first] + panel * kPanel);
    });
  }
}

}  // namespace

extern const ExactSums TABLE;
const ExactSums TABLE = {rms_norm, to_operand, round_weights, multiply, store_kv, set_query, attend, get_output};

}  // namespace trueroll
