// A forward pass as a list of kernel calls. Python builds it once; each step then runs it without the GIL.
#pragma once
#include <functional>

#include "attention.h"
#include "delta.h"
#include "experts.h"

namespace trueroll {

// What one run reads and writes.
struct Step {
  std::vector<int32_t> token_ids;
  const Batch& batch;
  Attention &full, &windowed;  // For the layers without a sliding window, and for those with one.
  std::vector<int32_t> slots;
  States& states;
  int32_t* routing;  // If not null: [token][routed_layers][per_token].
  int routed_layers, per_token;
  Rows result;
};

// Values live in numbered buffers: fp32 rows, and operands for matmuls. Shapes are checked as it runs.
class Program {
 public:
  using Weights = std::shared_ptr<Matrix>;

  Program(std::shared_ptr<Context>, Dtype);

  void embed(Weights table, int y);
  void rms_norm(int x, std::vector<float> norm, float eps, int y);
  void operand(int x, std::vector<float> norm, float eps, int y);  // An empty norm is none.
  void linear(int x, Weights w, bool add, int y);
  void gated_linear(int x, Weights w, Activation, int y);
  void attention(int qkv, AttentionLayer, bool outputs_only, int y);
  void gated_delta(int x, DeltaLayer, int y);
  void experts(int x, int logits, Router, std::vector<Expert>, int y);
  void columns(int x, std::vector<int> indices, int y);
  void concat(std::vector<int> parts, int y);
  void scale(int x, float factor, int y);
  void add(int a, int b, int y);
  void gate(int x, int gates, int y);
  void keep_outputs(int x);
  void finish(int x);

  Context& context() const { return *context_; }
  void run(Step&);

 private:
  struct Buffer {
    Scratch storage;
    Rows rows;
  };

  template <class Call>
  void append(const std::vector<int>& inputs, int y, Call);
  Rows reshape(int buffer, int count, int width);
  Rows& rows(int buffer) { return buffers_[buffer].rows; }
  const Matrix* product(size_t index) const;

  std::shared_ptr<Context> context_;
  Dtype dtype_;
  std::vector<std::function<void(Step&)>> calls_;
  std::vector<Weights> products_;  // In the order of use.
  int routed_layers_ = 0;
  std::mutex running_;
  std::map<int, Buffer> buffers_;
  std::map<int, Operand> operands_;
};

}  // namespace trueroll
