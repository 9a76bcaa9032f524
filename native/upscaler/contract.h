// The contract between the module and the upscaler's kernels, which are compiled once per
// instruction set. Their reference is relume/backends/torch/upscaler.py.
#pragma once

#include "../common/types.h"
#include "constants.h"

namespace relume::upscaler {

constexpr int kWindow = 4;        // tokens a side
constexpr int kWidest = 256;      // channels of a block, or of all its heads
constexpr int kHidden = 128;      // channels of an MLP that are made and used together
constexpr int kInputs = 20;       // per render pixel
constexpr int kPredictions = 28;  // the head's values per render pixel, padded to whole panels
constexpr int kDetailInputs = 96, kDetailWidth = 64, kDetailOutputs = 28, kDetailScale = 3;

// The first matrix stays FP32: its inputs are colours, and fill no matrix register.
static constexpr int entry_pack(int channels, int pack) { return channels == kInputs ? 1 : pack; }

// The network's values: [row][column][channel].
struct Tokens {
  float* data;
  int width, height, channels;
};

// An image: [row][plane][column]. `data` is its first pixel. A row of a plane has kMargin values
// before it and more after, so that vectors can overhang. The kEdge nearest repeat its ends.
struct Planes {
  float* data;
  int width, height, count;
  Index stride;
};
constexpr int kMargin = 16, kEdge = 2;
static constexpr Index stride_for(Index width) {
  return (width + 4 * kMargin - 1) / kMargin * kMargin;
}

struct Linear {
  const Unit* weights;  // packed
  const float* bias;
};

struct Mixer {
  int heads;
  const Unit *queries, *values, *projection;  // packed; the table mixer has no queries
  const float *table, *bias;                  // [head][key][query]; of the projection
};

// Null weights mean that there is no such part.
struct Block {
  int width;
  Linear entry;  // joins 2x2 tokens of the source
  Mixer attention, mixer;
  Linear up, down;
  Linear exit;  // makes 2x2 tokens of the target
};

// One block on one frame. Mirrored windows overlap their neighbours, so it cannot work in place.
struct Job {
  const Block* block;
  Tokens source, target;
  int columns, rows;     // of the block's own grid
  int shift_x, shift_y;  // in tokens
  const float* skip;     // added to what is written, if not null. It may be the target
};

// The learned residual. The last layer reads the inputs and then the second layer's outputs.
struct Detail {
  Linear first, second, last;
};

// What a frame leaves for the next.
struct State {
  Planes history, reduced;
  Planes carried;  // see `Carried`
  float jitter_x, jitter_y, exposure;
};
enum Carried { kFeatures = 0, kFarMotion = 4, kCarriedPlanes = 6 };

// The planes of Frame::samples, each the first of its group. The filter resamples those before
// kShape. Colours are compressed.
enum Samples {
  kColour = 0,
  kShares = 3,  // of the candidates: far, centre, near
  kGateNew = 6,
  kGateKeep,
  kGateShow,
  kGateDetail,
  kShape,  // the factors of dx^2, dy^2 and dx dy in a power of 2
  kCentreMotion = kShape + 3,
  kNearMotion = kCentreMotion + 2,
  kFallback = kNearMotion + 2,  // the colour at the last frame's exposure
  kNews = kFallback + 3,        // the colour less its history
  kSamplePlanes = kNews + 3
};

// Where the canvas' columns, or its rows, lie in the render image. kMargin more repeat the last.
struct Lines {
  const int32_t *middle, *under;  // the filter's middle tap; the pixel that holds the position
  const float* fraction;          // from the centre of `middle`
};

struct Frame {
  const float *colour, *motion, *depth;  // the caller's; the last two may be null
  bool hdr, reset;
  State old, now;
  Lines across, down;
  Tokens inputs, predictions;
  Planes samples, detail;  // without the residual, detail.data is null
  float* output;           // RGB, two thirds of the canvas
};

struct Kernels {
  float (*brightness)(const float* colour, int width, float* scratch);  // the sum over a row
  void (*inputs)(const Frame&, int y, float* scratch);
  void (*block)(const Job&, int tile, Unit* scratch);
  void (*head)(const Frame&, const Detail&, int y, Unit* scratch);
  void (*canvas)(const Frame&, Span rows, float* scratch);  // from a multiple of kBandStep
};

constexpr int kBandStep = 6;  // canvas rows that make whole rows of `reduced` and of the output

// What one thread needs: units for a tile, or rows of a plane for the work on pixels.
constexpr Index kTileScratch = (3 * kWidest + kHidden) * kTile;
constexpr Index kScratchRows = 39;

}  // namespace relume::upscaler
