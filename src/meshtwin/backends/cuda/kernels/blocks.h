// A team's task, and its way through the blocks of K, with the partial sums where the chip would keep them.
#pragma once

#include "steps.h"

// Some rows of one panel of one product. The rows are the kernel's to choose, by `band`.
struct Task {
  int job, batch, band, place, panel;
  int first, end;  // positions among the blocks, in the job's order
  int turn;        // by which the panel shifts that order
  const int* slots;

  // Neighbours share their rows of A. False if there is nothing to do.
  INLINE bool find(const Problem& p, int bands) {
    int number = team_number();
    place = number % p.panel_count, number /= p.panel_count;
    band = number % bands, number /= bands;
    batch = number % p.batches(), job = number / p.batches();
    if (job >= p.job_count) return false;
    panel = p.panels ? p.panels[place] : place, slots = p.jobs + 4 * job;
    turn = p.turns ? p.turns[panel] : 0;
    first = p.spans[2 * job] * p.slice_blocks, end = p.spans[2 * job + 1] * p.slice_blocks;
    return first < end;
  }

  INLINE u32 carried(const Problem& p, int row, int column) const {
    if (!first || row >= p.rows) return 0;
    return load<u32>(p.carry.segment(slots[0], panel, Offset(batch) * p.rows + row) + 4 * column);
  }

  INLINE u32* sums(const Problem& p, int row) const {
    return p.sums + (((Offset(job) * p.panel_count + place) * p.batches() + batch) * p.rows + row) * 32;
  }
};

// A warp's register in shared memory. Each lane owns `Count` chunks, and moves a chunk in one instruction.
template <int Count, int Width>
struct Register {
  static constexpr int kCount = Count, kWidth = Width;
  struct alignas(4 * Width) Chunk {
    float values[Width];
  };
  Chunk chunks[Count][32];

  INLINE Chunk& own(int index) { return chunks[index][lane()]; }
};

// The packer's rounding of partial sums to a block format. A block lies in `Lanes` neighbouring lanes, each with `Run`
// of its values.
template <int Lanes, int Run>
INLINE void round_block(float (&values)[Run], int block_bits) {
  int top = 0;
  UNROLL for (int i = 0; i < Run; ++i) {
    values[i] = as_float((as_bits(zero_if_tiny(values[i])) + 0x10000) & 0xFFFE0000);
    top = max(top, field_of(values[i]));
  }
  UNROLL for (int bit = 1; bit < Lanes; bit *= 2) top = max(top, from_lane(top, lane() ^ bit));
  UNROLL for (int i = 0; i < Run; ++i) {
    const u32 bits = as_bits(values[i]),
              aligned = and_or(bits, 0x7FFFFF, 0x800000) >> min(top - field_of(values[i]), 31);
    const int q = min(int(aligned + 0x10000) >> 17, 127) >> (7 - block_bits);
    const float magnitude = q * power_of_two(1 - block_bits) * as_float(binades(top));
    values[i] = as_float(as_bits(magnitude) | (bits & 0x80000000));
  }
}

// Takes `partial` through the task's blocks. `multiply(register, first tile, end tile)` adds a block to a register, and
// `round_blocks()` packs `partial` to a block format and back. Only the first member may touch `partial` outside.
//
// With `l1_acc`, a block starts from zero, so each member of the team takes one. The packer's sums follow, in order.
template <class Sums, class Multiply, class RoundBlocks>
INLINE void take_blocks(const Problem& p, const Task& task, Sums& partial, Multiply multiply,
                        RoundBlocks round_blocks) {
  SHARED Sums all[kTeams][TEAM];
  Sums* const registers = all[team_in_block()];
  const int packed_end = p.slices * p.slice_blocks - !p.has_bias;  // the last block goes on from the sums, as they are
  const int independent_end = p.l1_acc ? min(task.end, packed_end) : 0;

  for (int position = task.first; position < task.end;) {
    const bool independent = position < independent_end;
    const int count = independent ? min(TEAM, independent_end - position) : 1;
    if (member() < count) {
      const int own = position + member(), place = own / p.slice_blocks + task.turn;
      const int slice = p.order[task.job * p.slices + (place < p.slices ? place : place - p.slices)];
      const int tile = (slice * p.slice_blocks + own % p.slice_blocks) * p.block_tiles;
      if (independent) {
        UNROLL for (int i = 0; i < Sums::kCount; ++i) registers[member()].own(i) = {};
      }
      const int end = min(tile + p.block_tiles, p.k_tiles());
      if (tile < end) multiply(independent ? registers[member()] : partial, tile, end);
    }
    if (independent) {
      team_sync();
      for (int i = member(); i < Sums::kCount; i += TEAM) {
        auto sum = partial.own(i);
        for (int other = 0; other < count; ++other) {
          const auto term = registers[other].own(i);
          UNROLL for (int j = 0; j < Sums::kWidth; ++j) {
            sum.values[j] += term.values[j];
            if (!FP32_DEST) sum.values[j] = nearest_bfloat16(sum.values[j]);
          }
        }
        partial.own(i) = sum;
      }
      team_sync();
    } else if (!FP32_DEST && p.partial_bits && position < packed_end && member() == 0) {
      round_blocks();
    }
    position += count;
  }
}
