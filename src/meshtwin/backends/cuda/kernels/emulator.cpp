// Runs a kernel on a CPU. Each thread is a fibre, and the tensor core is a model of the H100's.
//
// A lane runs until it must wait for its warp, and a warp until it must wait for its block. So threads are as far apart
// as a GPU may let them be, and a missing barrier shows.
#undef _FORTIFY_SOURCE  // which forbids a jump to another stack

#include "emulator.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>

// The model, which a test may change: how many places a sum keeps, and whether a product with a zero has an exponent.
extern "C" {
EXPORTED int tensor_core_places = 25;
EXPORTED int tensor_core_counts_zeros = 0;
}

namespace emulator {

int thread, block;
Fragments fragments[32];
const char* fault;

namespace {

constexpr int kMostThreads = 1024, kStackBytes = 1 << 16;
constexpr int kNoExponent = -1000, kNotFinite = 10000;

jmp_buf scheduler, fibres[kMostThreads];
Wait reasons[32];
int fibre_count;
void (*kernel)(const void*);
const void* argument;

// Unlike swapcontext, this makes no system call.
__attribute__((noinline)) void jump(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

void run_fibre() {
  jump(fibres[fibre_count], scheduler);
  for (;;) kernel(argument), wait(kFinished);
}

void add_fibre() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = new char[kStackBytes], context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, run_fibre, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
  ++fibre_count;
}

// A denormal has the exponent of the smallest normal number.
int exponent_of(u32 bits) {
  const int field = bits >> 23 & 255;
  if (field == 255) return kNotFinite;
  return bits << 1 || tensor_core_counts_zeros ? std::max(field, 1) - 127 : kNoExponent;
}

double power_of_two(int exponent) { return __builtin_bit_cast(double, (unsigned long long)(exponent + 1023) << 52); }

float toward_zero(double x) {
  const float nearest = float(x);
  return as_float(as_bits(nearest) - (std::fabs(nearest) > std::fabs(x)));
}

// The terms of each sum are cut toward zero, 25 places below the largest exponent among them, and the sum to 24 bits.
// The exponent of a product is the sum of its operands'. This is Khattak and Mikaitis's model.
void tensor_core() {
  double a[16][16], b[16][8];
  short a_exponents[16][16], b_exponents[16][8];
  for (int lane = 0; lane < 32; ++lane) {
    const auto& own = fragments[lane];
    for (int i = 0; i < 8; ++i) {
      const int row = lane / 4 + (i & 2) * 4, k = lane % 4 * 2 + i % 2 + i / 4 * 8;
      const u32 bits = own.a[i / 2] >> i % 2 * 16 << 16;
      a[row][k] = as_float(bits), a_exponents[row][k] = exponent_of(bits);
    }
    for (int i = 0; i < 4; ++i) {
      const int column = lane / 4, k = lane % 4 * 2 + i % 2 + i / 2 * 8;
      const u32 bits = own.b[i / 2] >> i % 2 * 16 << 16;
      b[k][column] = as_float(bits), b_exponents[k][column] = exponent_of(bits);
    }
  }
  for (int row = 0; row < 16; ++row) {
    const auto c = [&](int n) -> float& { return fragments[row % 8 * 4 + n / 2].c[row / 8 * 2 + n % 2]; };
    short tops[8];
    double per_unit[8], units[8];
    for (int n = 0; n < 8; ++n) tops[n] = std::max(exponent_of(as_bits(c(n))), -133);
    for (int k = 0; k < 16; ++k) {
      for (int n = 0; n < 8; ++n) tops[n] = std::max<short>(tops[n], a_exponents[row][k] + b_exponents[k][n]);
    }
    for (int n = 0; n < 8; ++n) per_unit[n] = power_of_two(tensor_core_places - tops[n]);
    for (int n = 0; n < 8; ++n) units[n] = int(c(n) * per_unit[n]);
    for (int k = 0; k < 16; ++k) {
      if (a[row][k] == 0) continue;
      for (int n = 0; n < 8; ++n) units[n] += int(a[row][k] * b[k][n] * per_unit[n]);
    }
    for (int n = 0; n < 8; ++n) c(n) = tops[n] > kNotFinite / 2 ? NAN : toward_zero(units[n] / per_unit[n]);
  }
}

// Returns kForBlock or kFinished.
Wait run_warp(int warp) {
  for (;;) {
    thread = 32 * warp, jump(scheduler, fibres[thread]);
    if (std::count(reasons, reasons + 32, reasons[0]) < 32) fault = "the lanes of a warp wait at different places";
    if (fault || reasons[0] >= kForBlock) return reasons[0];
    if (reasons[0] == kForTensorCore) tensor_core();
  }
}

}  // namespace

void wait(Wait reason) {
  const int own = thread++;
  reasons[own % 32] = reason;
  jump(fibres[own], thread % 32 ? fibres[thread] : scheduler);
}

// Returns the fault, or null.
extern "C" EXPORTED const char* launch(void (*function)(const void*), int blocks, int threads, const void* problem) {
  kernel = function, argument = problem, fault = nullptr;
  while (fibre_count < threads) add_fibre();
  for (block = 0; block < blocks && !fault; ++block) {
    for (int finished = 0; !finished && !fault;) {
      for (int warp = 0; warp < threads / 32; ++warp) finished += run_warp(warp) == kFinished;
      if (finished % (threads / 32) && !fault) fault = "a warp waits for one that has finished";
    }
  }
  if (fault) fibre_count = 0;  // they are in the middle of a kernel
  return fault;
}

}  // namespace emulator
