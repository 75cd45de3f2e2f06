// The chip's matmul, bit for bit, on NVIDIA's tensor cores.
//
// The chip rounds each product of a group of 8 to a multiple of 2^(T - 10), with ties away, where T is the group's
// largest exponent. A tensor core of Hopper or Blackwell also puts its 16 products on a grid before it adds them: it
// cuts them toward zero, 25 places below the largest exponent among them and C.
//
// 1. Two cuts make a rounding: round(x) = trunc(2x) - trunc(x). So a group's sum is a multiply by 2W plus one by -W.
// 2. A *ghost* sets the grid. A group fills 8 of the 16 places. In the other 8, B is an identity, and A holds a value
//    for each output whose product has the exponent T + 15. Those registers of A have the layout of the result, so a
//    lane supplies its own ghosts.
// 3. The ghost must go again, or the sum would lose its last two bits.
//    - Without DENORMAL, C holds the ghost and the identity is -1.
//    - With DENORMAL, the identity is the smallest denormal. Its exponent counts in full, but its value is 2^-7 of
//      that, so the first multiply can keep the ghost and the second cancel it. C is then free for the step's nudge.
//      This is right only if a product with a zero has no say in the grid, on which published models disagree.
// 4. T is a product too: of 2^(4 e(A)) and 2^(4 e(W)). Eight terms add less than 4 to the largest exponent, so a
//    quarter of the sum's exponent is T.
//
// A team takes 16 ROW_TILES rows of a panel. Defines, beside those of the headers: DENORMAL.
#include "scaling.h"
#include "weights.h"

// The exponent of a group without products.
constexpr int kFloor = -76;
// By how many binades the kept top of W may exceed the true one before the task starts again with that.
constexpr int kSlack = 4;

// Four tiles of 8 columns cover the panel. Column n of tile c is the panel's 4 n + c, so that one word of W serves all.
typedef Register<4 * ROW_TILES, 4> Sums;
typedef Sums::Chunk Held[ROW_TILES];

// A lane's two weights of a group and a column, scaled: twice their high parts, and -2^5 times their low parts.
struct Parts {
  u32 twice_high, minus_low;
};

// A lane's share of a group of a whole tile: two rows, and a column of each tile of 8.
struct WeightGroup {
  u32 first, second, third, fourth;

  INLINE void read(const Byte* rows, int w_top) {
    const auto word = [&](int index) { return load<u32>(rows + lane() % 4 * 2 * kWBytes + 4 * index); };
    const int n = lane() / 4;
    if (W_FORMAT == BF16) {
      first = word(2 * n), second = word(16 + 2 * n), third = word(2 * n + 1), fourth = word(17 + 2 * n);
      return;
    }
    // The integers of each row, and in `third` their units.
    first = word(n % kRowWords);
    second = bytes(word(kRowWords + n % kRowWords), word(kRowWords + 1 + n % kRowWords), 0x5432);
    if (W_FORMAT == BF4) first >>= n / 4 * 4, second >>= n / 4 * 4;
    const u32 exponents = bytes(word(kRowWords), word(2 * kRowWords), 0x0600 + 0x0101 * (n / 4)) & both(0xFF);
    third = add_or_zero2(exponents, both(kTop + 1 - places_of(W_FORMAT) - w_top)) << 7;
  }

  INLINE u32 doubled(int column, int w_top) const {
    if (W_FORMAT == BF16) {
      const u32 w = bytes(column < 2 ? first : third, column < 2 ? second : fourth, column % 2 ? 0x7632 : 0x5410);
      return fma2(w, both((kBias + kTop + 1 - w_top) << 7), 0);
    }
    // In the significand of 128, the other bits less the sign bit give the integer.
    const u32 q = bytes(first, second, 0x0400 + 0x0101 * column), sign = both(W_FORMAT == BF8 ? 128 : 8);
    const u32 whole = fma2(and_or(q, sign, both(0x4300)), both(0xBF80), and_or(q, sign - both(1), both(0x4300)));
    return fma2(whole, third, 0);
  }

  INLINE Parts parts(int column, int w_top) const {
    const u32 whole = doubled(column, w_top), high = whole & both(0xFFF8);
    return {high, fma2(fma2(high, both(0xBF80), whole), both(0xC180), 0)};  // times -1, and times -16
  }
};

// The same for weights that are read one by one.
INLINE Parts parts_of(float x, float y, int w_top) {
  const float scale = power_of_two(kTop + 1 - w_top);
  const auto high = [&](float w) { return as_float(as_bits(w * scale) & 0xFFF80000); };
  return {pair_of(high(x), high(y)), pair_of((x * scale - high(x)) * -16, (y * scale - high(y)) * -16)};
}

// One tile of K into 8 columns of the register. `identities` has a copy of the identity for each use, the second of
// each two with the other sign if DENORMAL. They come from memory so that the compiler keeps each beside its weights,
// and copies none.
INLINE void multiply(Held& held, const u32 (&a)[ROW_TILES][kFragmentWords], const Parts (&w)[4],
                     const u32 (&identities)[16], int minus_one_unit) {
  u32 ghosts[ROW_TILES][4][2], twice[2][4], minus[2][4];
  float tops[ROW_TILES][2][4];

  UNROLL for (int g = 0; g < 4; ++g) {
    twice[0][g] = w[g].twice_high, minus[0][g] = fma2(w[g].twice_high, both(0xBF00), 0);  // times -1/2
    minus[1][g] = w[g].minus_low, twice[1][g] = fma2(w[g].minus_low, both(0xC000), 0);    // times -2
  }
  UNROLL for (int half = 0; half < 2; ++half) {
    u32 found[ROW_TILES][2][2];  // the top byte of each sum of powers, which is twice T and a constant, or one more
    UNROLL for (int i = 0; i < 2; ++i) {
      const int g = 2 * half + i;
      const u32 powers = add_or_zero2(w[g].twice_high & both(0x7F80), both((kOperandWindow - kBias - kTop) * 128)) * 4;
      UNROLL for (int r = 0; r < ROW_TILES; ++r) {
        float sums[4];
        mma8(sums, a[r][8 * kPowers + 2 * g], a[r][8 * kPowers + 2 * g + 1], powers);
        UNROLL for (int j = 0; j < 2; ++j) {
          found[r][i][j] = bytes(as_bits(sums[2 * j]), as_bits(sums[2 * j + 1]), 0xF7B3);
          ghosts[r][g][j] = found[r][i][j] * 64 + both((kFloor + 15 + kBias + (DENORMAL ? 126 : 0)) << 7);
        }
      }
    }
    UNROLL for (int r = 0; r < ROW_TILES; ++r) UNROLL for (int j = 0; j < 2; ++j) {
      const u32 larger = max2(found[r][0][j], found[r][1][j]);
      tops[r][half][2 * j] = as_float(larger * (64 << 16) + binades(kBias + kFloor + kLead));
      tops[r][half][2 * j + 1] = as_float(larger * 64 + binades(kBias + kFloor + kLead));
    }
  }

  UNROLL for (int step = 0; step < 2 * FIDELITY_PHASES; ++step) {
    const int phase = step / 2, turn = turn_after(step);
    UNROLL for (int r = 0; r < ROW_TILES; ++r) {
      float (&d)[4] = held[r].values;
      float anchors[4], nudges[4], sums[2][4] = {};
      UNROLL for (int i = 0; i < 4; ++i) {
        anchors[i] = step_anchor(d[i], tops[r][step % 2][i]);
        nudges[i] = FP32_DEST || !DENORMAL ? 0 : anchors[i] * kNudge;
      }
      UNROLL for (int i = 0; i < 2 * has_products(phase); ++i) {
        const int g = step % 2 * 2 + i;
        const u32 *part = a[r] + 8 * (phase < 2 || !A_HAS_LOW ? kHighParts : kLowParts) + 2 * g, *ghost = ghosts[r][g];
        const u32* identity = identities + phase % 2 * 8 + 2 * g;
        const auto mma = [&](float (&out)[4], bool second, const float (&c)[4]) {
          mma16(out, part[0], part[1], ghost[0], ghost[1], (second ? minus : twice)[phase % 2][g], identity[second], c);
        };
        float finer[4];
        if (DENORMAL) {
          mma(finer, false, nudges), mma(sums[i], true, finer);
          continue;
        }
        float c[4];
        UNROLL for (int j = 0; j < 4; ++j) c[j] = as_float(j % 2 ? ghost[j / 2] & 0xFFFF0000 : ghost[j / 2] << 16);
        mma(finer, false, c), mma(sums[i], true, c);
        UNROLL for (int j = 0; j < 4; ++j) {
          sums[i][j] += finer[j];
          if (!FP32_DEST) sums[i][j] = fma_down(anchors[j], kNudge, sums[i][j]);
        }
      }
      UNROLL for (int i = 0; i < 4; ++i) {
        d[i] = FP32_DEST ? wide_step(d[i], anchors[i], sums[0][i], sums[1][i], turn, minus_one_unit)
                         : narrow_step(d[i], anchors[i], sums[0][i], sums[1][i], turn);
      }
    }
  }
}

// Adds these tiles to a register. It waits in shared memory, so that the loop over columns can stay rolled.
INLINE void multiply_block(const Problem& p, Sums& sums, Offset row_tile, Weights w, int w_top, int tile, int end,
                           const u32 (&identities)[16], Extremes& of_w) {
  const int minus_one_unit = minus_one_unit_of(p);
  for (w.next(tile); tile < end; ++tile, w.next()) {
    u32 a[ROW_TILES][kFragmentWords];
    WeightGroup groups[4];
    w.prefetch_ahead(p.block_tiles);
    if (W_LAYOUT == WHOLE_TILES) {
      w.measure(of_w);
      UNROLL for (int g = 0; g < 4; ++g) groups[g].read(w.tile + 8 * g * kWBytes, w_top);
    }
    UNROLL for (int r = 0; r < ROW_TILES; ++r) UNROLL for (int i = 0; i < kFragmentWords; i += 2) {
      const uint2 two = load<uint2>(fragments_of(p, row_tile + r, tile) + fragment_word(lane(), i));
      a[r][i] = two.x, a[r][i + 1] = two.y;
    }
    ROLLED for (int column = 0; column < 4; ++column) {
      Parts parts[4];
      UNROLL for (int g = 0; g < 4; ++g) {
        if (W_LAYOUT == WHOLE_TILES) {
          parts[g] = groups[g].parts(column, w_top);
        } else {
          const int k = 8 * g + lane() % 4 * 2, n = lane() / 4 * 4 + column;
          const float x = w.at(k, n), y = w.at(k + 1, n);
          of_w.take(pair_of(x, y)), parts[g] = parts_of(x, y, w_top);
        }
      }
      Held held;
      UNROLL for (int r = 0; r < ROW_TILES; ++r) held[r] = sums.own(column * ROW_TILES + r);
      multiply(held, a, parts, identities, minus_one_unit);
      UNROLL for (int r = 0; r < ROW_TILES; ++r) sums.own(column * ROW_TILES + r) = held[r];
    }
  }
}

// A lane owns 8 neighbouring columns of every eighth row. Calls `visit(row in the band, first column, values)`.
template <class Visit>
INLINE void each_run(Sums& sums, Visit visit) {
  ROLLED for (int run = 0; run < 2 * ROW_TILES; ++run) {
    const auto place = [&](int i) -> float& {
      return sums.own(i % 4 * ROW_TILES + run / 2).values[run % 2 * 2 + i / 4];
    };
    float values[8];
    UNROLL for (int i = 0; i < 8; ++i) values[i] = place(i);
    visit(8 * run + lane() / 4, lane() % 4 * 8, values);
    UNROLL for (int i = 0; i < 8; ++i) place(i) = values[i];
  }
}

// Whether the scaled products stay above the floor, and the chip would neither flush nor overflow.
INLINE bool in_window(Exponents a, Exponents w) {
  const int a_span = a.top - a.bottom, w_span = w.top - w.bottom;
  if (max(a_span, w_span) > kOperandWindow || 2 * kTop - a_span - w_span < lowest_product(kFloor)) return false;
  return min(a.top, w.top) >= -60 && max(a.top, w.top) <= 60 && a.top + w.top >= -40 && a.top + w.top <= 80;
}

// The largest exponent of the task's panel must be known before its first product. It is kept from call to call, in a
// byte for each 512 of W. That is only a hint, since W may have been written: the task checks it as it goes.
INLINE Byte& kept_top(const Problem& p, const Weights& w) { return p.w_tops[(w.tile - p.w.data) / 512]; }

INLINE int measured_top(Weights w) {
  Extremes extremes;
  for (w.next(member()); w.rows > 0; w.next(TEAM)) w.measure(extremes);
  return Weights::exponents(extremes).top;
}

// Twelve warps on a multiprocessor leave each thread 168 registers. Longer steps would spill, and get 255.
constexpr int kResidentWarps = ROW_TILES > 1 && (FP32_DEST || FIDELITY_PHASES > 2) ? 8 : 12;

KERNEL(tensor_cores, 32 * kWarps, kResidentWarps / kWarps)(const Problem p) {
  Task task;
  if (!task.find(p, bands_of(p))) return;
  SHARED Sums partials[kTeams];
  Sums& partial = partials[team_in_block()];
  const Weights w(p, task, 0);
  const Offset matrix = Offset(task.slots[1]) * p.a_batches + task.batch % p.a_batches;
  const Offset row_tile = (matrix * bands_of(p) + task.band) * ROW_TILES;
  const int first_row = task.band * 16 * ROW_TILES;
  const auto exponents_of = [&](int row) { return ((const Exponents*)p.row_exponents)[16 * row_tile + row]; };
  u32 identities[16];
  UNROLL for (int i = 0; i < 16; ++i) identities[i] = p.identity[32 * i + lane()];

  int w_top = p.knows_w ? team_max(kept_top(p, w)) - kBias : measured_top(w);
  Exponents seen;
  bool resumes;
  for (bool again = false;; again = true) {
    resumes = true;
    if (member() == 0) {
      each_run(partial, [&](int row, int column, float (&values)[8]) {
        const int scale = exponents_of(row).top + w_top - 2 * kTop;
        UNROLL for (int i = 0; i < 8; ++i) {
          const u32 sum = task.carried(p, first_row + row, column + i);
          values[i] = held_from(sum, scale), resumes &= can_resume(sum, scale, kFloor);
        }
      });
    }
    Extremes of_w;
    take_blocks(
        p, task, partial,
        [&](Sums& sums, int tile, int end) {
          multiply_block(p, sums, row_tile, w, w_top, tile, end, identities, of_w);
        },
        [&] { each_run(partial, [&](int, int, float (&values)[8]) { round_block<2>(values, p.partial_bits); }); });
    seen = Weights::exponents(of_w);
    if (again || (seen.top <= w_top && w_top <= seen.top + kSlack)) break;
    w_top = seen.top;
  }

  if (member() > 0) return;
  if (lane() == 0) kept_top(p, w) = w_top + kBias;
  const bool sound = !warp_max(!resumes) && seen.top <= w_top;
  each_run(partial, [&](int row, int column, float (&values)[8]) {
    if (first_row + row >= p.rows) return;
    const Exponents of_a = exponents_of(row);
    const bool stands = sound && in_window(of_a, {w_top, seen.bottom});
    u32 words[8];
    UNROLL for (int i = 0; i < 8; ++i) words[i] = stands ? released(values[i], of_a.top + w_top - 2 * kTop) : kStray;
    uint4* const place = (uint4*)(task.sums(p, first_row + row) + column);
    place[0] = {words[0], words[1], words[2], words[3]}, place[1] = {words[4], words[5], words[6], words[7]};
  });
}
