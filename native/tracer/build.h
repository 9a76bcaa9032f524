// Building a BVH on the CPU, with the binned surface area heuristic (SAH).
#pragma once

#include <algorithm>
#include <numeric>

#include "records.h"

namespace relume::tracer {

struct Box {
  Vec3 low = grey(kHuge), high = grey(-kHuge);

  void grow(const Box& other) {
    low = min(low, other.low);
    high = max(high, other.high);
  }
  Vec3 centre() const { return (low + high) * .5f; }
  float half_area() const {
    const Vec3 size = high - low;
    return size.x < 0 ? 0 : size.x * size.y + size.y * size.z + size.z * size.x;
  }
};

// Reorders the items so that the left child's come first, and returns their count.
inline int split(const Box* boxes, int32_t* items, int count) {
  constexpr int kBins = 12;
  Box centres;
  for (int i = 0; i < count; i++)
    centres.grow({boxes[items[i]].centre(), boxes[items[i]].centre()});
  const auto bin_of = [&](int item, float Vec3::* axis) {
    const float extent = centres.high.*axis - centres.low.*axis + 1e-12f;
    const float share = (boxes[item].centre().*axis - centres.low.*axis) / extent;
    return int((kBins - .001f) * saturate(share));
  };

  float best_cost = kHuge;
  float Vec3::* best_axis = nullptr;
  int best_bin = 0;
  for (const auto axis : {&Vec3::x, &Vec3::y, &Vec3::z}) {
    Box bins[kBins], left, right;
    int counts[kBins] = {}, on_left = 0;
    float right_areas[kBins];
    for (int i = 0; i < count; i++) {
      const int bin = bin_of(items[i], axis);
      bins[bin].grow(boxes[items[i]]);
      counts[bin]++;
    }
    for (int bin = kBins - 1; bin > 0; bin--) {
      right.grow(bins[bin]);
      right_areas[bin] = right.half_area();
    }
    for (int bin = 1; bin < kBins; bin++) {
      left.grow(bins[bin - 1]);
      on_left += counts[bin - 1];
      const float cost =
          left.half_area() * float(on_left) + right_areas[bin] * float(count - on_left);
      if (on_left && on_left < count && cost < best_cost) {
        best_cost = cost;
        best_axis = axis;
        best_bin = bin;
      }
    }
  }
  if (!best_axis) return count / 2;  // all centres coincide
  const auto goes_left = [&](int item) { return bin_of(item, best_axis) < best_bin; };
  return int(std::partition(items, items + count, goes_left) - items);
}

// `nodes` has room for twice `count`. Leaves index `order`. Returns the count of nodes.
inline int build(const Box* boxes, int count, int leaf_size, Node* nodes, int32_t* order) {
  std::iota(order, order + count, 0);
  nodes[0] = {{}, 0, {}, count};
  int used = 1;
  for (int index = 0; index < used; index++) {
    Node& node = nodes[index];
    Box bounds;
    for (int i = 0; i < node.count; i++) bounds.grow(boxes[order[node.first + i]]);
    node.low = bounds.low - grey(1e-5f);
    node.high = bounds.high + grey(1e-5f);
    if (node.count <= leaf_size) continue;
    const int on_left = split(boxes, order + node.first, node.count);
    nodes[used] = {{}, node.first, {}, on_left};
    nodes[used + 1] = {{}, node.first + on_left, {}, node.count - on_left};
    node.first = used;
    node.count = 0;
    used += 2;
  }
  return used;
}

}  // namespace relume::tracer
