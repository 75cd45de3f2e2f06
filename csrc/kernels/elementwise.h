// Kernels that work a segment at a time: conversions, binary operations and a collective's sums.
#pragma once

#include "formats.h"

namespace meshtwin {
namespace {

// Cuts units `begin` to `end` of `out` into runs of rows within one panel.
template <class Visit>
INLINE void for_each_run(const Packed& out, int64_t begin, int64_t end, Visit visit) {
  int64_t slot = begin / out.rows / out.panels, panel = begin / out.rows % out.panels, row = begin % out.rows;
  while (begin < end) {
    const int64_t count = min(end - begin, out.rows - row);
    visit(slot, panel, row, row + count);
    begin += count, row = 0;
    if (++panel == out.panels) panel = 0, ++slot;
  }
}

INLINE Segment activate(const Activation& activation, const Segment& x) {
  return map([&](int i) { return activate(activation, x.v[i]); });
}

void convert(const ConvertCall& given, int64_t begin, int64_t end) {
  const ConvertCall call = given;
  for_each_run(call.out, begin, end, [&](int64_t slot, int64_t panel, int64_t first_row, int64_t end_row) {
    for (int64_t row = first_row; row < end_row; ++row) {
      Segment x = load_segment(call.x.format, segment_at(call.x, call.jobs[slot], panel, row));
      round_into(call.out.format, segment_at(call.out, slot, panel, row), activate(call.activation, x), call.x.format,
                 call.rounding);
    }
  });
}

INLINE Segment load_operand(const Packed& x, const uint8_t* from, const Activation& activation) {
  Segment values = load_segment(x.format, from);
  return is_set(activation) ? repacked(x.format, activate(activation, values)) : values;
}

void binary(const BinaryCall& given, int64_t begin, int64_t end) {
  const BinaryCall call = given;
  for_each_run(call.out, begin, end, [&](int64_t slot, int64_t panel, int64_t first_row, int64_t end_row) {
    for (int64_t row = first_row; row < end_row; ++row) {
      Segment a = load_operand(call.a, segment_at(call.a, call.jobs[2 * slot], panel, row), call.before_a);
      Segment b = load_operand(call.b, segment_at(call.b, call.jobs[2 * slot + 1], panel, row), call.before_b);
      Segment result = map([&](int i) { return combine(call.arithmetic, a.v[i], b.v[i]); });
      pack(call.out.format, segment_at(call.out, slot, panel, row), activate(call.after, result));
    }
  });
}

// Sums up to a tile's rows at once, so that the long chain of one row's hops overlaps with the others'.
template <Format format>
class TileSum {
 public:
  TileSum(const ReduceCall& call, int64_t panel, int64_t row, int rows)
      : call_(call), panel_(panel), row_(row), rows_(rows) {}

  void write(int64_t job, const int32_t* chains) {
    Segment left[kTile], right[kTile];
    const bool wide = call_.wide, has_left = chain(left, chains), has_right = chain(right, chains + call_.longest);
    const int32_t own = call_.own[job];
    for (int i = 0; i < rows_; ++i) {
      uint8_t* to = segment_at(call_.out, job, panel_, row_ + i);
      if (own != kNone) {
        Segment x = read(own, i);
        pack(format, to, map([&](int v) { return add_three(x.v[v], left[i].v[v], right[i].v[v], wide); }));
      } else if (has_left && has_right) {
        pack(format, to, map([&](int v) { return add(left[i].v[v], right[i].v[v], wide); }));
      } else {
        store_segment(format, to, has_left ? left[i] : right[i]);
      }
    }
  }

 private:
  INLINE Segment read(int32_t slot, int i) const {
    return load_segment(format, segment_at(call_.pool, slot, panel_, row_ + i));
  }

  // False, and zeros, if the chain is empty.
  bool chain(Segment* sums, const int32_t* slots) const {
    const bool present = call_.longest > 0 && slots[0] != kNone, wide = call_.wide;
    for (int i = 0; i < rows_; ++i) sums[i] = present ? read(slots[0], i) : Segment{};
    for (int64_t hop = 1; present && hop < call_.longest && slots[hop] != kNone; ++hop) {
      for (int i = 0; i < rows_; ++i) {
        Segment x = read(slots[hop], i);
        sums[i] = repacked(format, map([&](int v) { return add(sums[i].v[v], x.v[v], wide); }));
      }
    }
    return present;
  }

  const ReduceCall call_;
  const int64_t panel_, row_;
  const int rows_;
};

template <Format format>
void reduce_as(const ReduceCall& call, int64_t begin, int64_t end) {
  for_each_run(call.out, begin, end, [&](int64_t job, int64_t panel, int64_t row, int64_t end_row) {
    while (row < end_row) {
      const int64_t in_matrix = row % call.matrix_rows, tile = in_matrix / kTile * call.out.panels + panel;
      const int64_t rows = min(min(end_row - row, call.matrix_rows - in_matrix), kTile - in_matrix % kTile);
      const int64_t variant = tile / (call.wide ? 4 : 8) % call.variants;
      TileSum<format>(call, panel, row, int(rows))
          .write(job, call.chains + (job * call.variants + variant) * 2 * call.longest);
      row += rows;
    }
  });
}

void reduce(const ReduceCall& call, int64_t begin, int64_t end) {
  switch (call.out.format) {
    case Format::F32:
      return reduce_as<Format::F32>(call, begin, end);
    case Format::BF16:
      return reduce_as<Format::BF16>(call, begin, end);
    case Format::BF8:
      return reduce_as<Format::BF8>(call, begin, end);
    case Format::BF4:
      return reduce_as<Format::BF4>(call, begin, end);
  }
}

}  // namespace
}  // namespace meshtwin
