// Runs a pass a block at a time. Each instruction is one vector loop over registers that stay in L1.
#pragma once

#include "addressing.h"
#include "matrix_unit.h"
#include "vector_unit.h"

namespace meshtwin {
namespace {

template <class Function, class... Registers>
NOINLINE void each_lane(Segment* out, int count, Function function, Registers... x) {
  for (int i = 0; i < count; ++i) out[i] = map([&](int v) ALWAYS_INLINE { return U(function(x[i].v[v]...)); });
}

// Rows become lanes, so that as many sums advance at once as a vector has lanes.
NOINLINE void row_sum(Segment* out, int count, Register d, Register s, Register x, int fidelity_phases, bool fp32_dest,
                      bool accumulator_bug) {
  for (int start = 0; start < count; start += kTile) {
    const int rows = min(kTile, count - start), vectors = (rows + kLanes - 1) / kLanes;
    GroupSums<kGroups> groups[kVectors];
    uint32_t sums[kTile];
    U totals[kVectors];
    for (int n = 0; n < vectors; ++n) {
      U columns[kTile], before, factors;
      UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        const int row = min(start + n * kLanes + lane, count - 1);
        before[lane] = d[row].v[0][0], factors[lane] = s[row].v[0][0];
        UNROLL for (int v = 0; v < kVectors; ++v) columns[v * kLanes + lane] = x[row].v[v];
      }
      UNROLL for (int v = 0; v < kVectors; ++v) transpose(columns + v * kLanes);
      sum_groups<kGroups, false>(factors, columns, groups[n]);
      totals[n] = before;
    }
    add_groups(totals, groups, vectors, fidelity_phases, fp32_dest, accumulator_bug);
    std::memcpy(sums, totals, vectors * sizeof(U));
    for (int row = 0; row < rows; ++row) out[start + row] = map([&](int) { return splat(sums[row]); });
  }
}

NOINLINE void column_sum(Segment* out, int count, const Register* x, int fidelity_phases, bool fp32_dest,
                         bool accumulator_bug) {
  constexpr int kStepGroups = kRowsPerStep / kGroup;
  for (int i = 0; i < count; ++i) {
    GroupSums<kStepGroups> groups[kVectors];
    NO_UNROLL for (int v = 0; v < kVectors; ++v) {
      U rows[kRowsPerStep];
      UNROLL for (int row = 0; row < kRowsPerStep; ++row) rows[row] = x[2 + row][i].v[v];
      sum_groups<kStepGroups, true>(x[1][i].v[v], rows, groups[v]);
    }
    out[i] = x[0][i];
    add_groups(out[i].v, groups, kVectors, fidelity_phases, fp32_dest, accumulator_bug);
  }
}

NOINLINE void swap_lanes(Segment* out, int count, Register x, int bit) {
  for (int i = 0; i < count; ++i) {
    uint32_t words[kTile], swapped[kTile];
    store(words, x[i]);
    for (int lane = 0; lane < kTile; ++lane) swapped[lane] = words[lane ^ bit];
    out[i] = load<Segment>(swapped);
  }
}

NOINLINE void look_up(Segment* out, int count, Register x, const Table table) {
  for (int i = 0; i < count; ++i) {
    const uint32_t* from = reinterpret_cast<const uint32_t*>(&x[i]);
    uint32_t* to = reinterpret_cast<uint32_t*>(out + i);
    UNROLL for (int lane = 0; lane < kTile; ++lane) to[lane] = table.words[from[lane] & table.mask];
  }
}

template <Format format>
NOINLINE void share(Segment* out, int count, Register x) {
  for (int i = 0; i < count; ++i) out[i] = values_of(format, device_blocks(format, x[i]));
}

class Interpreter {
 public:
  explicit Interpreter(const Pass& pass, const RunCall* call = nullptr)
      : pass_(pass),
        call_(call),
        block_(call ? pass.block
                    : (kFrameSegments - pass.constant_count) / max(1, pass.register_count - pass.constant_count)) {
    for (int i = 0; i < pass.constant_count; ++i) frame_[i] = map([&](int) { return splat(pass.constants[i]); });
  }

  // Blocks are numbered as their segments lie in memory: by job, by panel, and then by the other variables.
  void run_block(int64_t number) {
    for (int variable = kLane + 2; variable <= pass_.dims; ++variable) {
      const int at = variable < pass_.dims ? variable : kLane + 1;
      const int64_t step = at == pass_.along ? block_ : 1, size = (pass_.grid[at] + step - 1) / step;
      variables_[at] = number % size * step, number /= size;
    }
    job_ = call_->chosen ? call_->chosen[number] : number;
    execute(int(min<int64_t>(block_, pass_.grid[pass_.along] - variables_[pass_.along])));
  }

  void activate(Segment* x, int count) {
    for (int first = 0; first < count; first += block_) argument_ = x + first, execute(min(block_, count - first));
  }

 private:
  INLINE Register at(int number) {
    const int constants = pass_.constant_count;
    return number < constants ? Register{frame_ + number, 0}
                              : Register{frame_ + constants + (number - constants) * block_, 1};
  }

  INLINE int64_t value_of(const Affine& index) const {
    int64_t sum = index.offset;
    for (int i = kLane + 1; i < pass_.variables; ++i) sum += index.factors[i] * variables_[i];
    return sum;
  }

  INLINE Walk walk(const Access& access, int count) const {
    Walk result{call_->arrays[access.array],
                job_,
                value_of(access.row),
                value_of(access.column),
                access.row.factors[pass_.along],
                access.column.factors[pass_.along],
                count};
    if (access.has_entry) {
      const int64_t entry = value_of(access.entry);
      result.slot = uint64_t(entry) < uint64_t(call_->entries) ? call_->jobs[job_ * call_->entries + entry] : kNone;
    }
    if (uint64_t(result.slot) >= uint64_t(result.array.slots)) result.array.rows = 0;
    return result;
  }

  INLINE void load(Segment* out, const Access& access, int count, int loop) const {
    const Walk from = walk(access, count);
    const uint64_t ahead = loop < pass_.dims ? 0
                                             : uint64_t(access.row.factors[loop]) * from.array.row_stride +
                                                   uint64_t(access.column.factors[loop] >> 5) * from.array.panel_stride;
    kLoads[int(access.format)](out, from, access, int64_t(ahead));
  }

  INLINE void position(Segment* out, const Affine& index, int count) const {
    const uint32_t first = uint32_t(value_of(index)), step = uint32_t(index.factors[pass_.along]);
    const Segment lanes = map([&](int v) { return column_numbers(v) * uint32_t(index.factors[kLane]); });
    for (int i = 0; i < count; ++i) out[i] = map([&](int v) { return lanes.v[v] + (first + i * step); });
  }

  INLINE static void copy(Segment* out, int count, Register x) {
    for (int i = 0; out != x.data && i < count; ++i) out[i] = x[i];
  }

  void execute(const int count) {
    int loop = pass_.dims - 1;  // the innermost one's variable
    for (int counter = 0; counter < pass_.instruction_count; ++counter) {
      const Instruction& next = pass_.instructions[counter];
      Segment* const out = at(next.out).data;
      const Register a = at(next.operands[0]), b = at(next.operands[1]);
      switch (next.primitive) {
        case Primitive::Position:
          position(out, pass_.accesses[next.detail].column, count);
          break;
        case Primitive::Load: {
          const Access& access = pass_.accesses[next.detail];
          next.more ? kIndexedLoads[int(access.format)](out, walk(access, count), access, a, b)
                    : load(out, access, count, loop);
          break;
        }
        case Primitive::Store: {
          const Access& access = pass_.accesses[next.detail];
          next.more ? kIndexedStores[int(access.format)](a, b, walk(access, count))
                    : kStores[int(access.format)](a.data, a.step, walk(access, count));
          break;
        }
        case Primitive::Loop:
          copy(out, count, a);
          next.more ? void(variables_[++loop] = 0) : void(counter = next.partner);
          break;
        case Primitive::End:
          copy(out, count, b);
          ++variables_[loop] < pass_.instructions[next.partner].more ? void(counter = next.partner) : void(--loop);
          break;
        case Primitive::Argument:
          if (argument_) copy(out, count, {argument_, 1});
          break;
        case Primitive::Result:
          if (argument_) copy(argument_, count, a);
          break;
        default:
          compute(next, out, count, a, b);
      }
    }
  }

#define EACH_LANE(expression, ...) \
  return each_lane(                \
      out, count, [=](U x, U y = U{}, U z = U{}) ALWAYS_INLINE { return (void)y, (void)z, expression; }, __VA_ARGS__)

  INLINE void compute(const Instruction& next, Segment* out, int count, Register a, Register b) {
    const Register c = at(next.operands[2]);
    const int detail = int(next.detail);
    const bool fp32_dest = next.more & kFp32DestFlag, accumulator_bug = next.more & kAccumulatorBugFlag;
    // clang-format off
    switch (next.primitive) {
      case Primitive::And: EACH_LANE(x & y, a, b);
      case Primitive::Or: EACH_LANE(x | y, a, b);
      case Primitive::Xor: EACH_LANE(x ^ y, a, b);
      case Primitive::Add: EACH_LANE(x + y, a, b);
      case Primitive::Subtract: EACH_LANE(x - y, a, b);
      case Primitive::Multiply: EACH_LANE(x * y, a, b);
      case Primitive::ShiftLeft: EACH_LANE(x << (y & 31), a, b);
      case Primitive::ShiftRight: EACH_LANE(x >> (y & 31), a, b);
      case Primitive::Minimum: EACH_LANE(min(I(x), I(y)), a, b);
      case Primitive::Maximum: EACH_LANE(max(I(x), I(y)), a, b);
      case Primitive::Less: EACH_LANE(I(x) < I(y), a, b);
      case Primitive::Equal: EACH_LANE(x == y, a, b);
      case Primitive::Select: EACH_LANE(x != 0 ? y : z, a, b, c);
      case Primitive::Swap: return swap_lanes(out, count, a, detail);
      case Primitive::LookUp: return look_up(out, count, a, pass_.tables[detail]);
      case Primitive::Mad:
        if (detail && a.is(kOne)) EACH_LANE(vector_sum<true>(x, y), b, c);
        if (detail) EACH_LANE(mad<true>(x, y, z), a, b, c);
        if (a.is(kOne)) EACH_LANE(vector_sum<false>(x, y), b, c);
        EACH_LANE(mad<false>(x, y, z), a, b, c);
      case Primitive::ToFloat: EACH_LANE(to_float(I(x)), a);
      case Primitive::ToInteger: EACH_LANE(to_integer(x), a);
      case Primitive::Round: EACH_LANE(packer_round(x, detail), a);
      case Primitive::Share: return (detail == int(Format::BF8) ? share<Format::BF8> : share<Format::BF4>)(out, count, a);
      case Primitive::FAdd:
        if (fp32_dest) EACH_LANE(add(x, y, true), a, b);
        EACH_LANE(add(x, y, false), a, b);
      case Primitive::Accumulate: EACH_LANE(accumulate(x, y, z, fp32_dest, accumulator_bug), a, b, c);
      case Primitive::FMul:
        if (fp32_dest) EACH_LANE(multiply(x, y, detail, true), a, b);
        EACH_LANE(multiply(x, y, detail, false), a, b);
      case Primitive::RowSum: return row_sum(out, count, a, b, c, detail, fp32_dest, accumulator_bug);
      case Primitive::ColumnSum: {
        Register all[kMaxOperands];
        for (int i = 0; i < kMaxOperands; ++i) all[i] = at(next.operands[i]);
        return column_sum(out, count, all, detail, fp32_dest, accumulator_bug);
      }
      default: return;
    }
    // clang-format on
  }

#undef EACH_LANE

  Segment frame_[kFrameSegments];
  const Pass& pass_;
  const RunCall* const call_;
  const int block_;
  int64_t job_ = 0, variables_[kMaxVariables] = {};
  Segment* argument_ = nullptr;
};

void run(const RunCall& call, int64_t begin, int64_t end) {
  Interpreter interpreter(*call.pass, &call);
  for (int64_t block = begin; block < end; ++block) interpreter.run_block(block);
}

NOINLINE void activate(const Pass& function, Segment* x, int count) { Interpreter(function).activate(x, count); }

}  // namespace
}  // namespace meshtwin
