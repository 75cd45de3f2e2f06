// Rows never affect each other, so a product needs each distinct row of A once. A decode step that pads one user to 32
// rows has little but zeros and copies. Finding them reads A, which is small beside the product's work.
#pragma once

#include <cstring>
#include <map>

#include "schedule.h"

namespace meshtwin {

// One matrix of A, as the bytes of its rows.
struct RowBytes {
  const Packed& a;
  int64_t slot, first, count;

  const uint8_t* at(int64_t panel, int64_t row) const { return segment_at(a, slot, panel, first + row); }

  // Of every `step`th panel. Zeros give 0. A block format's segment ends with 2 bytes past its last word.
  std::vector<uint64_t> hashes(int64_t step) const {
    constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;
    const int bytes = segment_bytes(a.format);
    std::vector<uint64_t> result(count);
    for (int64_t panel = 0; panel < a.panels; panel += step) {
      for (int64_t row = 0; row < count; ++row) {
        const uint8_t* const from = at(panel, row);
        uint64_t hash = result[row] + from[bytes - 1] * 256 + from[bytes - 2], word;
        for (int i = 0; i + 8 <= bytes; i += 8)
          std::memcpy(&word, from + i, 8), hash = (hash ^ hash >> 29 ^ word) * kOdd;
        result[row] = hash;
      }
    }
    return result;
  }

  // `other` may be kNone, for a row of zeros.
  bool equal(int64_t row, int64_t other) const {
    static constexpr uint8_t kZeros[segment_bytes(Format::F32)] = {};
    for (int64_t panel = 0; panel < a.panels; ++panel) {
      if (std::memcmp(at(panel, row), other == kNone ? kZeros : at(panel, other), segment_bytes(a.format)))
        return false;
    }
    return true;
  }

  // At least so many rows are distinct and not zero, by a glance at a few panels.
  int64_t fewest_distinct() const {
    std::vector<uint64_t> seen = hashes(ceil_div(a.panels, 3));
    std::sort(seen.begin(), seen.end());
    return std::unique(seen.begin(), seen.end()) - seen.begin() - (seen.front() == 0);
  }
};

struct DistinctRows {
  std::vector<int64_t> rows;    // the first of each kind but zeros
  std::vector<int64_t> places;  // of each row's kind among those, or kNone for zeros

  explicit DistinctRows(const RowBytes& matrix) {
    std::map<uint64_t, int64_t> known{{0, kNone}};
    for (const uint64_t hash : matrix.hashes(1)) {
      const int64_t row = int64_t(places.size()), next = int64_t(rows.size());
      const int64_t place = known.try_emplace(hash, next).first->second;
      const bool repeats = place != next && matrix.equal(row, place == kNone ? kNone : rows[place]);
      places.push_back(repeats ? place : next);
      if (!repeats) rows.push_back(row);
    }
  }
};

// A packed array of its own, which starts as zeros.
struct OwnedArray : Packed {
  std::vector<uint8_t> bytes;

  OwnedArray(int64_t slots, int64_t panels, int64_t rows, Format format)
      : Packed{nullptr, slots, panels, rows, 0, 0, segment_bytes(format), format},
        bytes(slots * panels * rows * row_stride) {
    data = bytes.data(), panel_stride = rows * row_stride, slot_stride = panels * panel_stride;
  }
};

// The distinct rows make a product of their own, and so does one row of zeros, which reads no weights. Every row of the
// result is then a copy from one of the two.
inline bool run_distinct_rows(const Team& team, const Kernels& kernels, const MatmulCall& call) {
  const int64_t batches = std::max(call.a_batches, call.w_batches), rows = call.out.rows / batches;
  const int64_t worthwhile = rows * 3 / 4;
  bool whole = !call.panels;
  for (int64_t job = 0; call.spans && job < call.job_count; ++job) {
    whole &= call.spans[2 * job + 1] - call.spans[2 * job] == call.slices;
  }
  if (rows < 2 || call.job_count == 0 || !whole || call.bias.rows > 1) {
    return run_matmul(team, kernels, call);
  }

  std::map<int32_t, int32_t> slots;
  std::vector<MatmulJob> jobs(call.jobs, call.jobs + call.job_count);
  std::vector<RowBytes> matrices;
  for (size_t i = 0; i < jobs.size(); ++i) {
    const auto [slot, is_new] = slots.try_emplace(jobs[i].a, int32_t(slots.size()));
    for (int64_t batch = 0; is_new && batch < call.a_batches; ++batch) {
      matrices.push_back({call.a, jobs[i].a, batch * rows, rows});
      if (matrices.back().fewest_distinct() > worthwhile) return run_matmul(team, kernels, call);
    }
    jobs[i].out = int32_t(i), jobs[i].a = slot->second;
  }
  const std::vector<DistinctRows> found(matrices.begin(), matrices.end());
  int64_t most = 0, zeros = 0;
  for (const DistinctRows& each : found) {
    most = std::max(most, int64_t(each.rows.size()));
    zeros |= std::count(each.places.begin(), each.places.end(), kNone) > 0;
  }
  if (most > worthwhile) return run_matmul(team, kernels, call);

  const int64_t slot_count = int64_t(slots.size()), panels = call.out.panels;
  const OwnedArray a(slot_count, call.a.panels, most * call.a_batches, call.a.format);
  const OwnedArray zero_a(slot_count, call.a.panels, zeros * call.a_batches, call.a.format);
  const OwnedArray out(call.job_count, panels, most * batches, call.out.format);
  const OwnedArray zero_out(call.job_count, panels, zeros * batches, call.out.format);
  for (int64_t i = 0; i < int64_t(found.size()); ++i) {
    for (int64_t panel = 0; panel < a.panels; ++panel) {
      uint8_t* to = segment_at(a, i / call.a_batches, panel, i % call.a_batches * most);
      for (const int64_t row : found[i].rows)
        std::memcpy(to, matrices[i].at(panel, row), a.row_stride), to += a.row_stride;
    }
  }
  const auto multiply = [&](const Packed& left, const Packed& result) {
    MatmulCall part = call;
    part.jobs = jobs.data(), part.a = left, part.out = result;
    return run_matmul(team, kernels, part);
  };
  if (!multiply(a, out) || !multiply(zero_a, zero_out)) return false;

  constexpr int64_t kSegmentsPerTask = 1 << 12;
  const int64_t count = call.job_count * panels, step = ceil_div(kSegmentsPerTask, call.out.rows);
  return run_tasks(team, ceil_div(count, step), [&](int64_t task, int) {
    for (int64_t i = task * step; i < std::min(count, (task + 1) * step); ++i) {
      const int64_t job = i / panels, panel = i % panels;
      for (int64_t batch = 0, row = 0; batch < batches; ++batch) {
        for (const int64_t place : found[jobs[job].a * call.a_batches + batch % call.a_batches].places) {
          const uint8_t* const from = place == kNone ? segment_at(zero_out, job, panel, batch)
                                                     : segment_at(out, job, panel, batch * most + place);
          std::memcpy(segment_at(call.out, call.jobs[job].out, panel, row++), from, out.row_stride);
        }
      }
    }
  });
}

}  // namespace meshtwin
