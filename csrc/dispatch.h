// The instruction sets that this build has and this CPU runs.
#pragma once

#include <vector>

#include "calls.h"

namespace meshtwin {
namespace isa {
extern const Kernels sse2, avx2, avx512, neon;
}

// The best comes first.
inline std::vector<const Kernels*> usable_kernels() {
#if defined(__x86_64__)
  std::vector<const Kernels*> usable;
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (has_avx2 && has_avx512) usable.push_back(&isa::avx512);
  if (has_avx2) usable.push_back(&isa::avx2);
  usable.push_back(&isa::sse2);
  return usable;
#else
  return {&isa::neon};
#endif
}

}  // namespace meshtwin
