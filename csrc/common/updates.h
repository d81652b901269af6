// The optimizers' update rules. All arithmetic is fp32, and results are rounded once, on store.
//
// Each rule first multiplies the gradient by grad_factor, which unscales and clips it. Weight decay
// is two numbers, of which one is zero: l2 joins the gradient, and decay joins the update. A "copy"
// is the half weight behind a master.
#pragma once

#include "common/rule.h"

// The coefficients of the moving averages m and v.
struct Moments {
  const int* step_offset;  // may be null
  int step;
  float beta1, beta2;
  float gain1, gain2;
  float log_beta1, log_beta2;  // -inf without bias correction

  // 1 - beta^t, without the cancellation.
  INLINE float correction(float log_beta) const {
    return -expm1f(float(step + (step_offset ? *step_offset : 0)) * log_beta);
  }
  INLINE float correction1() const { return correction(log_beta1); }
  INLINE float correction2() const { return correction(log_beta2); }

  template <class V>
  INLINE void advance(V grad, V& m, V& v) const {
    m = beta1 * m + gain1 * grad;
    v = beta2 * v + gain2 * grad * grad;
  }
};

// p -= lr * ((m / c1) / (sqrt(v / c2) + eps) + decay * p)
// With correct_lr, the rule of 2019: lr is multiplied by sqrt(c2) / c1, and m and v stay whole.
struct Adam : ListRule {
  Moments moments;
  Scalar grad_factor;
  float l2, decay;
  Scalar lr;
  float eps, eps_inside;
  int correct_lr;

  static constexpr const char* kSlots = "<===>>";

  INLINE auto bind(Row) const {
    const float c1 = moments.correction1(), c2 = moments.correction2();
    const float rate = correct_lr ? lr.get() * sqrtf(c2) / c1 : lr.get();
    const float per_c1 = correct_lr ? 1.0f : 1.0f / c1, per_c2 = correct_lr ? 1.0f : 1.0f / c2;
    const float factor = grad_factor.get();
    return [=, *this](auto& e) {
      auto& [grad, param, m, v, copy, unscaled] = e.slot;
      unscaled = grad * factor;
      moments.advance(unscaled + l2 * param, m, v);
      const auto update = m * per_c1 / (square_root(v * per_c2 + eps_inside) + eps);
      copy = param = param - rate * (update + decay * param);
    };
  }
};

// b = momentum * b + gain * g;  p -= lr * ((nesterov ? g + momentum * b : b) + decay * p)
struct Sgd : ListRule {
  Scalar grad_factor;
  float l2, decay;
  Scalar lr;
  float momentum, gain;
  int first_use, nesterov;

  static constexpr const char* kSlots = "<==>";

  INLINE auto bind(Row) const {
    const float factor = grad_factor.get(), rate = lr.get();
    return [=, *this](auto& e) {
      auto& [grad, param, buffer, copy] = e.slot;
      auto update = grad * factor + l2 * param;
      if (momentum != 0.0f) {
        buffer = first_use ? update : momentum * buffer + gain * update;
        update = nesterov ? update + momentum * buffer : buffer;
      }
      copy = param = param - rate * (update + decay * param);
    };
  }
};

// h += g * g;  p -= lr * (g / (sqrt(h) + eps) + decay * p)
struct Adagrad : ListRule {
  Scalar grad_factor;
  float l2, decay;
  Scalar lr;
  float eps;

  static constexpr const char* kSlots = "<==>";

  INLINE auto bind(Row) const {
    const float factor = grad_factor.get(), rate = lr.get();
    return [=, *this](auto& e) {
      auto& [grad, param, sum, copy] = e.slot;
      const auto g = grad * factor + l2 * param;
      sum = sum + g * g;
      copy = param = param - rate * (g / (square_root(sum) + eps) + decay * param);
    };
  }
};

// d = norm / sqrt(c2) + eps divides the gradient (inside_moment) or else the moment.
struct NovoGrad : ListRule {
  Moments moments;
  Scalar grad_factor;
  float l2, decay;
  Scalar lr;
  const float* norms;
  float eps;
  int inside_moment;

  static constexpr const char* kSlots = "<==>";

  INLINE auto bind(Row row) const {
    const float d = norms[row.index] / sqrtf(moments.correction2()) + eps;
    const float factor = grad_factor.get() / (inside_moment ? d : 1.0f);
    const float m_factor = 1.0f / (moments.correction1() * (inside_moment ? 1.0f : d));
    const float rate = lr.get();
    return [=, *this](auto& e) {
      auto& [grad, param, m, copy] = e.slot;
      m = moments.beta1 * m + moments.gain1 * (grad * factor + l2 * param);
      copy = param = param - rate * (m * m_factor + decay * param);
    };
  }
};

// LAMB's first pass: Adam's update u, and the squared norms of p and of u.
struct LambDirection : ListRule {
  Moments moments;
  Scalar grad_factor;
  float l2, decay;
  const float* decays;  // one per row in place of decay, or null
  float eps;

  static constexpr const char* kSlots = "<<==>";
  static constexpr int kTotals = 2;

  INLINE auto bind(Row row) const {
    const float per_c1 = 1.0f / moments.correction1(), per_c2 = 1.0f / moments.correction2();
    const float factor = grad_factor.get(), row_decay = decays ? decays[row.index] : decay;
    return [=, *this](auto& e) {
      auto& [grad, param, m, v, update] = e.slot;
      moments.advance(grad * factor + l2 * param, m, v);
      update = m * per_c1 / (square_root(v * per_c2) + eps) + row_decay * param;
      e.term[0] = param * param;
      e.term[1] = update * update;
    };
  }
};

// LAMB's second pass: p -= lr * (|p| / |u|) * u
struct LambApply : ListRule {
  Scalar lr;
  const float* norms;  // |p| and |u| of each row, or null for a ratio of 1

  static constexpr const char* kSlots = "<=>";

  INLINE auto bind(Row row) const {
    const float* pair = norms ? norms + 2 * Index(row.index) : nullptr;
    const bool trusted = pair && pair[0] != 0.0f && pair[1] != 0.0f;
    const float rate = trusted ? lr.get() * (pair[0] / pair[1]) : lr.get();
    return [=](auto& e) {
      auto& [update, param, copy] = e.slot;
      copy = param = param - rate * update;
    };
  }
};
