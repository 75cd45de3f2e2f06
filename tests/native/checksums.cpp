// Prints a checksum of each of many seeded, random kernel calls, for instruction sets on which Python cannot run here.
#include <cstdio>
#include <vector>

#include "../../csrc/kernels.cpp"

using namespace meshtwin;

namespace {

const Kernels& kernels = isa::MESHTWIN_ISA;
uint64_t state = 1;

// The order of a call's arguments is the compiler's choice, so no call has two of these among them.
int below(int end) {
  state = state * 6364136223846793005 + 1442695040888963407;
  return int((state >> 33) % end);
}

Format any_format() { return Format(below(int(Format::Integer))); }

// Exponents are mostly ordinary.
std::vector<uint32_t> random_words(size_t count) {
  const int spreads[] = {2, 2, 9, 9, 30, 128}, spread = spreads[below(6)];
  std::vector<uint32_t> words(count);
  for (uint32_t& bits : words) {
    bits = uint32_t(128 - spread + below(2 * spread)) << 23;
    bits |= below(1 << 23) & (0x7FFFFF << 4 * (spread % 6));
    bits |= uint32_t(below(2)) << 31;
    bits *= below(9) > 0;
  }
  return words;
}

// One slot, filled through `encode`.
struct Buffer {
  std::vector<uint8_t> bytes;
  Packed packed;

  Buffer(int panels, int rows, Format format) : bytes(size_t(panels) * rows * segment_bytes(format)) {
    const int segment = segment_bytes(format), columns = panels * 32 - below(9);
    packed = {bytes.data(), 1, panels, rows, panels * rows * segment, rows * segment, segment, format};
    std::vector<uint32_t> values = random_words(size_t(rows) * columns);
    const Dense source{
        reinterpret_cast<uint8_t*>(values.data()), {1, 1, 1, rows, columns}, {0, 0, 0, 4 * columns, 4}, Format::F32};
    const int32_t first = 0;
    kernels.encode({packed, source, &first, Rounding(below(3)), 0}, 0, panels * ((rows + 31) / 32));
  }

  uint64_t checksum() const {
    std::vector<uint32_t> values(32 * packed.panels * packed.rows);
    const int32_t first = 0;
    const Dense dense{reinterpret_cast<uint8_t*>(values.data()),
                      {1, 1, 1, packed.rows, 32 * packed.panels},
                      {0, 0, 0, 128 * packed.panels, 4},
                      Format::F32};
    kernels.decode({dense, packed, &first}, 0, packed.panels);
    uint64_t sum = 0;
    for (uint32_t bits : values) sum = sum * 1099511628211 + bits + 1;
    return sum;
  }
};

constexpr int kPanel = 1, kRow = 2, kTurn = 3;  // variables
constexpr int kConstants = 3, kInputs = 3;

// A pass that is being written. Each result gets a register of its own.
class Writer {
 public:
  Writer() : constants_(random_words(kConstants)), words_(random_words(64)), table_{words_.data(), 63} {
    constants_[0] = 0x3F800000, constants_[1] = 0;  // for which the vector unit has shortcuts
  }

  int add(Primitive primitive, const std::vector<int>& operands, int64_t detail = 0, int64_t more = 0) {
    Instruction next{};
    next.primitive = primitive, next.out = int16_t(registers_++), next.detail = detail, next.more = more;
    for (size_t i = 0; i < operands.size(); ++i) next.operands[i] = int16_t(operands[i]);
    instructions_.push_back(next);
    return next.out;
  }

  // Any but a loop or an access, of constants and of the values so far.
  int compute(Primitive primitive) {
    std::vector<int> operands(kMaxOperands);
    for (int& each : operands) each = below(4) ? kConstants + below(registers_ - kConstants) : below(kConstants);
    const int bits[] = {7, 8, 24};
    const int detail = primitive == Primitive::Swap     ? 1 << below(5)
                       : primitive == Primitive::LookUp ? 0
                       : primitive == Primitive::Round  ? bits[below(3)]
                       : primitive == Primitive::Share  ? int(Format::BF8) + below(2)
                       : primitive == Primitive::Mad    ? below(2)
                                                        : 1 + below(4);
    return add(primitive, operands, detail, below(4));
  }

  int access(int array, Format format, Access::Lanes lanes) {
    using Lanes = Access::Lanes;
    Access next{};
    next.array = array, next.format = format, next.lanes = lanes;
    next.row.factors[kRow] = 1, next.column.factors[kPanel] = kTile;
    next.column.factors[kLane] = lanes == Lanes::Repeated ? 0 : lanes == Lanes::Scattered ? 2 : 1;
    next.column.offset = lanes == Lanes::Segment ? 0 : below(kTile);
    next.pitch = lanes == Lanes::Scattered && below(2) ? 29 : 0;
    accesses_.push_back(next);
    return int(accesses_.size()) - 1;
  }

  // `primitive`, in a loop that carries its result.
  int repeat(Primitive primitive, int initial) {
    const int start = int(instructions_.size()), carried = add(Primitive::Loop, {initial}, kTurn, below(4));
    add(Primitive::End, {carried, compute(primitive)});
    instructions_.back().out = int16_t(carried), instructions_.back().partner = start;
    instructions_[start].partner = int(instructions_.size()) - 1;
    return carried;
  }

  Pass pass(int64_t panels, int64_t rows) const {
    Pass result{};
    result.grid[kLane] = kTile, result.grid[kPanel] = panels, result.grid[kRow] = rows, result.grid[kTurn] = 3;
    result.dims = kTurn, result.variables = kTurn + 1, result.along = kRow, result.block = int(rows);
    result.constant_count = kConstants, result.register_count = registers_;
    result.instruction_count = int(instructions_.size()), result.instructions = instructions_.data();
    result.constants = constants_.data(), result.accesses = accesses_.data(), result.tables = &table_;
    return result;
  }

 private:
  std::vector<uint32_t> constants_, words_;
  Table table_;
  std::vector<Instruction> instructions_;
  std::vector<Access> accesses_;
  int registers_ = kConstants;
};

void interpret(Primitive primitive, const Packed& out) {
  Writer writer;
  std::vector<Buffer> inputs;
  std::vector<Packed> arrays{out};
  int value = 0;
  for (int number = 1; number <= kInputs; ++number) {
    const Format format = any_format();
    arrays.push_back(inputs.emplace_back(out.panels, out.rows, format).packed);
    const int access = writer.access(number, format, Access::Lanes(below(2) ? 0 : below(4)));
    value = writer.add(below(9) ? Primitive::Load : Primitive::Position, {}, access);
  }
  value = below(4) ? writer.compute(primitive) : writer.repeat(primitive, value);
  if (out.format == Format::BF8 || out.format == Format::BF4) {
    value = writer.add(Primitive::Share, {writer.add(Primitive::Round, {value}, 7)}, int(out.format));
  }
  writer.add(Primitive::Store, {value}, writer.access(0, out.format, Access::Lanes::Segment));
  const Pass pass = writer.pass(out.panels, out.rows);
  kernels.run({&pass, arrays.data(), nullptr, 0}, 0, out.panels);
}

void multiply(const Packed& out) {
  const int rows = int(out.rows), panels = int(out.panels);
  const int block = 1 + below(2), depth = block * (1 + below(3)), k = 32 * depth - below(2) * 5;
  const Buffer a(depth, rows, any_format()), w(panels, k, any_format()), bias(panels, 1, any_format());
  Writer relu;
  relu.add(Primitive::Result, {relu.add(Primitive::Maximum, {relu.add(Primitive::Argument, {}), 1})});
  const Pass activation = relu.pass(1, 1);
  const MatmulJob job{0, 0, 0, below(3) ? kNone : 0};
  MatmulCall call{out, a.packed, w.packed, bias.packed, {}, &job, 1, nullptr, nullptr, 1, k, block, 1, 1};
  call.fidelity_phases = 1 + below(4), call.fp32_dest = below(2), call.l1_acc = below(2),
  call.accumulator_bug = below(2);
  call.activation = below(4) ? nullptr : &activation;
  alignas(64) static uint8_t scratch[1 << 20];
  kernels.matmul(call, {0, 0, 0, 0, rows, 0, panels, false}, scratch);
}

// A state, from weights and factors of every size below 1.
void attend(const Packed& state) {
  static const std::vector<uint32_t> table = [] {
    std::vector<uint32_t> words(1 << 20);
    for (uint32_t& bits : words) bits = below(2) ? 0x3F800000 : uint32_t(below(0x3F80)) << 16;
    return words;
  }();
  const int rows = int(state.rows), panels = int(state.panels) - 2, keys = 1 + below(128);
  const Buffer q(panels, rows, any_format()), k(panels, keys, any_format()), v(panels, keys, any_format());
  const Buffer mask(4, rows, Format::BF16);
  const int32_t masked = below(2) - 1, chunk = 1 + below(3), piece = below(3), highest = below(keys);
  const AttentionTask task{{0, 0, 0, 0, masked, 0, kNone}, {rows, 0, 4, chunk, piece, 0, -rows, highest, keys, keys}};
  AttentionCall call{state, q.packed, k.packed, v.packed, mask.packed, {}, &task, 1, 1, keys, 1, chunk};
  call.how.fidelity_phases = 1 + below(4), call.how.fp32_dest = below(2), call.decode = below(2),
  call.half_tiles = below(2), call.bfloat16_sums = below(2);
  call.weights = call.factors = table.data(), call.table_shift = call.how.fp32_dest ? 12 : 16;
  alignas(64) static uint8_t scratch[1 << 20];
  kernels.attend(call, 0, scratch);
}

}  // namespace

int main() {
  const int first = int(Primitive::And), count = int(Primitive::ColumnSum) + 1 - first;
  for (int number = 0; number < 6000; ++number) {
    const bool attends = number % 25 == 0;
    const int panels = 1 + below(2) + 2 * attends, rows = 1 + below(20);
    const Buffer out(panels, rows, attends || below(2) ? Format::F32 : any_format());
    if (number % 5) {
      interpret(Primitive(first + below(count)), out.packed);
    } else {
      attends ? attend(out.packed) : multiply(out.packed);
    }
    std::printf("%016llx\n", static_cast<unsigned long long>(out.checksum()));
  }
}
