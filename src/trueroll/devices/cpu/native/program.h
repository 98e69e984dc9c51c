// A forward pass as a list of kernel calls. Python builds it once; each step then runs it without the GIL.
#pragma once
#include <cstring>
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
  std::vector<int32_t> feature_rows = {};  // The tokens that stand for a part of an image,
  Rows features = {};                      // and a row for each, with its levels side by side.
};

// Values live in numbered buffers: fp32 rows, and operands for matmuls. Shapes are checked as it runs.
class Program {
 public:
  using Weights = std::shared_ptr<Matrix>;

  Program(std::shared_ptr<Context> context, Dtype dtype) : context_(std::move(context)), dtype_(dtype) {}

  Context& context() const { return *context_; }

  void embed(Weights table, int y) {
    calls_.push_back([=](Step& step) {
      for (int32_t id : step.token_ids) require(id >= 0 && id < table->outputs, "a token id is out of vocabulary");
      const Rows out = reshape(y, int(step.token_ids.size()), table->inputs);
      context_->each_row(dtype_, out.count, out.width, [&](int row) { table->get(step.token_ids[row], out.row(row)); });
    });
  }

  void rms_norm(int x, std::vector<float> norm, float eps, int y) {
    append({x}, y, [=](Step&) {
      const Rows in = rows(x);
      require(int(norm.size()) == in.width, "a norm has the wrong size");
      trueroll::rms_norm(*context_, dtype_, in, norm.data(), eps, reshape(y, in.count, in.width));
    });
  }

  // An empty norm is none.
  void operand(int x, std::vector<float> norm, float eps, int y) {
    calls_.push_back([=](Step&) {
      require(norm.empty() || int(norm.size()) == rows(x).width, "a norm has the wrong size");
      to_operand(*context_, rows(x), norm.empty() ? nullptr : norm.data(), eps, dtype_, operands_[y]);
    });
  }

  void linear(int x, Weights w, bool add, int y) {
    products_.push_back(w);
    calls_.push_back([=, next = products_.size()](Step&) {
      const Operand& in = operands_[x];
      const Rows out = add ? rows(y) : reshape(y, in.rows, w->outputs);
      trueroll::linear(*context_, in, {{w.get(), 0, in.rows}}, add, out, product(next));
    });
  }

  void gated_linear(int x, Weights w, Activation activation, int y) {
    products_.push_back(w);
    calls_.push_back([=, next = products_.size()](Step&) {
      const Operand& in = operands_[x];
      trueroll::gated_linear(*context_, in, {{w.get(), 0, in.rows}}, activation, operands_[y], product(next));
    });
  }

  void attention(int qkv, AttentionLayer layer, bool outputs_only, int y) {
    require(layer.heads > 0 && layer.heads <= 1 << 10, "attention needs heads");
    append({qkv}, y, [=](Step& step) {
      Attention& attention = layer.window ? step.windowed : step.full;
      require(attention.cache().dtype == dtype_, "the cache has another dtype");
      const int count = outputs_only ? int(step.batch.output_rows.size()) : step.batch.tokens;
      attention.run(layer, rows(qkv), outputs_only, reshape(y, count, layer.heads * attention.cache().dim));
    });
  }

  void gated_delta(int x, DeltaLayer layer, int y) {
    append({x}, y, [=](Step& step) {
      const Rows out = reshape(y, step.batch.tokens, layer.shape.output_width());
      trueroll::gated_delta(*context_, dtype_, layer, step.batch, step.slots, step.states, rows(x), out);
    });
  }

  void experts(int x, int logits, Router router, std::vector<Expert> experts, int y) {
    append({logits}, y, [=, layer = routed_layers_++, next = products_.size()](Step& step) {
      const Operand& in = operands_[x];
      const Routes routes = route(*context_, dtype_, router, rows(logits));
      mix(*context_, in, routes, experts, reshape(y, in.rows, in.width), product(next));
      if (!step.routing) return;
      const size_t k = routes.per_token;
      require(in.rows == step.batch.tokens && step.per_token == routes.per_token, "the routing has the wrong shape");
      for (size_t token = 0; token < size_t(in.rows); ++token) {
        std::copy_n(&routes.ids[token * k], k, step.routing + (token * routed_layers_ + layer) * k);
      }
    });
  }

  void columns(int x, std::vector<int> indices, int y) {
    require(!indices.empty() && *std::min_element(indices.begin(), indices.end()) >= 0, "there is no such column");
    append({x}, y, [=, last = *std::max_element(indices.begin(), indices.end())](Step&) {
      const Rows in = rows(x), out = reshape(y, in.count, int(indices.size()));
      require(last < in.width, "there is no such column");
      context_->each_row(dtype_, out.count, out.width, [&](int row) {
        std::transform(indices.begin(), indices.end(), out.row(row), [from = in.row(row)](int i) { return from[i]; });
      });
    });
  }

  void concat(std::vector<int> parts, int y) {
    require(!parts.empty(), "there is nothing to join");
    append(parts, y, [=](Step&) {
      std::vector<Rows> ins;
      int width = 0;
      for (int part : parts) {
        ins.push_back(rows(part));
        require(ins.back().count == ins[0].count, "the parts' rows differ");
        width += ins.back().width;
      }
      const Rows out = reshape(y, ins[0].count, width);
      context_->each_row(dtype_, out.count, out.width, [&](int row) {
        float* to = out.row(row);
        for (const Rows& in : ins) to = std::copy_n(in.row(row), in.width, to);
      });
    });
  }

  void scale(int x, float factor, int y) {
    append({x}, y, [=](Step&) {
      const Rows in = rows(x), out = reshape(y, in.count, in.width);
      context_->each_row(dtype_, out.count, out.width, [&](int row) {
        std::transform(in.row(row), in.row(row + 1), out.row(row), [factor](float value) { return value * factor; });
      });
    });
  }

  void add(int a, int b, int y) {
    append({a, b}, y, [=](Step&) {
      const Rows left = rows(a), right = rows(b), out = reshape(y, left.count, left.width);
      require(right.count == left.count && right.width == left.width, "the terms' shapes differ");
      context_->each_row(dtype_, out.count, out.width, [&](int row) {
        std::transform(left.row(row), left.row(row + 1), right.row(row), out.row(row), std::plus());
      });
    });
  }

  void gate(int x, int gates, int y) {
    append({x, gates}, y, [=](Step&) {
      const Rows in = rows(x);
      trueroll::gate(*context_, dtype_, in, rows(gates), reshape(y, in.count, in.width));
    });
  }

  // In place. Level 0 replaces the rows of an image's tokens, and a later level is added to them.
  void with_features(int x, int level) {
    calls_.push_back([=](Step& step) {
      const Rows h = rows(x), features = step.features;
      require(features.count == int(step.feature_rows.size()), "the features have the wrong shape");
      require(!features.count || (level >= 0 && level < features.width / h.width), "the features have the wrong shape");
      for (int i = 0; i < features.count; ++i) {
        require(step.feature_rows[i] >= 0 && step.feature_rows[i] < h.count, "there is no such row");
        const float* from = features.row(i) + level * h.width;
        float* to = h.row(step.feature_rows[i]);
        if (level == 0) std::copy_n(from, h.width, to);
        else std::transform(to, to + h.width, from, to, std::plus());
      }
    });
  }

  void keep_outputs(int x) {
    calls_.push_back([=](Step& step) {
      Rows& kept = rows(x);
      require(kept.count == step.batch.tokens, "the outputs were already selected");
      kept.count = 0;
      for (int row : step.batch.output_rows) std::memmove(kept.row(kept.count++), kept.row(row), kept.width * 4u);
    });
  }

  void finish(int x) {
    calls_.push_back([=](Step& step) {
      const Rows in = rows(x);
      require(step.result.count == in.count && step.result.width == in.width, "the output has the wrong shape");
      std::copy(in.row(0), in.row(in.count), step.result.data);
    });
  }

  void run(Step& step) {
    require(step.batch.tokens == int(step.token_ids.size()), "the sequences' counts do not add up to the tokens");
    require(!step.routing || step.routed_layers == routed_layers_, "the routing has the wrong shape");
    std::lock_guard lock(running_);
    for (const auto& call : calls_) call(step);
  }

 private:
  struct Buffer {
    Scratch storage;
    Rows rows;
  };

  // For a call that reshapes y, which would lose an input that lay there.
  template <class Call>
  void append(const std::vector<int>& inputs, int y, Call call) {
    require(!std::count(inputs.begin(), inputs.end(), y), "an op needs an output of its own");
    calls_.push_back(std::move(call));
  }

  Rows reshape(int buffer, int count, int width) {
    rows(buffer) = {};
    return rows(buffer) = {buffers_[buffer].storage.hold(size_t(count) * width), count, width};
  }

  const Matrix* product(size_t index) const { return index < products_.size() ? products_[index].get() : nullptr; }

  Rows& rows(int buffer) { return buffers_[buffer].rows; }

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
