// The one body of the kernels. The build compiles it once for each instruction set, which MESHTWIN_ISA names.
#include "kernels/attention.h"
#include "kernels/interpreter.h"
#include "kernels/matmul.h"
#include "kernels/transfer.h"

#define QUOTED(name) #name
#define NAME_OF(name) QUOTED(name)

namespace meshtwin {
namespace {

double multiply_adds(int64_t rounds) {
  constexpr int kSums = kRegisters * 3 / 4;
  F sums[kSums], factor = splat(0.5f);
  keep(factor);
  UNROLL for (int i = 0; i < kSums; ++i) sums[i] = splat(float(i));
  for (int64_t round = 0; round < rounds; ++round) {
    UNROLL for (int i = 0; i < kSums; ++i) sums[i] = fma(sums[i], factor, factor), keep(sums[i]);
  }
  return double(rounds) * kSums * kLanes;
}

// The caller's rounding mode must not reach a kernel, nor the kernels' the caller.
template <auto kernel, class... Arguments>
void guarded(Arguments... arguments) {
  FlushDenormals mode;
  static constexpr auto opaque = kernel;
  auto volatile call = opaque;  // so that no arithmetic is moved across the change of mode
  call(arguments...);
}

}  // namespace

namespace isa {
extern const Kernels MESHTWIN_ISA;
const Kernels MESHTWIN_ISA = {
    NAME_OF(MESHTWIN_ISA), guarded<encode>,         guarded<decode>, guarded<run>,  matmul_scratch_bytes,
    guarded<matmul>,       attention_scratch_bytes, guarded<attend>, multiply_adds,
};
}  // namespace isa
}  // namespace meshtwin
