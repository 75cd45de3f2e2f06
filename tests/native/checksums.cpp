// Prints a checksum of each of many seeded, random kernel calls, for instruction sets on which Python cannot run here.
#include <cstdio>
#include <vector>

#include "../../csrc/kernels.cpp"

using namespace meshtwin;

namespace {

const Kernels& kernels = isa::MESHTWIN_ISA;
uint64_t state = 1;

int below(int end) {
  state = state * 6364136223846793005 + 1442695040888963407;
  return int((state >> 33) % end);
}

Format any_format() {
  const Format formats[] = {Format::F32, Format::BF16, Format::BF8, Format::BF4};
  return formats[below(4)];
}

struct Buffer {
  std::vector<uint8_t> bytes;
  Packed packed;

  // Filled through `encode`, with exponents that are mostly ordinary.
  Buffer(int slots, int panels, int rows, Format format) : bytes(size_t(slots) * panels * rows * int(format)) {
    const int segment = int(format), spreads[] = {2, 2, 9, 9, 30, 127}, spread = spreads[below(6)],
              columns = panels * 32 - below(9);
    packed = {bytes.data(), slots, panels, rows, panels * rows * segment, rows * segment, segment, format};
    std::vector<uint32_t> values(size_t(slots) * rows * columns);
    for (uint32_t& bits : values) {
      bits = uint32_t(128 - spread + below(2 * spread + 1)) << 23;
      bits |= below(1 << 23) & (0x7FFFFF << 4 * (spread % 6));
      bits |= uint32_t(below(2)) << 31;
      bits *= below(9) > 0;
    }
    const Dense source{reinterpret_cast<uint8_t*>(values.data()),
                       {slots, 1, 1, rows, columns},
                       {4 * rows * columns, 0, 0, 4 * columns, 4},
                       Format::F32};
    const int32_t picks[] = {0, 1, 2, 3};
    kernels.encode({packed, source, picks, Rounding(below(6)), 0}, 0, slots * panels * ((rows + 31) / 32));
  }
};

void call_one(int kind, const Packed& out) {
  const int rows = int(out.rows), panels = int(out.panels);
  const int32_t zeros[] = {0, 0};
  const Activation relu{below(4) == 0, nullptr};
  if (kind == 0) {
    Buffer x(1, panels, rows, any_format());
    kernels.convert({out, x.packed, zeros, Rounding(below(6)), relu}, 0, panels * rows);
  } else if (kind == 1) {
    Buffer a(1, panels, rows, any_format()), b(1, panels, rows, any_format());
    kernels.binary({out, a.packed, b.packed, zeros, Arithmetic(below(7)), relu, {}, {}}, 0, panels * rows);
  } else if (kind == 2) {
    Buffer pool(4, panels, rows, out.format);
    const int32_t chains[] = {0, 1, 2, kNone}, own = below(2) ? 3 : kNone;
    kernels.reduce({out, pool.packed, chains, &own, 1, 2, rows, below(2) == 0}, 0, panels * rows);
  } else {
    const int block = 1 + below(2), depth = block * (1 + below(3)), k = 32 * depth - below(2) * 5;
    Buffer a(1, depth, rows, any_format()), w(1, panels, k, any_format()), bias(1, panels, 1, any_format());
    const MatmulJob job{0, 0, 0, below(3) ? kNone : 0};
    const MatmulCall call{
        out, a.packed,     w.packed,      bias.packed,   {},    &job, 1, nullptr, nullptr, 1, k, block, 1,
        1,   1 + below(4), below(2) == 0, below(2) == 0, false, relu};
    alignas(64) static uint8_t scratch[1 << 20];
    kernels.matmul(call, {0, 0, 0, 0, rows, 0, panels, false}, scratch);
  }
}

}  // namespace

int main() {
  for (int number = 0; number < 3000; ++number) {
    const int panels = 1 + below(2), rows = 1 + below(20);
    Buffer out(1, panels, rows, any_format());
    call_one(number % 5, out.packed);
    std::vector<uint32_t> values(32 * panels * rows);
    const int32_t first = 0;
    const Dense dense{reinterpret_cast<uint8_t*>(values.data()),
                      {1, 1, 1, rows, 32 * panels},
                      {0, 0, 0, 128 * panels, 4},
                      Format::F32};
    kernels.decode({dense, out.packed, &first}, 0, panels);
    uint64_t sum = 0;
    for (uint32_t bits : values) sum = sum * 1099511628211 + bits + 1;
    std::printf("%d %016llx\n", number, static_cast<unsigned long long>(sum));
  }
}
