// Scratch memory for the threads.
#pragma once

#include <vector>

#include "types.h"

namespace relume {

// Memory that starts on a cache line. When more is asked for, its contents are lost.
class AlignedBuffer {
 public:
  Unit* reserve(Index units) {
    if (Index(lines_.size()) * kQuad < units) {
      lines_ = std::vector<Line>();  // free the old before making the new
      lines_.resize(units / kQuad + 1);
    }
    return lines_.data()->units;
  }

 private:
  struct alignas(64) Line {
    Unit units[kQuad];
  };
  std::vector<Line> lines_;
};

}  // namespace relume
