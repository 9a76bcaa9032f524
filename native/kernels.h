// The contract between the module and the kernels, which are compiled once per instruction set.
//
// A level's activations are stored as [quad row][quad column][channel row][16 tokens], where a quad
// is 4x4 tokens. Windows shift by whole quads, so any window is four of them, and tokens lie along
// the vector lanes, so that norms and softmax sums need no horizontal step.
#pragma once

#include <cstddef>
#include <cstdint>

namespace relume {

// 32 bits of a product's operand: one FP32 channel, or two BF16 channels.
using Unit = float;
using Index = std::ptrdiff_t;

constexpr int kQuad = 16;  // tokens
constexpr int kTile = 64;  // tokens: one window, or four quads in a row
constexpr int kHeadWidth = 32;
constexpr int kLanes = 16;
constexpr int kHeadValues = 4;
constexpr int kPanel = 4;  // outputs of a packed matrix that are stored together

enum class Kind { window, global, bridge };
enum class Ffn { dense, expert, split };
enum class Entry { none, adapter, up, merge };
enum class Exit { none, pool, down, head };

struct Block {
  Kind kind;
  Ffn ffn;
  Entry entry;
  Exit exit;
  int width, patch;
  bool wide_residual;    // the skip paths carry values before rounding
  int shift_x, shift_y;  // in quads
  int groups, hidden;    // the FFN runs as `groups` slices of `hidden` channels
  const Unit *w0, *w1, *w2, *w3, *qkv, *projection;  // packed
  const float *adapter, *head;                       // packed, always FP32
  const float* prior;                                // [head][key][query]
  const float *up_scale, *skip_scale, *ffn_skip, *attention_skip, *head_scale;
};

enum class MaskBlend { none, mean, least, greatest };

// What the lanes are made from: the twin of relume.engines.base.FrameInputs.
struct Frame {
  const float *colour, *history, *confidence, *mask;
  int width, height;
  float tone, structure;
  uint32_t counter;
  int style;
  bool auto_mask;
  float skin;
  MaskBlend mask_blend;
};

struct Grid {
  Unit* data;
  int columns, rows;  // in quads
};

// One block on one frame. It works in place: a level's encoder output is its decoder's skip.
struct Job {
  const Block* block;
  Grid level;
  Grid coarse;         // read by an up or merge entry, written by a pool or down exit
  const float* lanes;  // the adapter reads these, or else `frame`
  const Frame* frame;
  float* head;
  Unit* workspace;  // between the two passes of a global block
};

// The product that changes width between two levels. It runs on the coarser one.
struct Linear {
  const Unit *input, *weights;
  Unit* output;
  int quads, inputs, outputs;
  bool operand;  // round the result to an operand; otherwise keep it FP32
};

struct Kernels {
  using Pass = void (*)(const Job&, int tile, Unit* scratch);
  Pass window, bridge, global_keys, global_queries;
  void (*linear)(const Linear&, int tile, Unit* scratch);
};

struct InstructionSet {
  const char* name;
  int pack;  // channels per unit
  Kernels float_kernels, fp8_kernels;
};

// The rows of kTile units that one thread needs to work in: a fixed part, and a part by width.
constexpr Index kFixedScratchRows = 256, kScratchRowsPerChannel = 4;

}  // namespace relume
