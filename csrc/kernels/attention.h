// Some rows of queries against their keys, chunk by chunk. programs/attention.py defines a chunk's work, and has the
// names.
#pragma once

#include "matmul_tile.h"
#include "matmul_transposed.h"
#include "vector_unit.h"

namespace meshtwin {
namespace {

constexpr uint32_t kHidden = kSign | kExponent;

// Each row has a segment for each tile of a chunk's scores, and for each panel of the output and of this chunk's.
// Then come the maximum, the sums, this chunk's sums, the factor and the register.
INLINE int64_t attention_segments(const AttentionCall& call) { return call.longest_chunk + 2 * call.q.panels + 5; }

INLINE int64_t attention_a_bytes(const AttentionCall& call) {
  return a_tile_bytes({true, false, true}, call.state.rows);
}

int64_t attention_scratch_bytes(const AttentionCall& call) {
  const int64_t a_tiles = call.q.panels + call.longest_chunk;
  return sizeof(WTile) + attention_segments(call) * call.state.rows * sizeof(Segment) +
         a_tiles * (attention_a_bytes(call) + 1);
}

INLINE U to_bf16(U x) { return packer_round(x, 8); }

// The packer adding into memory.
INLINE U packer_sum(U a, U b, bool fp32_dest) {
  const U sum = fit(vector_sum<false>(a, b));
  return fp32_dest ? sum : round_even_to_bf16(sum);
}

class AttentionKernel {
 public:
  AttentionKernel(const AttentionCall& call, int64_t task, uint8_t* scratch)
      : call_(call),
        task_(call.tasks[task]),
        rows_(task_.rows),
        panels_(int(call.q.panels)),
        fp32_dest_(call.how.fp32_dest),
        float32_sums_(fp32_dest_ && !call.decode && !call.bfloat16_sums),
        q_cut_(cut_of(call.q.format, call.how)),
        p_cut_(cut_of(Format::F32, call.how)),
        w_tile_(*reinterpret_cast<WTile*>(scratch)),
        out_(reinterpret_cast<Segment*>(scratch + sizeof(WTile))),
        sums_(out_ + panels_ * rows_),
        maxima_(sums_ + rows_),
        fresh_out_(maxima_ + rows_),
        fresh_sums_(fresh_out_ + panels_ * rows_),
        factors_(fresh_sums_ + rows_),
        register_(factors_ + rows_),
        scores_(register_ + rows_),
        a_tiles_(reinterpret_cast<uint8_t*>(scores_ + call.longest_chunk * rows_)),
        kinds_(reinterpret_cast<Kind*>(a_tiles_ + (panels_ + call.longest_chunk) * attention_a_bytes(call))) {}

  void run() {
    std::memset(out_, 0, (panels_ + 1) * rows_ * sizeof(Segment));
    for (int row = 0; row < rows_; ++row) maxima_[row] = map([](int) { return splat(kHidden); });
    for (int panel = 0; panel < panels_; ++panel) kinds_[panel] = read_a(queries(panel), q_cut_, a_tile(panel, q_cut_));
    for (int64_t tile = task_.first; tile < task_.end; tile += task_.chunk) {
      take_chunk(tile, int(min<int64_t>(task_.chunk, task_.end - tile)), task_.resumed || tile > task_.first);
    }
    for (int row = 0; row < call_.state.rows; ++row) {
      for (int panel = 0; panel < panels_ + 2; ++panel) {
        store(segment_at(call_.state, task_.state, panel, row), row < rows_ ? out_[panel * rows_ + row] : Segment{});
      }
    }
  }

 private:
  // Where a tile of keys lies. Keys that are not stored are zeros.
  struct Keys {
    int64_t row;
    int count;
  };

  // Tiles that are hidden from every row have the weight 0, and need no work.
  void take_chunk(int64_t first, int count, bool rescales) {
    const int64_t lowest = task_.lowest, highest = min<int64_t>(last_key(rows_ - 1), task_.limit - int64_t{1});
    const int begin = int(min<int64_t>(max<int64_t>((lowest >> 5) - first, 0), count));
    const int end = int(max<int64_t>(min<int64_t>((highest >> 5) + 1 - first, count), begin));
    for (int i = begin; i < end; ++i) score(first + i, scores_ + i * rows_);
    for (int row = 0; row < rows_; ++row) weigh(row, begin, end);
    if (call_.decode) sum_on_matrix_unit(begin, end);
    for (int i = begin; i < end; ++i) kinds_[panels_ + i] = read_a(weights(i), p_cut_, a_tile(panels_ + i, p_cut_));
    int piece = task_.piece ? min(task_.piece, count) : count;
    while (count % piece) --piece;
    for (int panel = 0; panel < panels_; ++panel) mix(panel, first, begin, end, piece);
    if (!rescales) return (void)std::memcpy(out_, fresh_out_, (panels_ + 1) * rows_ * sizeof(Segment));
    for (int row = 0; row < rows_; ++row) rescale(row);
  }

  INLINE int64_t last_key(int row) const { return task_.highest + int64_t{call_.decode ? 0 : row}; }

  NOINLINE void score(int64_t tile, Segment* scores) {
    std::memset(scores, 0, rows_ * sizeof(Segment));
    const Keys keys = keys_of(tile);
    bool ordinary = true;
    for (int panel = 0; panel < panels_ && keys.count; ++panel) {
      if (kinds_[panel] == Kind::Zero) continue;
      const uint8_t* const from = segment_at(call_.k, task_.k, panel, keys.row);
      transpose_tile(call_.k.format, from, call_.k.row_stride, keys.count, reinterpret_cast<Segment*>(tile_));
      ordinary = product<Format::F32>(queries(panel), q_cut_, panel, tile_, scores, ordinary);
    }
    const bool masked = task_.mask != kNone && tile < call_.mask.panels;
    for (int row = 0; row < rows_; ++row) {
      Segment& s = scores[row];
      if (call_.how.fast) s = in_register(s, fp32_dest_);
      if (fp32_dest_ && !float32_sums_) s = map([&](int i) { return to_bf16(s.v[i]); });
      if (masked)
        add_mask(s, load_segment(call_.mask.format, segment_at(call_.mask, task_.mask, tile, task_.mask_row + row)));
      const int64_t left = tile * kTile, from = task_.lowest + int64_t{call_.decode ? 0 : row} - left;
      const int64_t to = min<int64_t>(last_key(row), task_.limit - int64_t{1}) - left;
      if (from <= 0 && to >= kTile - 1) continue;
      const int32_t low = int32_t(min<int64_t>(max<int64_t>(from, 0), kTile));
      const int32_t high = int32_t(min<int64_t>(max<int64_t>(to, -1), kTile));
      s = map([&](int i) {
        return (I(column_numbers(i)) >= low) & (I(column_numbers(i)) <= high) ? s.v[i] : splat(kHidden);
      });
    }
  }

  INLINE void add_mask(Segment& s, const Segment& mask) const {
    s = map([&](int i) {
      if (call_.decode) return to_bf16(add(s.v[i], mask.v[i], fp32_dest_));
      return fp32_dest_ ? add(s.v[i], mask.v[i], true) : packer_sum(s.v[i], mask.v[i], false);
    });
  }

  // From one row's scores to its weights, its new maximum and its factor. In prefill, also to the weights' sums.
  NOINLINE void weigh(int row, int begin, int end) {
    const U old = maxima_[row].v[0];
    I top = ordered(I(old));
    for (int i = begin; i < end; ++i) {
      UNROLL for (const U each : scores_[i * rows_ + row].v) top = max(top, ordered(I(chop<8>(each))));
    }
    int32_t largest = top[0];
    UNROLL for (int lane = 1; lane < kLanes; ++lane) largest = max(largest, top[lane]);
    const U maximum = U(ordered(splat(largest))), below = maximum ^ kSign;
    maxima_[row] = map([&](int) { return maximum; });
    factors_[row].v[0] = splat(call_.factors[add(old, below, fp32_dest_)[0] >> call_.table_shift]);
    Segment total{};
    for (int i = begin; i < end; ++i) {
      Segment& s = scores_[i * rows_ + row];
      uint32_t words[kTile];
      store(words, map([&](int v) { return add(s.v[v], below, fp32_dest_) >> call_.table_shift; }));
      UNROLL for (uint32_t& each : words) each = call_.weights[each];
      s = load<Segment>(words);
      if (call_.decode) continue;
      total = i == begin ? s : map([&](int v) { return packer_sum(total.v[v], s.v[v], float32_sums_); });
    }
    fresh_sums_[row] = total;
  }

  // Floats as integers in the same order, and back.
  static INLINE I ordered(I x) { return x ^ I(U(x >> 31) >> 1); }

  // The weights times a column of ones. A lane takes a row.
  NOINLINE void sum_on_matrix_unit(int begin, int end) {
    const U one = splat(kOne);
    const int fidelity_phases = call_.how.fidelity_phases;
    for (int row = 0; row < rows_; row += kLanes) {
      const int count = min(kLanes, rows_ - row);
      U total{}, columns[kTile];
      for (int i = begin; i < end; ++i) {
        for (int v = 0; v < kVectors; ++v) {
          U* const square = columns + v * kLanes;
          UNROLL for (int r = 0; r < kLanes; ++r) square[r] = r < count ? scores_[i * rows_ + row + r].v[v] : U{};
          transpose(square);
        }
        if (!call_.half_tiles)
          total = sum_products<kGroups>(total, one, columns, fidelity_phases, fp32_dest_, call_.how.accumulator_bug);
        for (int k = 0; call_.half_tiles && k < kTile; k += kRowsPerStep) {
          total = sum_products<kGroups / 2>(total, one, columns + k, fidelity_phases, fp32_dest_,
                                            call_.how.accumulator_bug);
        }
      }
      total = to_bf16(total);
      for (int r = 0; r < count; ++r) fresh_sums_[row + r] = map([&](int) { return splat(total[r]); });
    }
  }

  // One panel of the weights times the values, in pieces of so many tiles.
  NOINLINE void mix(int panel, int64_t first, int begin, int end, int piece) {
    Segment* const out = fresh_out_ + panel * rows_;
    if (begin == end) std::memset(out, 0, rows_ * sizeof(Segment));
    for (int start = begin, stop; start < end; start = stop) {
      stop = min(end, (start / piece + 1) * piece);
      std::memset(register_, 0, rows_ * sizeof(Segment));
      bool ordinary = true;
      for (int i = start; i < stop; ++i) {
        const Keys keys = keys_of(first + i);
        if (kinds_[panels_ + i] != Kind::Zero && keys.count) ordinary = times_values(i, keys, panel, ordinary);
      }
      for (int row = 0; row < rows_; ++row) {
        out[row] = map([&](int v) {
          const U sum = to_bf16(register_[row].v[v]);
          return start == begin ? sum : packer_sum(out[row].v[v], sum, false);
        });
      }
    }
  }

  INLINE bool times_values(int i, Keys keys, int panel, bool ordinary) {
    const Format format = call_.v.format;
    const int bytes = segment_bytes(format);
    const uint8_t* from = segment_at(call_.v, task_.v, panel, keys.row);
    if (keys.count < kTile || call_.v.row_stride != bytes) {
      std::memset(tile_, 0, sizeof tile_);
      for (int k = 0; k < keys.count; ++k) std::memcpy(tile_ + k * bytes, from + k * call_.v.row_stride, bytes);
      from = tile_;
    }
    const auto multiply = format == Format::BF16  ? &AttentionKernel::product<Format::BF16>
                          : format == Format::BF8 ? &AttentionKernel::product<Format::BF8>
                          : format == Format::BF4 ? &AttentionKernel::product<Format::BF4>
                                                  : &AttentionKernel::product<Format::F32>;
    return (this->*multiply)(weights(i), p_cut_, panels_ + i, from, register_, ordinary);
  }

  NOINLINE void rescale(int row) {
    const U factor = factors_[row].v[0];
    const int fidelity_phases = call_.how.fidelity_phases;
    const bool only_adds = factor[0] == kOne && fidelity_phases > 1;
    for (int panel = 0; panel <= panels_; ++panel) {
      Segment& old = out_[panel * rows_ + row];
      const Segment& fresh = fresh_out_[panel * rows_ + row];
      const bool is_float32 = float32_sums_ && panel == panels_;
      const bool by_matrix_unit = call_.decode || (call_.bfloat16_sums && panel == panels_);
      if (only_adds && !is_float32 && !by_matrix_unit && add_ordinary(old, fresh)) continue;
      old = map([&](int v) ALWAYS_INLINE {
        const U scaled = multiply(old.v[v], factor, fidelity_phases, fp32_dest_);
        if (is_float32) return add(fresh.v[v], scaled, true);
        if (by_matrix_unit) return to_bf16(add(fresh.v[v], to_bf16(scaled), fp32_dest_));
        return packer_sum(fresh.v[v], to_bf16(scaled), false);
      });
    }
  }

  // Most KV chunks leave the maximum as it was, and from HiFi2 up a bfloat16 times 1 is itself, unless it is so small
  // that the second phase drops out. False, with nothing changed, for such a value or an infinite sum.
  static INLINE bool add_ordinary(Segment& old, const Segment& fresh) {
    U lowest = ~U{}, highest{};
    const Segment sums = map([&](int v) ALWAYS_INLINE {
      const U sum = U(F(old.v[v]) + F(fresh.v[v]));
      lowest = min(lowest, (old.v[v] & kExponent) - 1);  // zeros wrap round, out of the way
      highest = max(highest, sum & kExponent);
      return flush(round_even_to_bf16(sum));
    });
    if (any(U((lowest < binades(kPhases[1].offset)) | (highest == kExponent)))) return false;
    old = sums;
    return true;
  }

  // Whether the registers are ordinary afterwards.
  template <Format format>
  NOINLINE bool product(const ARows& rows, ACut cut, int number, const uint8_t* w, Segment* registers, bool ordinary) {
    const ATile a = a_tile(number, cut);
    const bool unchanged =
        multiply_tile<format>(call_.how, rows, cut, a, kinds_[number], w, w_tile_, registers, ordinary);
    return unchanged ? ordinary : are_ordinary(registers, rows_);
  }

  INLINE Keys keys_of(int64_t tile) const {
    const int64_t page_tiles = ceil_div(call_.page_rows, kTile), entry = tile / page_tiles;
    if (entry >= call_.pages_per_user) return {0, 0};
    const int64_t page = task_.table == kNone
                             ? task_.user
                             : load<int32_t>(segment_at(call_.table, task_.table, entry / kTile, task_.user) +
                                             entry % kTile * sizeof(int32_t));
    if (uint64_t(page) >= uint64_t(call_.k.rows / (call_.heads * call_.page_rows))) return {0, 0};
    const int64_t row = (page * call_.heads + task_.head) * call_.page_rows + tile % page_tiles * kTile;
    return {row,
            int(max<int64_t>(min<int64_t>(min<int64_t>(kTile, task_.keys - tile * kTile), call_.k.rows - row), 0))};
  }

  INLINE ARows queries(int panel) const {
    return {call_.q.format, segment_at(call_.q, task_.q, panel, task_.q_row), call_.q.row_stride, rows_, kTile};
  }

  INLINE ARows weights(int tile) const {
    return {Format::F32, reinterpret_cast<const uint8_t*>(scores_ + tile * rows_), sizeof(Segment), rows_, kTile};
  }

  INLINE ATile a_tile(int number, ACut cut) const {
    return a_tile_in(a_tiles_ + number * attention_a_bytes(call_), cut, rows_);
  }

  const AttentionCall& call_;
  const AttentionTask task_;
  const int rows_, panels_;
  const bool fp32_dest_, float32_sums_;  // the second holds for the scores too
  const ACut q_cut_, p_cut_;
  WTile& w_tile_;
  // The first three lie in the order of a state's panels.
  Segment *const out_, *const sums_, *const maxima_, *const fresh_out_, *const fresh_sums_;
  Segment *const factors_, *const register_, *const scores_;
  uint8_t* const a_tiles_;  // Q's panels, and then the weights of a chunk
  Kind* const kinds_;
  alignas(sizeof(U)) uint8_t tile_[kTile * sizeof(Segment)];
};

void attend(const AttentionCall& call, int64_t task, uint8_t* scratch) { AttentionKernel(call, task, scratch).run(); }

}  // namespace
}  // namespace meshtwin
