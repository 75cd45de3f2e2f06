// One task of a product: panel by panel, block by block, with the partial sums where the chip would keep them.
#pragma once

#include "interpreter.h"
#include "matmul_tile.h"

namespace meshtwin {
namespace {

constexpr int kCacheLine = 64;

INLINE int64_t depth_tiles(const MatmulCall& call) { return (call.k + kTile - 1) / kTile; }

INLINE Arithmetic arithmetic_of(const MatmulCall& call) { return {call.phases, call.wide, call.fast, call.quirk}; }

INLINE int64_t a_tile_bytes(const MatmulCall& call, int64_t rows) {
  return a_tile_bytes(cut_of(call.a.format, arithmetic_of(call)), rows);
}

// A thread's memory: the weights' tile, the registers and the partial sums, then A's tiles and the kind of each.
int64_t matmul_scratch_bytes(const MatmulCall& call, int64_t rows) {
  return sizeof(WTile) + 2 * rows * sizeof(Segment) + depth_tiles(call) * (a_tile_bytes(call, rows) + 1);
}

template <Format format>
class Product {
 public:
  Product(const MatmulCall& call, const MatmulTask& task, uint8_t* scratch)
      : call_(call),
        task_(task),
        job_(call.jobs[task.job]),
        rows_(int(task.rows)),
        cut_(cut_of(call.a.format, arithmetic_of(call))),
        blocks_((depth_tiles(call) + call.block_tiles - 1) / call.block_tiles),
        l1_acc_(call.l1_acc),
        partial_format_(call.wide ? Format::F32
                        : l1_acc_ ? Format::BF16
                                  : call.out.format),
        w_tile_(*reinterpret_cast<WTile*>(scratch)),
        registers_(reinterpret_cast<Segment*>(scratch + sizeof(WTile))),
        partials_(registers_ + rows_),
        a_tiles_(reinterpret_cast<uint8_t*>(partials_ + rows_)),
        a_bytes_(a_tile_bytes(call, rows_)),
        a_kinds_(reinterpret_cast<Kind*>(a_tiles_ + depth_tiles(call) * a_bytes_)) {
    if (!task.same_a) std::memset(a_kinds_, int(Kind::Unread), depth_tiles(call));
  }

  // Between blocks the sum so far is in `partials_` if the packer accumulates, and otherwise in `registers_`.
  void run(int64_t panel) {
    const int64_t per_slice = blocks_ / call_.slices, first = call_.spans ? call_.spans[2 * task_.job] : 0;
    const int64_t end = call_.spans ? call_.spans[2 * task_.job + 1] : 1;
    Segment* const kept = l1_acc_ ? partials_ : registers_;
    std::memset(registers_, 0, 2 * rows_ * sizeof(Segment));
    ordinary_ = true;
    if (first > 0) {
      for (int row = 0; row < rows_; ++row) kept[row] = load<Segment>(at(call_.carry, panel, row));
      ordinary_ = call_.fast || are_ordinary(kept, rows_);
    }
    for (int64_t position = first; position < end; ++position) {
      const int64_t slice = call_.order ? call_.order[task_.job * call_.slices + position] : 0;
      for (int64_t block = 0; block < per_slice; ++block) {
        const bool packs_out = position == call_.slices - 1 && block == per_slice - 1 && job_.bias == kNone;
        if (packs_out && l1_acc_) std::memcpy(registers_, partials_, rows_ * sizeof(Segment));
        const int64_t tile = (slice * per_slice + block) * call_.block_tiles;
        const int64_t length = min(call_.block_tiles, depth_tiles(call_) - tile);
        for (int64_t i = 0; i < length; ++i) multiply(panel, tile + i);
        if (packs_out) return write(panel, registers_);
        end_block();
      }
    }
    if (end == call_.slices) return write(panel, kept);
    for (int row = 0; row < rows_; ++row) store(at(call_.carry, panel, row), kept[row]);
  }

 private:
  INLINE uint8_t* at(const Packed& out, int64_t panel, int row) const {
    return segment_at(out, job_.out, panel, task_.out_row + row);
  }

  INLINE void multiply(int64_t panel, int64_t tile) {
    const int depth = int(min<int64_t>(kTile, call_.k - tile * kTile));
    const ARows rows{call_.a.format, segment_at(call_.a, job_.a, tile, task_.a_row), call_.a.row_stride, rows_, depth};
    const ATile a = a_tile_in(a_tiles_ + tile * a_bytes_, cut_, rows_);
    Kind& kind = a_kinds_[tile];
    if (kind == Kind::Unread) kind = read_a(rows, cut_, a);
    if (kind == Kind::Zero) return;
    const uint8_t* w = weights(panel, tile, depth);
    if (!multiply_tile<format>(arithmetic_of(call_), rows, cut_, a, kind, w, w_tile_, registers_, ordinary_)) {
      ordinary_ = are_ordinary(registers_, 2 * rows_);
    }
  }

  // The tile's bytes, contiguous and 32 rows deep.
  INLINE const uint8_t* weights(int64_t panel, int64_t tile, int depth) {
    const uint8_t* from = segment_at(call_.w, job_.w, panel, task_.w_row + tile * kTile);
    if (depth == kTile && call_.w.row_stride == segment_bytes(format)) {
      const uintptr_t ahead = reinterpret_cast<uintptr_t>(from) + 2 * sizeof ragged_;
      for (size_t i = 0; i < sizeof ragged_; i += kCacheLine) __builtin_prefetch(reinterpret_cast<void*>(ahead + i));
      return from;
    }
    std::memset(ragged_, 0, sizeof ragged_);
    for (int k = 0; k < depth; ++k)
      std::memcpy(ragged_ + k * segment_bytes(format), from + k * call_.w.row_stride, segment_bytes(format));
    return ragged_;
  }

  void end_block() {
    U *d = registers_[0].v, *partial = partials_[0].v;
    const int count = rows_ * kVectors;
    if (!l1_acc_) {
      if (partial_format_ == Format::F32 && !call_.wide && call_.fast) {
        for (int i = 0; i < count; ++i) d[i] = round_away<8>(d[i]);
      }
      if (partial_format_ == Format::F32) return;
      for (int row = 0; row < rows_; ++row)
        registers_[row] = repacked(partial_format_, in_register(registers_[row], call_.wide));
    } else if (!ordinary_) {
      for (int i = 0; i < count; ++i) partial[i] = add_even(partial[i], d[i], call_.wide), d[i] = U{};
    } else if (call_.wide) {
      for (int i = 0; i < count; ++i) partial[i] = U(F(partial[i]) + F(d[i])), d[i] = U{};
    } else {
      for (int i = 0; i < count; ++i) {
        partial[i] = round_even_to_bf16(U(F(partial[i]) + F(round_away<8>(d[i])))), d[i] = U{};
      }
    }
    if (!ordinary_) ordinary_ = are_ordinary(registers_, 2 * rows_);
  }

  NOINLINE void write(int64_t panel, Segment* sums) const {
    const bool has_bias = job_.bias != kNone;
    Segment bias{};
    for (int row = 0; row < rows_; ++row) {
      sums[row] = in_register(sums[row], call_.wide);
      if (has_bias && (row == 0 || call_.bias.rows > 1)) {
        const int64_t bias_row = (task_.out_row + row) % call_.bias.rows;
        bias = load_segment(call_.bias.format, segment_at(call_.bias, job_.bias, panel, bias_row));
      }
      if (has_bias) sums[row] = map([&](int i) { return add(sums[row].v[i], bias.v[i], call_.wide); });
    }
    if (call_.activation) activate(*call_.activation, sums, rows_);
    for (int row = 0; row < rows_; ++row) pack(call_.out.format, at(call_.out, panel, row), sums[row]);
  }

  const MatmulCall call_;
  const MatmulTask task_;
  const MatmulJob job_;
  const int rows_;
  const ACut cut_;
  const int64_t blocks_;
  const bool l1_acc_;
  const Format partial_format_;
  WTile& w_tile_;
  Segment *const registers_, *const partials_;
  uint8_t* const a_tiles_;
  const int64_t a_bytes_;
  Kind* const a_kinds_;
  bool ordinary_ = true;  // whether the float kernel can take the registers and the partial sums
  uint8_t ragged_[kTile * segment_bytes(format)];
};

template <Format format>
void matmul_as(const MatmulCall& call, const MatmulTask& task, uint8_t* scratch) {
  Product<format> product(call, task, scratch);
  for (int64_t i = task.first_panel; i < task.end_panel; ++i) product.run(call.panels ? call.panels[i] : i);
}

void matmul(const MatmulCall& call, const MatmulTask& task, uint8_t* scratch) {
  switch (call.w.format) {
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
