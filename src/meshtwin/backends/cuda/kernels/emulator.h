// What a kernel that is compiled for a CPU shares with emulator.cpp, which runs each of its threads as a fibre.
#pragma once

typedef unsigned int u32;

inline float as_float(u32 x) { return __builtin_bit_cast(float, x); }
inline u32 as_bits(float x) { return __builtin_bit_cast(u32, x); }

#define EXPORTED __attribute__((visibility("default")))

namespace emulator {

// Why a thread waits. All lanes of a warp must wait for the same reason.
enum Wait { kForWarp, kForTensorCore, kForBlock, kFinished };

// A lane's registers in one multiply. The result replaces `c`.
struct Fragments {
  u32 a[4], b[2];
  float c[4];
};

EXPORTED extern int thread, block;
EXPORTED extern Fragments fragments[32];
EXPORTED extern const char* fault;  // what a GPU would have stopped at

EXPORTED void wait(Wait reason);

}  // namespace emulator
