// Compiled once per instruction set. A backward pass recomputes what it needs from the half's
// input, which keeps a tile's whole work in the cache.
#include "tokens.h"

namespace relume::learning {
namespace {

INLINE F cubic_slope(F v) {
  constexpr float kKappa = 229.f / 512;
  const F t = limit(v, 4.f);
  return t * (2 * kKappa - 3 * kKappa / 8 * abs(t)) + 2 * kKappa;
}

void ffn(const Half& half, Index tile, float* x) {
  const Tokens tokens = Tokens::run(half, tile);
  const int strips = tokens.strips;
  float* hidden = tokens.gather(half.x, x);
  for (int h = 0; h < 4 * strips; ++h) {
    multiply(x, strips, half.inner.strips + h * strips * kSquare,
             [to = hidden + h * kStripSize](int i, F v) INLINED { store(to + i, cubic(v)); });
  }
  tokens.finish(x, hidden, 4 * strips, half.outer.strips);
}

void ffn_backward(const Half& half, Index tile, float* x) {
  const Tokens tokens = Tokens::run(half, tile);
  const int strips = tokens.strips;
  float* upstream = tokens.gather(half.x, x);
  float *active = tokens.gather(half.upstream, upstream), *hidden = active + kStripSize;
  for (int h = 0; h < 4 * strips; ++h) {
    float* slope = hidden + h * kStripSize;
    multiply(x, strips, half.inner.strips + h * strips * kSquare, [=](int i, F v) INLINED {
      store(active + i, cubic(v));
      store(slope + i, cubic_slope(v));
    });
    tokens.learn_outer(active, h, 4 * strips, upstream);
    multiply(upstream, strips, half.outer.transposed + h * strips * kSquare,
             [=](int i, F v) INLINED { store(slope + i, v * load(slope + i)); });
  }
  tokens.finish_backward(x, upstream, hidden, 4 * strips);
}

// Queries or keys, brought to length 1.
struct Directions {
  static constexpr float kLeast = 65 * 0x1p-20f;
  alignas(64) float unit[kStripSize], squares[kTile], factors[kTile];

  void normalise() {
    sum_channels(squares, [&](int i) INLINED { return load(unit + i) * load(unit + i); });
    for (int t = 0; t < kTile; t += kWidth) {
      store(factors + t, 1.f / sqrt(max(load(squares + t), splat(kLeast))));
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
      if (squares[t] < kLeast) along[t] = 0;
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

  [[gnu::noinline]] void attend(const Half& half, int h, const float* x, float* out) {
    const int strips = half.channels / kSide;
    float* const parts[] = {q.unit, k.unit, v};
    for (int i = 0; i < 3; ++i) {
      multiply_to(x, strips, half.inner.strips + (3 * h + i) * strips * kSquare, parts[i]);
    }
    q.normalise();
    k.normalise();
    transpose(k.unit, turned);
    const float scale = half.scale.values[h];
    for (int s = 0; s < 2; ++s) {
      const float* prior = half.prior.values + (2 * h + s) * kStripSize;
      float* to = weights + s * kStripSize;
      multiply(q.unit, 1, turned + s * kSquare, [=](int i, F cosine) INLINED {
        store(to + i, window_exp(cosine * scale + load(prior + i)));
      });
    }
    sum_channels(shares,
                 [&](int i) INLINED { return load(weights + i) + load(weights + kStripSize + i); });
    for (int t = 0; t < kTile; t += kWidth) store(shares + t, 1.f / load(shares + t));
    multiply(weights, 2, v,
             [&](unsigned i, F sum) INLINED { store(out + i, sum * shares[i / kSide]); });
  }

  // From the gradient of `out`, which it overwrites, to those of the raw queries, keys and values.
  void backward(const Half& half, int h, const float* out, float* gradient, float* qkv) {
    constexpr float kSlope = 46.f / 32 * 0.69314718f;
    const F low = window_exp(splat(-100)) * 1.00001f, high = window_exp(splat(100)) * 0.99999f;
    alignas(64) float mean[kTile];
    fill(gradient, [&](int i, int t) INLINED { return load(gradient + i) * shares[t]; });
    sum_channels(mean, [&](int i) INLINED { return load(gradient + i) * load(out + i); });
    correlate<false>(weights, 2, gradient, qkv + 2 * kStripSize);
    transpose(v, turned);
    for (int s = 0; s < 2; ++s) {  // the weights become the scores' gradients
      float* prior = half.prior.gradient + (2 * h + s) * kStripSize;
      float* to = weights + s * kStripSize;
      multiply(gradient, 1, turned + s * kSquare, [&](unsigned i, F pull) INLINED {
        const F weight = load(to + i), slope = kSlope * weight * (pull - mean[i / kSide]);
        const F score = select((weight > low) & (weight < high), slope, F{});
        store(to + i, score);
        store(prior + i, load(prior + i) + score);
      });
    }
    multiply_to(weights, 2, k.unit, qkv);
    correlate<false>(weights, 2, q.unit, qkv + kStripSize);
    half.scale.gradient[h] += q.backward(qkv, half.scale.values[h]);
    k.backward(qkv + kStripSize, half.scale.values[h]);
  }
};

void attention(const Half& half, Index tile, float* x) {
  const Tokens tokens = Tokens::window(half, tile);
  float* mixed = tokens.gather(half.x, x);
  Head head;
  for (int h = 0; h < tokens.strips; ++h) head.attend(half, h, x, mixed + h * kStripSize);
  tokens.finish(x, mixed, tokens.strips, half.outer.strips);
}

void attention_backward(const Half& half, Index tile, float* x) {
  const Tokens tokens = Tokens::window(half, tile);
  const int heads = tokens.strips;
  float* upstream = tokens.gather(half.x, x);
  float* out = tokens.gather(half.upstream, upstream);
  float *gradient = out + kStripSize, *qkv = gradient + kStripSize;
  Head head;
  for (int h = 0; h < heads; ++h) {
    head.attend(half, h, x, out);
    tokens.learn_outer(out, h, heads, upstream);
    multiply_to(upstream, heads, half.outer.transposed + h * heads * kSquare, gradient);
    head.backward(half, h, out, gradient, qkv + 3 * h * kStripSize);
  }
  tokens.finish_backward(x, upstream, qkv, 3 * heads);
}

}  // namespace

extern const Halves RELUME_ISA{ffn, ffn_backward, attention, attention_backward};

}  // namespace relume::learning
