// The contract between the module and the renderer's kernels, which are compiled once per
// instruction set.
//
// A level's activations are stored as [quad row][quad column][channel row][16 tokens], where a quad
// is 4x4 tokens. Windows shift by whole quads, so any window is four of them, and tokens lie along
// the vector lanes, so that norms and softmax sums need no horizontal step.
#pragma once

#include "../common/types.h"

namespace relume {

constexpr int kInputChannels = 16;
constexpr int kHeadValues = 4;

enum class Kind { window, global, bridge };
enum class Ffn { dense, expert, split };
enum class Entry { none, adapter, up, merge };  // `adapter` is the patch embedding
enum class Exit { none, pool, down, head };
enum class Storage { operands, codes, bytes };  // codes are E4M3, and bytes int8

struct Block {
  Kind kind;
  Ffn ffn;
  Entry entry;
  Exit exit;
  int width, patch;
  bool wide_residual;    // the skip paths carry values before rounding
  int shift_x, shift_y;  // in quads
  int groups, hidden;    // the FFN has `groups` branches of `hidden` channels
  Storage storage;       // of the matrices on the next line
  const Unit *w0, *w1, *w2, *w3, *qkv, *projection;  // packed
  const float *patch_embedding, *head;               // packed, always FP32
  const float* position_bias;                        // [head][key][query]
  const float *up_scale, *skip_scale, *ffn_skip, *attention_skip, *head_scale;
};

enum class MaskBlend { none, mean, least, greatest };

// What the input channels are made from: the same as relume.backends.base.FrameInputs.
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
  const float* input;  // the patch embedding reads this, or else `frame`
  const Frame* frame;
  float* head;
  Unit* workspace;  // holds tiles between steps, from `first_tile` on
  int first_tile;
};

// The GEMM that changes width between two levels. It runs on the coarser one.
struct Linear {
  const Unit *input, *weights;
  Unit* output;
  int quads, inputs, outputs;
  bool to_level;  // round the result and store it as a level; otherwise keep it FP32
};

// In running order. `group` is for a split FFN, `expand` for a dense one, `branch` for the others,
// `attend` for a global block and `head` for the last block.
enum class Step { enter, group, expand, branch, contract, heads, attend, leave, head };

struct Kernels {
  int level_pack;  // channels per unit of a level
  void (*window)(const Job&, int tile, Unit* scratch);
  void (*bridge)(const Job&, int tile, Unit* scratch);
  void (*step)(const Job&, Step, int part, Span tiles, Unit* scratch);
  void (*linear)(const Linear&, int tile, Unit* scratch);
};

// The per-pixel work that touches the caller's frame, for RGB and for RGBA.
struct FrameRows {
  void (*to_colour[2])(const void* frame, float* colour, Index width);
  void (*apply_edit[2])(const void* frame, const float* colour, const float* predicted,
                        const float* mask, float intensity, void* result, Index width);
};

// Each does one row of pixels. A null mask, history or confidence means that there is none.
struct Rows {
  FrameRows by_type[3];  // uint8, uint16 and float
  void (*blend_history)(const float* colour, const float* head, const float* history,
                        const float* confidence, float blend_scale, float* predicted, int width);
  void (*reproject)(Image history, int y, const float* motion, float* result);
  void (*mismatch)(Image previous, int y, const float* motion, const float* current, float* result);
};

constexpr Index kFixedScratchRows = 256;

// The rows of kTile units that one thread needs: the fixed part, and then either one window's
// values or one step's decoded weights.
static constexpr Index scratch_rows(Index width) { return 3 * kFixedScratchRows + 4 * width; }

// The rows that hold one tile between steps. See `Scratch`.
static constexpr Index held_rows(const Block& block, int pack) {
  const bool wide = block.ffn == Ffn::dense || block.kind == Kind::global;
  return block.width + (wide ? 7 : 3) * block.width / pack;
}

}  // namespace relume
