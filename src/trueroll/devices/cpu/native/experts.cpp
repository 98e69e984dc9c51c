#include "experts.h"

#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>

namespace trueroll {
namespace {

// Returns all indices, led by those of the `count` largest values. Ties go to the lower index.
int32_t* ranked(const float* values, int n, int count) {
  thread_local Scratch scratch;
  int32_t* order = scratch.hold<int32_t>(n);
  std::iota(order, order + n, 0);
  std::nth_element(order, order + count - 1, order + n,
                   [&](int a, int b) { return values[a] != values[b] ? values[a] > values[b] : a < b; });
  return order;
}

// Rules out the experts of all but the best groups. A group is as good as the sum of its best two.
void limit_to_groups(const Router& router, float* merits, int experts, float* totals) {
  const int size = experts / router.groups;
  for (int group = 0; group < router.groups; ++group) {
    float best[2] = {};
    std::partial_sort_copy(merits + group * size, merits + (group + 1) * size, best, best + 2, std::greater());
    totals[group] = best[0] + best[1];
  }
  const int32_t* order = ranked(totals, router.groups, router.groups_per_token);
  for (int i = router.groups_per_token; i < router.groups; ++i) std::fill_n(merits + order[i] * size, size, -INFINITY);
}

void route_token(const Primitives& isa, const Router& router, const float* logits, int n, int32_t* ids, float* weights) {
  thread_local Scratch scratch;
  float *scores = scratch.hold(3 * size_t(n)), *merits = scores + n, *terms = merits + n;
  const int k = router.per_token;
  if (router.sigmoid) {
    sigmoid(isa, logits, n, scores);
    for (int i = 0; i < n; ++i) merits[i] = router.bias.empty() ? scores[i] : scores[i] + router.bias[i];
  } else {
    isa.exp_below(logits, n, *std::max_element(logits, logits + n), scores);
    std::copy_n(logits, n, merits);
  }
  if (!isa.finite(merits, n)) {
    std::iota(ids, ids + k, 0);
    std::fill_n(weights, k, NAN);
    return;
  }
  if (router.groups_per_token < router.groups) limit_to_groups(router, merits, n, terms);
  std::copy_n(ranked(merits, n, k), k, ids);
  std::sort(ids, ids + k);

  float total = 1;
  if (router.renormalize) {
    std::fill_n(terms, n, 0.f);
    for (int i = 0; i < k; ++i) terms[ids[i]] = scores[ids[i]];
    total = tree_sum(terms, n) + 1e-20f;
  } else if (!router.sigmoid) {
    std::copy_n(scores, n, terms);
    total = tree_sum(terms, n);
  }
  for (int i = 0; i < k; ++i) weights[i] = scores[ids[i]] / total * router.scaling;
}

}  // namespace

Routes route(Context& context, Dtype dtype, const Router& router, Rows logits) {
  const int k = router.per_token, experts = logits.width;
  require(k > 0 && k <= experts, "a token needs at least one expert, and at most all");
  require(router.groups_per_token > 0 && router.groups_per_token <= router.groups && experts % router.groups == 0,
          "the groups do not fit the experts");
  require(router.bias.empty() || int(router.bias.size()) == experts, "the router's bias has the wrong size");
  const size_t choices = size_t(logits.count) * k;
  Routes routes{k, std::vector<int32_t>(choices), std::vector<float>(choices)};
  context.each_row(dtype, logits.count, experts * 8, [&](int row) {
    route_token(context.isa, router, logits.row(row), experts, &routes.ids[size_t(row) * k], &routes.weights[size_t(row) * k]);
  });
  return routes;
}

void mix(Context& context, const Operand& x, const Routes& routes, const std::vector<Expert>& experts, Rows y,
         const Matrix* next) {
  const int k = routes.per_token, choices = int(routes.ids.size());
  require(k > 0 && routes.ids.size() < 1 << 30 && routes.ids.size() == size_t(x.rows) * k &&
              routes.weights.size() == routes.ids.size(),
          "the routes do not fit the input");
  require(y.count == x.rows && y.width == x.width, "the output has the wrong shape");
  if (choices == 0) return;

  // A counting sort: choice i of the batch becomes row places[i].
  std::vector<int> counts(experts.size()), places(choices);
  for (int i = 0; i < choices; ++i) {
    require(routes.ids[i] >= 0 && size_t(routes.ids[i]) < experts.size(), "there is no such expert");
    require(i % k == 0 || routes.ids[i - 1] < routes.ids[i], "a token's experts must be in the order of their ids");
    places[i] = counts[routes.ids[i]]++;
  }
  std::vector<Group> gate_up, down;
  for (int id = 0, first = 0; id < int(experts.size()); first += counts[id++]) {
    require(experts[id].gate_up && experts[id].down, "an expert lacks a matrix");
    gate_up.push_back({experts[id].gate_up.get(), first, counts[id]});
    down.push_back({experts[id].down.get(), first, counts[id]});
  }
  std::vector<int> tokens(choices);
  for (int i = 0; i < choices; ++i) tokens[places[i] += gate_up[routes.ids[i]].first] = i / k;

  thread_local struct {
    Operand sorted, gated;
    Scratch outputs;
  } local;
  Operand& sorted = local.sorted;
  sorted.shape(context.isa, x.dtype, choices, x.width);
  context.each_row(x.dtype, choices, x.width / 4, [&](int row) {
    for (int block = 0; block < x.blocks; ++block) std::memcpy(sorted.at(row, block), x.at(tokens[row], block), x.row_bytes);
  });
  const Rows outputs{local.outputs.hold(size_t(choices) * y.width), choices, y.width};
  gated_linear(context, sorted, gate_up, Activation::kSilu, local.gated);
  linear(context, local.gated, down, false, outputs, next);
  context.each_row(x.dtype, y.count, y.width, [&](int token) {
    std::fill_n(y.row(token), y.width, 0.f);
    for (int i = token * k; i < (token + 1) * k; ++i) {
      context.isa.add_scaled(outputs.row(places[i]), routes.weights[i], y.width, y.row(token));
    }
  });
}

}  // namespace trueroll
