// One warp adds 16 x 32 of A times 32 x 32 of W to a register, for any values.
//
// Each row of A, and each tile of W, has a scale of its own, since a softmax's weights span all of float32. The tensor
// cores take the rows that then lie in their window, and the warp takes each other row in integers.
//
// Defines: those of tensor_step.h, with one row tile.
#pragma once

#include "integers.h"
#include "tensor_step.h"

constexpr int kBandRows = 16;

// attention.py counts its bytes.
struct ATile {
  u32 values[kBandRows][32];
  // `prepare` makes these of the values.
  u32 fragments[kFragmentWords * 32];
  Exponents exponents[kBandRows];
};

// Both have longer rows than they need, so that a warp's fragments lie in different banks of shared memory.
struct alignas(16) WTile {
  unsigned short columns[32][40];  // bfloat16, which holds every format of K and V
};
struct alignas(16) RegisterTile {
  u32 rows[kBandRows][40];

  INLINE void clear() { UNROLL for (int row = 0; row < kBandRows; ++row) rows[row][lane()] = 0; }
};

// In a fragment of A or of the register, a lane has two neighbours of each 8 columns, in the rows that this gives.
INLINE int own_row(int half) { return lane() / 4 + 8 * half; }
INLINE int own_column(int group) { return 8 * group + lane() % 4 * 2; }

// Over the four lanes that share a row.
INLINE int row_max(int x) {
  x = max(x, from_lane(x, lane() ^ 1));
  return max(x, from_lane(x, lane() ^ 2));
}

// The values from row `rows` on are not read.
INLINE void prepare(ATile& tile, int rows) {
  u32 words[kFragmentWords];
  UNROLL for (int half = 0; half < 2; ++half) {
    float x[4][2];
    Extremes extremes;
    UNROLL for (int g = 0; g < 4; ++g) {
      const Byte* const row = (const Byte*)tile.values[own_row(half)];
      UNROLL for (int i = 0; i < 2; ++i) x[g][i] = own_row(half) < rows ? value_at<F32>(row, own_column(g) + i) : 0;
      extremes.take(pair_of(x[g][0], x[g][1]));
    }
    const Exponents exponents = extremes.over(row_max);
    if (lane() % 4 == 0) tile.exponents[own_row(half)] = exponents;
    UNROLL for (int g = 0; g < 4; ++g) {
      cut_pair(x[g][0], x[g][1], exponents.top, [&](int part, u32 pair) { words[8 * part + 2 * g + half] = pair; });
    }
  }
  UNROLL for (int i = 0; i < kFragmentWords; i += 4) {
    *(uint4*)(tile.fragments + fragment_word(lane(), i)) = {words[i], words[i + 1], words[i + 2], words[i + 3]};
  }
}

// Stored rows of an array. Those from `count` on are zeros.
struct Segments {
  const Byte* first;
  Offset stride;
  int format, count;
};

// A segment's values, two to a word. A nibble is taken as the top of a byte, so both block formats have 6 places.
INLINE void read_pairs(u32 (&pairs)[16], int format, const Byte* segment) {
  if (format == BF16) {
    UNROLL for (int i = 0; i < 16; i += 4) {
      const uint4 four = load<uint4>(segment + 4 * i);
      pairs[i] = four.x, pairs[i + 1] = four.y, pairs[i + 2] = four.z, pairs[i + 3] = four.w;
    }
    return;
  }
  UNROLL for (int half = 0; half < 2; ++half) {
    const Byte* const block = segment + (format == BF8 ? 16 * half : 0);
    const u32 shift = format == BF4 && half == 0 ? 4 : 0, mask = format == BF4 ? 0xF0F0 : 0xFFFF;
    const u32 scale = binades(segment[bytes_of(format) - 2 + half] - kBias - places_of(BF8));
    UNROLL for (int i = 0; i < 8; ++i) {
      const u32 two = load<unsigned short>(block + 2 * i) << shift & mask;
      const u32 first = as_bits(byte_as_float(two, 0)), second = as_bits(byte_as_float(two, 1));
      pairs[8 * half + i] = bytes(first ? first + scale : 0, second ? second + scale : 0, 0x7632);
    }
  }
}

// A lane takes a segment.
template <bool Transposed>
INLINE Exponents read(WTile& w, const Segments& from) {
  u32 pairs[16] = {};
  if (lane() < from.count) read_pairs(pairs, from.format, from.first + lane() * from.stride);
  Extremes extremes;
  UNROLL for (int i = 0; i < 16; ++i) {
    extremes.take(pairs[i]);
    if (!Transposed) w.columns[2 * i][lane()] = pairs[i], w.columns[2 * i + 1][lane()] = pairs[i] >> 16;
  }
  UNROLL for (int i = 0; i < 16 * Transposed; i += 4) {
    *(uint4*)&w.columns[lane()][2 * i] = {pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]};
  }
  return extremes.over(warp_max);
}

// One row, with a column for each lane.
INLINE u32 in_integers(u32 d, const u32 (&a)[32], const WTile& w, int minus_one_unit) {
  ROLLED for (int step = 0; step < 2 * FIDELITY_PHASES; ++step) {
    GroupSum first{}, second{};
    ROLLED for (int k = step % 2 * 16; k < step % 2 * 16 + 16; k += 8) {
      const auto weight = [&](int j) { return u32(w.columns[lane()][k + j]) << 16; };
      first = second, second = group_sum<8>([&](int j) { return a[k + j]; }, weight, step / 2);
    }
    d = integer_step(d, first, second, minus_one_unit);
  }
  return d;
}

struct Multiplier {
  WTile& w;
  RegisterTile& sums;
  u32 identities[16];
  int minus_one_unit;
  int strays;  // how many times a row has been taken in integers

  // Before and after, a lane may touch its own column of `sums`.
  template <bool Transposed>
  INLINE void add_product(const ATile& a, int rows, const Segments& from) {
    const Exponents of_w = read<Transposed>(w, from);
    warp_sync();
    int scales[2], stray[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const Exponents of_a = a.exponents[own_row(half)];
      scales[half] = of_a.top + of_w.top - 2 * kTop;
      Extremes extremes;
      UNROLL for (int g = 0; g < 4; ++g) {
        const uint2 two = own_sums(half, g);
        extremes.take(bytes(two.x, two.y, 0x7632));
      }
      const Exponents of_sums = extremes.over([](int own) { return own; });
      const auto resumes = [&](int exponent) { return can_resume(binades(kBias + exponent), scales[half], kFloor); };
      stray[half] = row_max(!(in_window(of_a, of_w) & resumes(of_sums.top) & resumes(of_sums.bottom)));
    }
    on_tensor_cores(a, of_w.top, scales, stray);
    warp_sync();
    if (!warp_max(stray[0] | stray[1])) return;
    ROLLED for (int row = 0; row < rows; ++row) {
      if (!from_lane(row < 8 ? stray[0] : stray[1], row % 8 * 4)) continue;
      sums.rows[row][lane()] = in_integers(sums.rows[row][lane()], a.values[row], w, minus_one_unit), ++strays;
    }
    warp_sync();
  }

  INLINE uint2& own_sums(int half, int group) { return *(uint2*)&sums.rows[own_row(half)][own_column(group)]; }

  // Stray rows go along, and touch no other. Their sums are left as they were.
  INLINE void on_tensor_cores(const ATile& tile, int w_top, const int (&scales)[2], const int (&stray)[2]) {
    u32 a[1][kFragmentWords];
    UNROLL for (int i = 0; i < kFragmentWords; i += 4) {
      const uint4 four = load<uint4>(tile.fragments + fragment_word(lane(), i));
      a[0][i] = four.x, a[0][i + 1] = four.y, a[0][i + 2] = four.z, a[0][i + 3] = four.w;
    }
    ROLLED for (int group = 0; group < 4; ++group) {
      Parts parts[4];
      UNROLL for (int g = 0; g < 4; ++g) {
        parts[g] = parts_of_doubled(doubled_pair(load<u32>(&w.columns[8 * group + lane() / 4][own_column(g)]), w_top));
      }
      Held held;
      float (&d)[4] = held[0].values;
      UNROLL for (int half = 0; half < 2; ++half) {
        const uint2 two = own_sums(half, group);
        d[2 * half] = held_from(two.x, scales[half]), d[2 * half + 1] = held_from(two.y, scales[half]);
      }
      multiply(held, a, parts, identities, minus_one_unit);
      UNROLL for (int half = 0; half < 2; ++half) {
        if (stray[half]) continue;
        own_sums(half, group) = {released(d[2 * half], scales[half]), released(d[2 * half + 1], scales[half])};
      }
    }
  }
};
