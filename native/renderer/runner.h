// Handing one block's work to the threads.
#pragma once

#include "../common/aligned_buffer.h"
#include "../common/thread_pool.h"
#include "../isa.h"

namespace relume {

// Runs jobs on one instruction set in one precision. One caller at a time.
class Runner {
 public:
  Runner(const InstructionSet& set, bool fp8)
      : pack(set.pack),
        bytes(set.byte_weight),
        kernels(fp8 ? set.fp8_kernels : set.float_kernels) {}

  const int pack;
  const bool bytes;
  const Kernels kernels;

  void run(ThreadPool& pool, Job job) {
    const Block& block = *job.block;
    const int across = job.level.columns, down = job.level.rows, threads = pool.threads();
    const int runs = (across * down + 3) / 4;
    const int windows = (across + block.shift_x + 1) / 2 * ((down + block.shift_y + 1) / 2);
    const bool few = threads > 1 && windows < kTasksPerThread * threads && block.width > kSlice;
    if (block.kind == Kind::bridge) {
      each_tile(pool, kernels.bridge, job, runs, block.width);
    } else if (block.kind == Kind::global) {
      in_steps(pool, job, {0, runs});
    } else if (block.storage == Storage::codes || few) {
      // Windows are independent, so they go in batches whose values can stay in the last cache.
      const int batches = divide_up(windows, std::max(kBatch, kTasksPerThread * threads));
      for (int i = 0; i < batches; ++i) in_steps(pool, job, share(windows, i, batches));
    } else {
      each_tile(pool, kernels.window, job, windows, block.width);
    }
  }

  void run(ThreadPool& pool, const Linear& job) {
    each_tile(pool, kernels.linear, job, (job.quads + 3) / 4, std::max(job.inputs, job.outputs));
  }

 private:
  // With fewer tasks than this, waiting for the last takes a good part of the time.
  static constexpr int kTasksPerThread = 8;
  static constexpr int kBatch = 16;  // tiles

  static int divide_up(int total, int size) { return (total + size - 1) / size; }

  static Span share(Index total, int index, int shares) {
    const int first = int(total * index / shares);
    return {first, int(total * (index + 1) / shares) - first};
  }

  template <class Task>
  void with_scratch(ThreadPool& pool, int count, int width, Task task) {
    const Index units = scratch_rows(width) * kTile;
    Unit* scratch = scratch_.reserve(units * pool.threads());
    pool.run(count, [&](int index, int thread) { task(index, scratch + thread * units); });
  }

  template <class Work>
  void each_tile(ThreadPool& pool, void (*pass)(const Work&, int, Unit*), const Work& work,
                 int tiles, int width) {
    with_scratch(pool, tiles, width, [&](int tile, Unit* scratch) { pass(work, tile, scratch); });
  }

  void in_steps(ThreadPool& pool, Job job, Span tiles) {
    const Block& block = *job.block;
    job.first_tile = tiles.first;
    job.workspace = workspace_.reserve(tiles.count * held_rows(block, pack) * kTile);
    const auto run = [&](Step step, int parts) {
      // A task takes one part of the weights over many tiles, unless that leaves threads idle.
      const int wanted = divide_up(kTasksPerThread * pool.threads(), parts);
      const int shares = std::clamp(wanted, divide_up(tiles.count, kBatch), tiles.count);
      with_scratch(pool, parts * shares, block.width, [&](int index, Unit* scratch) {
        const Span own = share(tiles.count, index % shares, shares);
        kernels.step(job, step, index / shares, {tiles.first + own.first, own.count}, scratch);
      });
    };
    const int slices = block.width / kSlice;
    run(Step::enter, 1);
    if (block.ffn == Ffn::split) run(Step::group, slices);
    if (block.ffn == Ffn::dense) {
      run(Step::expand, block.hidden / kSlice);
    } else {
      run(Step::branch, block.groups);
    }
    run(Step::contract, slices);
    run(Step::heads, slices);
    if (block.kind == Kind::global) run(Step::attend, slices);
    run(Step::leave, slices);
    if (block.exit == Exit::head) run(Step::head, 1);
  }

  AlignedBuffer scratch_, workspace_;
};

}  // namespace relume
