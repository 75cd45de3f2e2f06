// The kernels that round nothing: copying slots, and ranking keys. They need no vector code.
#pragma once

#include <cstring>

#include "schedule.h"

namespace meshtwin {

struct CopyCall {
  Packed out, source;
  const int32_t* picks;
};

// A unit is one panel of one slot.
inline void copy_panels(const CopyCall& call, int64_t begin, int64_t end) {
  const int64_t bytes = segment_bytes(call.out.format);
  const bool in_one_piece = call.out.row_stride == bytes && call.source.row_stride == bytes;
  const int64_t rows = in_one_piece ? call.out.rows : 1;
  for (int64_t unit = begin; unit < end; ++unit) {
    const int64_t slot = unit / call.out.panels, panel = unit % call.out.panels, pick = call.picks[slot];
    for (int64_t row = 0; row < call.out.rows; row += rows) {
      uint8_t* const to = segment_at(call.out, slot, panel, row);
      if (pick == kNone) {
        std::memset(to, 0, rows * bytes);
      } else {
        std::memmove(to, segment_at(call.source, pick, panel, row), rows * bytes);
      }
    }
  }
}

// A key and its column make one number, so that equal keys stay in order.
inline void select_row(const Packed& out, const Packed& keys, int64_t slot, int64_t row, int64_t width, int64_t count,
                       uint64_t* order) {
  for (int64_t first = 0; first < width; first += kTile) {
    uint32_t words[kTile];
    std::memcpy(words, segment_at(keys, slot, first / kTile, row), sizeof words);
    for (int lane = 0; lane < kTile; ++lane)
      order[first + lane] = uint64_t{words[lane] ^ 1u << 31} << 32 | (first + lane);
  }
  if (count < width / 8) {
    std::partial_sort(order, order + count, order + width);
  } else {
    std::sort(order, order + width);
  }
  for (int64_t first = 0; first < count; first += kTile) {
    uint32_t columns[kTile] = {};
    for (int lane = 0; lane < kTile && first + lane < count; ++lane) columns[lane] = uint32_t(order[first + lane]);
    std::memcpy(segment_at(out, slot, first / kTile, row), columns, sizeof columns);
  }
}

inline bool run_select(const Team& team, const Packed& out, const Packed& keys, int64_t width, int64_t count) {
  constexpr int64_t kKeysWorthATask = 1 << 14;
  const int64_t rows = keys.slots * keys.rows, step = ceil_div(kKeysWorthATask, width), tasks = ceil_div(rows, step);
  const Scratch scratch(std::min<int64_t>(team.threads, tasks), keys.panels * kTile * sizeof(uint64_t));
  return run_tasks(team, tasks, [&](int64_t task, int thread) {
    for (int64_t i = task * step; i < std::min(rows, (task + 1) * step); ++i) {
      select_row(out, keys, i / keys.rows, i % keys.rows, width, count,
                 reinterpret_cast<uint64_t*>(scratch.of(thread)));
    }
  });
}

}  // namespace meshtwin
