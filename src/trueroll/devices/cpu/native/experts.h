// A mixture of experts, as reference/experts.py defines it.
//
// A batch's tokens are sorted by expert, so that all experts' products are one pass over their weights. A row's bits
// do not depend on its neighbours, and a token adds its experts' outputs in the order of their ids.
#pragma once
#include "linear.h"

namespace trueroll {

struct Router {
  int per_token;
  bool renormalize, sigmoid;
  int groups, groups_per_token;
  float scaling;
  std::vector<float> bias;  // Empty: none.
};

// [token][per_token]: each token's experts, in the order of their ids, and their weights.
struct Routes {
  int per_token;
  std::vector<int32_t> ids;
  std::vector<float> weights;
};

struct Expert {
  std::shared_ptr<Matrix> gate_up, down;
};

// A row with a logit that is not finite gets the first experts, and weights of NaN.
Routes route(Context&, Dtype, const Router&, Rows logits);
void mix(Context&, const Operand& x, const Routes&, const std::vector<Expert>&, Rows y, const Matrix* next = nullptr);

}  // namespace trueroll
