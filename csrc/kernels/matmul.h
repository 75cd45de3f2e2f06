// One task of a product: panel by panel, block by block, with the partial sums where the chip would keep them.
#pragma once

#include "interpreter.h"
#include "matmul_row.h"
#include "matmul_tile.h"
#include "matmul_transposed.h"

namespace meshtwin {
namespace {

INLINE int64_t depth_tiles(const MatmulCall& call) { return (call.k + kTile - 1) / kTile; }

INLINE int64_t panel_at(const MatmulCall& call, int64_t place) { return call.panels ? call.panels[place] : place; }

INLINE int64_t turn_at(const MatmulCall& call, int64_t place) {
  return call.turns ? call.turns[panel_at(call, place)] : 0;
}

INLINE Arithmetic arithmetic_of(const MatmulCall& call) {
  return {call.fidelity_phases, call.fp32_dest, call.fast, call.accumulator_bug};
}

INLINE int64_t a_tile_bytes(const MatmulCall& call, int64_t rows) {
  return a_tile_bytes(cut_of(call.a.format, arithmetic_of(call)), rows) + (rows == 1) * sizeof(RowTile);
}

INLINE int64_t most_lines(int64_t rows) { return max<int64_t>(rows, kRowPanels); }

// What a thread makes of one tile of K's weights.
struct Unpacked {
  WTile tile;
  RowSums sums;
  Segment copies[kRowPanels][kTile];  // of tiles that are not stored whole and contiguous
};

// A thread's memory: that, the registers and the partial sums, then A's tiles and the kind of each.
int64_t matmul_scratch_bytes(const MatmulCall& call, int64_t rows) {
  const int64_t a_bytes = max(a_tile_bytes(call, rows), a_tile_bytes(call, 1));  // the last band may be shorter
  return sizeof(Unpacked) + 2 * most_lines(rows) * sizeof(Segment) + depth_tiles(call) * (a_bytes + 1);
}

// The register has a segment, a *line*, for each row of a band in one panel, or for one row in each of a few panels.
template <Format format>
class Product {
 public:
  Product(const MatmulCall& call, const MatmulTask& task, uint8_t* scratch)
      : call_(call),
        task_(task),
        job_(call.jobs[task.job]),
        rows_(int(task.rows)),
        cut_(cut_of(call.a.format, arithmetic_of(call))),
        per_slice_((depth_tiles(call) - 1) / (call.block_tiles * call.slices) + 1),
        partial_format_(call.fp32_dest                ? Format::F32
                        : call.l1_acc || !call.spills ? Format::BF16
                                                      : call.out.format),
        unpacked_(*reinterpret_cast<Unpacked*>(scratch)),
        registers_(reinterpret_cast<Segment*>(scratch + sizeof(Unpacked))),
        partials_(registers_ + most_lines(rows_)),
        a_tiles_(reinterpret_cast<uint8_t*>(partials_ + most_lines(rows_))),
        a_bytes_(a_tile_bytes(call, rows_)),
        a_kinds_(reinterpret_cast<Kind*>(a_tiles_ + depth_tiles(call) * a_bytes_)) {
    if (!task.same_a) std::memset(a_kinds_, int(Kind::Unread), depth_tiles(call));
  }

  // So many of the call's panels. Between blocks the sum so far is in `partials_` if the packer accumulates, and
  // otherwise in `registers_`.
  void run(int64_t first_panel, int panels) {
    const int64_t first = call_.spans ? call_.spans[2 * task_.job] : 0;
    const int64_t end = call_.spans ? call_.spans[2 * task_.job + 1] : 1;
    Segment* const kept = call_.l1_acc ? partials_ : registers_;
    lines_ = rows_ * panels, ordinary_ = true;
    for (int i = 0; i < panels; ++i) panels_[i] = panel_at(call_, first_panel + i);
    std::memset(registers_, 0, 2 * most_lines(rows_) * sizeof(Segment));
    if (first > 0) {
      for (int line = 0; line < lines_; ++line) kept[line] = load<Segment>(at(call_.carry, line));
      ordinary_ = call_.fast || are_ordinary(kept, lines_);
    }
    const int64_t turn = turn_at(call_, first_panel);
    for (int64_t position = first; position < end; ++position) {
      const int64_t slice = call_.order ? call_.order[task_.job * call_.slices + (position + turn) % call_.slices] : 0;
      for (int64_t block = 0; block < per_slice_; ++block) {
        const bool packs_out = position == call_.slices - 1 && block == per_slice_ - 1 && job_.bias == kNone;
        if (packs_out && call_.l1_acc) std::memcpy(registers_, partials_, lines_ * sizeof(Segment));
        const int64_t tile = (slice * per_slice_ + block) * call_.block_tiles;
        const int64_t length = min(call_.block_tiles, depth_tiles(call_) - tile);
        for (int64_t i = 0; i < length; ++i) multiply(tile + i, panels);
        if (packs_out) return write(registers_);
        end_block();
      }
    }
    if (end == call_.slices) return write(kept);
    for (int line = 0; line < lines_; ++line) store(at(call_.carry, line), kept[line]);
  }

 private:
  INLINE int64_t panel_of(int line) const { return panels_[rows_ == 1 ? line : 0]; }
  INLINE int64_t row_of(int line) const { return task_.out_row + (rows_ == 1 ? 0 : line); }
  INLINE uint8_t* at(const Packed& out, int line) const {
    return segment_at(out, job_.out, panel_of(line), row_of(line));
  }
  INLINE bool all_ordinary() const { return are_ordinary(registers_, lines_) && are_ordinary(partials_, lines_); }

  INLINE void multiply(int64_t tile, int panels) {
    const int depth = int(min<int64_t>(kTile, call_.k - tile * kTile));
    const uint8_t* const from = segment_at(call_.a, job_.a, tile, task_.a_row);
    const ARows rows{call_.a.format, from, call_.a.row_stride, rows_, depth};
    const ATile a = a_tile_in(a_tiles_ + tile * a_bytes_, cut_, rows_);
    RowTile* const row =
        rows_ == 1 && !call_.fast ? reinterpret_cast<RowTile*>(a_tiles_ + (tile + 1) * a_bytes_) - 1 : nullptr;
    Kind& kind = a_kinds_[tile];
    if (kind == Kind::Unread) {
      kind = read_a(rows, cut_, a);
      if (row) read_row(rows, is_block(format), *row);
    }
    if (kind == Kind::Zero) return;
    const uint8_t* w[kRowPanels];
    for (int i = 0; i < panels; ++i) w[i] = weights(i, tile, depth);
    const int64_t ahead = to_prefetch(tile, panels);
    if (call_.fast && rows_ == 1 && !cut_.has_low && !is_zero_tile<format>(w[0])) {
      const auto sum = call_.fidelity_phases == 1 ? fast_row<format, true> : fast_row<format, false>;
      return sum(a.high[0], w[0], ahead, registers_[0]);
    }
    if (row && kind == Kind::Ordinary && ordinary_) {
      const auto tiles = call_.fp32_dest ? row_tiles<format, WideStep<false>> : row_tiles<format, NarrowStep<false>>;
      if (tiles(*row, w, panels, ahead, exact_plan(arithmetic_of(call_), cut_, format), unpacked_.sums,
                registers_[0].v))
        return;
    }
    bool stays_ordinary = true;
    for (int i = 0; i < panels; ++i) {
      prefetch<kTile * segment_bytes(format)>(w[i], ahead);
      stays_ordinary &= multiply_tile<format>(arithmetic_of(call_), rows, cut_, a, kind, w[i], unpacked_.tile,
                                              registers_ + i, ordinary_);
    }
    if (!stays_ordinary) ordinary_ = all_ordinary();
  }

  // From a tile's weights to those that are read two tiles later, which near the end of K are in the next panels.
  INLINE int64_t to_prefetch(int64_t tile, int panels) const {
    if (call_.w_transposed) return 0;
    const int64_t ahead = 2 * kTile * call_.w.row_stride;
    return tile + 2 < depth_tiles(call_) ? ahead : ahead + panels * call_.w.panel_stride - call_.k * call_.w.row_stride;
  }

  // The tile's bytes, contiguous and 32 rows deep.
  INLINE const uint8_t* weights(int i, int64_t tile, int depth) {
    constexpr int kBytes = segment_bytes(format);
    if (format == Format::F32 && call_.w_transposed) return turned(i, tile, depth);
    const uint8_t* from = segment_at(call_.w, job_.w, panels_[i], task_.w_batch * call_.k + tile * kTile);
    if (depth == kTile && call_.w.row_stride == kBytes) return from;
    uint8_t* const copy = reinterpret_cast<uint8_t*>(unpacked_.copies[i]);
    std::memset(copy + depth * kBytes, 0, (kTile - depth) * kBytes);
    for (int k = 0; k < depth; ++k) std::memcpy(copy + k * kBytes, from + k * call_.w.row_stride, kBytes);
    return copy;
  }

  NOINLINE const uint8_t* turned(int i, int64_t tile, int depth) {
    const int64_t columns = call_.w.rows / call_.w_batches, first = panels_[i] * kTile;
    const uint8_t* const from = segment_at(call_.w, job_.w, tile, task_.w_batch * columns + first);
    for (int k = 0; k < kTile; ++k) prefetch<1>(from, 2 * call_.w.panel_stride + k * call_.w.row_stride);
    Segment* const copy = unpacked_.copies[i];
    transpose_tile(call_.w.format, from, call_.w.row_stride, int(min<int64_t>(kTile, columns - first)), copy);
    std::memset(copy + depth, 0, (kTile - depth) * sizeof(Segment));
    return reinterpret_cast<const uint8_t*>(copy);
  }

  void end_block() {
    U *d = registers_[0].v, *partial = partials_[0].v;
    const int count = lines_ * kVectors;
    if (!call_.l1_acc) {
      // The exact register already holds what the packer would give, unless that is a block format.
      if (call_.fast ? !call_.fp32_dest : is_block(partial_format_)) repack();
    } else if (!ordinary_) {
      for (int i = 0; i < count; ++i) partial[i] = add_even(partial[i], d[i], call_.fp32_dest), d[i] = U{};
    } else if (call_.fp32_dest) {
      for (int i = 0; i < count; ++i) partial[i] = U(F(partial[i]) + F(d[i])), d[i] = U{};
    } else {
      for (int i = 0; i < count; ++i) {
        partial[i] = round_even_to_bf16(U(F(partial[i]) + F(round_away<8>(d[i])))), d[i] = U{};
      }
    }
    if (!ordinary_) ordinary_ = all_ordinary();
  }

  INLINE void repack() {
    if (partial_format_ == Format::F32) {
      for (U *d = registers_[0].v, *end = d + lines_ * kVectors; d < end; ++d) *d = round_away<8>(*d);
      return;
    }
    for (int line = 0; line < lines_; ++line) {
      registers_[line] = repacked(partial_format_, in_register(registers_[line], false));
    }
  }

  NOINLINE void write(Segment* sums) const {
    const bool has_bias = job_.bias != kNone;
    Segment bias{};
    for (int line = 0; line < lines_; ++line) {
      sums[line] = in_register(sums[line], call_.fp32_dest);
      if (has_bias && (line == 0 || rows_ == 1 || call_.bias.rows > 1)) {
        const int64_t bias_row = row_of(line) % call_.bias.rows;
        bias = load_segment(call_.bias.format, segment_at(call_.bias, job_.bias, panel_of(line), bias_row));
      }
      if (has_bias) sums[line] = map([&](int i) { return add(sums[line].v[i], bias.v[i], call_.fp32_dest); });
    }
    if (call_.activation) activate(*call_.activation, sums, lines_);
    for (int line = 0; line < lines_; ++line) pack(call_.out.format, at(call_.out, line), sums[line]);
  }

  const MatmulCall call_;
  const MatmulTask task_;
  const MatmulJob job_;
  const int rows_;
  const ACut cut_;
  const int64_t per_slice_;  // blocks
  const Format partial_format_;
  Unpacked& unpacked_;
  Segment *const registers_, *const partials_;
  uint8_t* const a_tiles_;
  const int64_t a_bytes_;
  Kind* const a_kinds_;
  int64_t panels_[kRowPanels];
  int lines_ = 0;
  bool ordinary_ = true;  // whether the float kernel can take the registers and the partial sums
};

template <Format format>
void matmul_as(const MatmulCall& call, const MatmulTask& task, uint8_t* scratch) {
  Product<format> product(call, task, scratch);
  const int64_t at_once = task.rows == 1 && !call.fast ? kRowPanels : 1;
  for (int64_t first = task.first_panel, end; first < task.end_panel; first = end) {
    const int64_t limit = min(first + at_once, task.end_panel);
    for (end = first + 1; end < limit && turn_at(call, end) == turn_at(call, first);) ++end;
    product.run(first, int(end - first));
  }
}

void matmul(const MatmulCall& call, const MatmulTask& task, uint8_t* scratch) {
  switch (call.w_transposed ? Format::F32 : call.w.format) {
    default:
      return matmul_as<Format::F32>(call, task, scratch);
    case Format::BF16:
      return matmul_as<Format::BF16>(call, task, scratch);
    case Format::BF8:
      return matmul_as<Format::BF8>(call, task, scratch);
    case Format::BF4:
      return matmul_as<Format::BF4>(call, task, scratch);
  }
}

}  // namespace
}  // namespace meshtwin
