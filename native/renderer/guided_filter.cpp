// Guided upsampling of an edit (He and Sun, 2015). relume/backends/passes.py has the reference.
//
// A vector holds one pixel's three channels, which SSE2 and NEON both fit, so one build serves
// every CPU. Each thread keeps only the few rows that it is working on.
#include <vector>

#include "../common/arrays.h"
#include "../common/thread_pool.h"

namespace relume {
namespace {

using namespace nb::literals;
using Rgb = float __attribute__((vector_size(16)));

constexpr int kBand = 64;  // rows of the frame in a task. Two tasks both fit the rows between them.
constexpr float kWindow[3] = {0.25f, 0.5f, 0.25f};

struct Sample {
  Rgb colour, edit;
};

// The edit as a linear function of the colour.
struct Linear {
  Rgb slopes[3], offset;

  Rgb at(const float* colour) const {
    return offset + slopes[0] * colour[0] + slopes[1] * colour[1] + slopes[2] * colour[2];
  }
};

// A pixel of the frame lies between the small pixels `first` and `first + 1`. `first` may be -1.
struct Tap {
  int first;
  float share;

  Tap(Index at, Index length, Index small) {
    const Index halves = (2 * at + 1) * small + length;
    first = int(halves / (2 * length)) - 1;
    share = float(halves % (2 * length)) / float(2 * length);
  }
};

struct Filter {
  const float *edit, *small;
  int width, height;  // of both
  bool repeats;
  float epsilon, shade_floor, glow_floor;

  int inside(int at, int length) const {
    return repeats ? (at + length) % length : std::clamp(at, 0, length - 1);
  }

  // Rows in scratch memory have one more pixel at each end.
  template <class T>
  void pad(T* row) const {
    row[0] = row[1 + inside(-1, width)], row[width + 1] = row[1 + inside(width, width)];
  }

  void read(int y, Sample* row) const {
    const Index start = Index(inside(y, height)) * width * 3;
    const float *c = small + start, *e = edit + start;
    for (int x = 1; x <= width; ++x, c += 3, e += 3) {
      row[x] = {Rgb{c[0], c[1], c[2], 0}, Rgb{e[0], e[1], e[2], 0}};
    }
    pad(row);
  }

  // `window` is the top left of 3x3 samples.
  Linear fit(const Sample* window) const {
    const Sample own = window[width + 3];
    Sample mean{}, rows[3]{};  // rows of the normal equations
#pragma GCC unroll 9
    for (int n = 0; n < 9; ++n) {
      if (n == 4) continue;
      const Sample& other = window[n / 3 * (width + 2) + n % 3];
      const Sample step{other.colour - own.colour, other.edit - own.edit};
      const float weight = kWindow[n / 3] * kWindow[n % 3];
      const Rgb weighted = weight * step.colour;
      mean.colour += weighted, mean.edit += weight * step.edit;
      for (int i = 0; i < 3; ++i) {
        rows[i].colour += weighted[i] * step.colour, rows[i].edit += weighted[i] * step.edit;
      }
    }
    const Rgb gain = own.edit / (own.colour + (own.edit < 0 ? shade_floor : glow_floor));
    for (int i = 0; i < 3; ++i) {
      const Rgb diagonal = epsilon * Rgb{float(i == 0), float(i == 1), float(i == 2), 0};
      rows[i].colour += diagonal - mean.colour[i] * mean.colour;
      rows[i].edit += diagonal * gain - mean.colour[i] * mean.edit;
    }
#pragma GCC unroll 3
    for (int i = 0; i < 3; ++i) {
      const float inverse = 1 / rows[i].colour[i];
      rows[i].colour *= inverse, rows[i].edit *= inverse;
      for (const int j : {(i + 1) % 3, (i + 2) % 3}) {
        const float factor = rows[j].colour[i];
        rows[j].colour -= factor * rows[i].colour, rows[j].edit -= factor * rows[i].edit;
      }
    }
    Linear linear{{rows[0].edit, rows[1].edit, rows[2].edit}, own.edit};
    for (int i = 0; i < 3; ++i) linear.offset -= own.colour[i] * rows[i].edit;
    return linear;
  }

  void fit_row(int y, Sample* samples, Linear* row) const {
    for (int n = 0; n < 3; ++n) read(inside(y, height) + n - 1, samples + n * (width + 2));
    for (int x = 0; x < width; ++x) row[x + 1] = fit(samples + x);
    pad(row);
  }
};

void mix(const Linear* upper, const Linear* lower, float share, Linear* row, int count) {
  for (int x = 0; x < count; ++x) {
    const Linear &a = upper[x], &b = lower[x];
    for (int i = 0; i < 3; ++i)
      row[x].slopes[i] = a.slopes[i] + share * (b.slopes[i] - a.slopes[i]);
    row[x].offset = a.offset + share * (b.offset - a.offset);
  }
}

void evaluate(const Linear* row, const std::vector<Tap>& columns, const float* colour, float* to) {
  for (const Tap& tap : columns) {
    const Rgb left = row[tap.first + 1].at(colour), right = row[tap.first + 2].at(colour);
    const Rgb value = left + tap.share * (right - left);
    for (int i = 0; i < 3; ++i) to[i] = value[i];
    colour += 3, to += 3;
  }
}

void enlarge_edit(ThreadPool& pool, const Input& edit, const Input& small, const Input& colour,
                  bool repeats, float epsilon, float shade_floor, float glow_floor,
                  const Output& result) {
  require(edit.ndim() == 3 && edit.size() > 0 && colour.ndim() == 3, "image");
  const int h = int(edit.shape(0)), w = int(edit.shape(1));
  const int height = int(colour.shape(0)), width = int(colour.shape(1));
  const float *edits = shaped(edit, {h, w, 3}, "edit"), *seen = shaped(small, {h, w, 3}, "guide");
  const Filter filter{edits, seen, w, h, repeats, epsilon, shade_floor, glow_floor};
  const float* from = shaped(colour, {height, width, 3}, "colour");
  float* to = shaped(result, {height, width, 3}, "result");

  std::vector<Tap> columns;
  for (int x = 0; x < width; ++x) columns.emplace_back(x, width, w);
  const Index padded = w + 2;
  std::vector<Sample> samples(3 * padded * pool.threads());
  std::vector<Linear> linears(samples.size());
  pool.run((height + kBand - 1) / kBand, [&](int band, int thread) {
    Sample* window = &samples[3 * padded * thread];
    Linear *upper = &linears[3 * padded * thread], *lower = upper + padded, *row = lower + padded;
    int last = -2;  // the small row that `lower` holds
    for (int y = band * kBand; y < std::min(height, (band + 1) * kBand); ++y) {
      const Tap tap(y, height, h);
      for (last = std::max(last, tap.first - 1); last <= tap.first;) {
        std::swap(upper, lower);
        filter.fit_row(++last, window, lower);
      }
      mix(upper, lower, tap.share, row, w + 2);
      evaluate(row, columns, from + Index(y) * width * 3, to + Index(y) * width * 3);
    }
  });
}

}  // namespace

void bind_guided_filter(nb::module_& m) {
  m.def("enlarge_edit", enlarge_edit, "pool"_a, "edit"_a, "small"_a, "colour"_a, "repeats"_a,
        "epsilon"_a, "shade_floor"_a, "glow_floor"_a, "result"_a.noconvert(),
        nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace relume
