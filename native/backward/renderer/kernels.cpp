// Compiled once per instruction set. A backward pass recomputes what it needs from the sublayer's
// input, which keeps a tile's whole work in the cache.
#include "tile.h"

namespace relume::renderer_backward {
namespace {

INLINE F cubic_slope(F v) {
  const F t = limit(v, 4.f);
  return t * (2 * kKappa - 3 * kKappa / 8 * abs(t)) + 2 * kKappa;
}

void ffn(const Sublayer& sublayer, Index tile, float* x) {
  const Tokens tokens = Tokens::run(sublayer, tile);
  const int strips = tokens.strips;
  float* hidden = tokens.gather(sublayer.x, x);
  for (int h = 0; h < 4 * strips; ++h) {
    gemm(x, strips, sublayer.inner.strips + h * strips * kSquare,
         [to = hidden + h * kStripSize](int i, F v) INLINED { store(to + i, cubic(v)); });
  }
  tokens.finish(x, hidden, 4 * strips, sublayer.outer.strips);
}

void ffn_backward(const Sublayer& sublayer, Index tile, float* x) {
  const Tokens tokens = Tokens::run(sublayer, tile);
  const int strips = tokens.strips;
  float* upstream = tokens.gather(sublayer.x, x);
  float *active = tokens.gather(sublayer.upstream, upstream), *hidden = active + kStripSize;
  for (int h = 0; h < 4 * strips; ++h) {
    float* slope = hidden + h * kStripSize;
    gemm(x, strips, sublayer.inner.strips + h * strips * kSquare, [=](int i, F v) INLINED {
      store(active + i, cubic(v));
      store(slope + i, cubic_slope(v));
    });
    tokens.add_outer_gradient(active, h, 4 * strips, upstream);
    gemm(upstream, strips, sublayer.outer.transposed + h * strips * kSquare,
         [=](int i, F v) INLINED { store(slope + i, v * load(slope + i)); });
  }
  tokens.finish_backward(x, upstream, hidden, 4 * strips);
}

// Queries or keys, brought to length 1.
struct Directions {
  alignas(64) float unit[kStripSize], squares[kTile], factors[kTile];

  void normalise() {
    sum_channels(squares, [&](int i) INLINED { return load(unit + i) * load(unit + i); });
    for (int t = 0; t < kTile; t += kWidth) {
      store(factors + t, 1.f / sqrt(max(load(squares + t), splat(kLeastSquaredLength))));
    }
    fill(unit, [&](int i, int t) INLINED { return load(unit + i) * factors[t]; });
  }

  // Takes the gradient of scale * unit back through that, in place, and returns the scale's.
  float backward(float* gradient, float scale) const {
    alignas(64) float along[kTile];
    sum_channels(along, [&](int i) INLINED { return load(unit + i) * load(gradient + i); });
    float total = 0;
    for (int t = 0; t < kTile; ++t) {
      total += along[t];
      if (squares[t] < kLeastSquaredLength) along[t] = 0;
    }
    fill(gradient, [&](int i, int t) INLINED {
      return (load(gradient + i) - load(unit + i) * along[t]) * (factors[t] * scale);
    });
    return total;
  }
};

// One head of one window. `weights` are two strips, of 32 keys each, that sum to 1 / `shares`.
struct Head {
  Directions q, k;
  alignas(64) float v[kStripSize], turned[kStripSize], weights[2 * kStripSize], shares[kTile];

  [[gnu::noinline]] void attend(const Sublayer& sublayer, int h, const float* x, float* out) {
    const int strips = sublayer.channels / kSide;
    float* const parts[] = {q.unit, k.unit, v};
    for (int i = 0; i < 3; ++i) {
      gemm_to(x, strips, sublayer.inner.strips + (3 * h + i) * strips * kSquare, parts[i]);
    }
    q.normalise();
    k.normalise();
    transpose(k.unit, turned);
    const float scale = sublayer.scale.values[h];
    for (int s = 0; s < 2; ++s) {
      const float* position_bias = sublayer.position_bias.values + (2 * h + s) * kStripSize;
      float* to = weights + s * kStripSize;
      gemm(q.unit, 1, turned + s * kSquare, [=](int i, F cosine) INLINED {
        store(to + i, window_exp(cosine * scale + load(position_bias + i)));
      });
    }
    sum_channels(shares,
                 [&](int i) INLINED { return load(weights + i) + load(weights + kStripSize + i); });
    for (int t = 0; t < kTile; t += kWidth) store(shares + t, 1.f / load(shares + t));
    gemm(weights, 2, v,
         [&](unsigned i, F sum) INLINED { store(out + i, sum * shares[i / kSide]); });
  }

  // From the gradient of `out`, which it overwrites, to those of the raw queries, keys and values.
  void backward(const Sublayer& sublayer, int h, const float* out, float* gradient, float* qkv) {
    constexpr float kSlope = 46.f / 32 * 0.69314718f;
    const F low = window_exp(splat(-100)) * 1.00001f, high = window_exp(splat(100)) * 0.99999f;
    alignas(64) float mean[kTile];
    fill(gradient, [&](int i, int t) INLINED { return load(gradient + i) * shares[t]; });
    sum_channels(mean, [&](int i) INLINED { return load(gradient + i) * load(out + i); });
    gemm_transposed<false>(weights, 2, gradient, qkv + 2 * kStripSize);
    transpose(v, turned);
    for (int s = 0; s < 2; ++s) {  // the weights become the scores' gradients
      float* position_bias = sublayer.position_bias.gradient + (2 * h + s) * kStripSize;
      float* to = weights + s * kStripSize;
      gemm(gradient, 1, turned + s * kSquare, [&](unsigned i, F pull) INLINED {
        const F weight = load(to + i), slope = kSlope * weight * (pull - mean[i / kSide]);
        const F score = select((weight > low) & (weight < high), slope, F{});
        store(to + i, score);
        store(position_bias + i, load(position_bias + i) + score);
      });
    }
    gemm_to(weights, 2, k.unit, qkv);
    gemm_transposed<false>(weights, 2, q.unit, qkv + kStripSize);
    sublayer.scale.gradient[h] += q.backward(qkv, sublayer.scale.values[h]);
    k.backward(qkv + kStripSize, sublayer.scale.values[h]);
  }
};

void attention(const Sublayer& sublayer, Index tile, float* x) {
  const Tokens tokens = Tokens::window(sublayer, tile);
  float* mixed = tokens.gather(sublayer.x, x);
  Head head;
  for (int h = 0; h < tokens.strips; ++h) head.attend(sublayer, h, x, mixed + h * kStripSize);
  tokens.finish(x, mixed, tokens.strips, sublayer.outer.strips);
}

void attention_backward(const Sublayer& sublayer, Index tile, float* x) {
  const Tokens tokens = Tokens::window(sublayer, tile);
  const int heads = tokens.strips;
  float* upstream = tokens.gather(sublayer.x, x);
  float* out = tokens.gather(sublayer.upstream, upstream);
  float *gradient = out + kStripSize, *qkv = gradient + kStripSize;
  Head head;
  for (int h = 0; h < heads; ++h) {
    head.attend(sublayer, h, x, out);
    tokens.add_outer_gradient(out, h, heads, upstream);
    gemm_to(upstream, heads, sublayer.outer.transposed + h * heads * kSquare, gradient);
    head.backward(sublayer, h, out, gradient, qkv + 3 * h * kStripSize);
  }
  tokens.finish_backward(x, upstream, qkv, 3 * heads);
}

}  // namespace

extern const Kernels RELUME_ISA{ffn, ffn_backward, attention, attention_backward};

}  // namespace relume::renderer_backward
