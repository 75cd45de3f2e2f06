// A program as the interpreter takes it. backends/program.py defines the primitives, and backends/cpu/assembly.py
// turns steps into instructions on registers. A register holds a *block*: some segments, consecutive in one variable.
#pragma once

#include <cstdint>

namespace meshtwin {

constexpr int kTile = 32;
constexpr int kNone = -1;
constexpr int kRowsPerStep = 16;
constexpr int kMaxVariables = 20, kMaxOperands = 2 + kRowsPerStep;
constexpr int kLane = 0;
constexpr int kFrameSegments = 512;  // the room for a thread's registers, on its stack

enum class Format { F32, BF16, BF8, BF4, Integer };

constexpr int segment_bytes(Format format) {
  return format == Format::BF16 ? 64 : format == Format::BF8 ? 34 : format == Format::BF4 ? 18 : 128;
}

// clang-format off
enum class Primitive {
  Constant, Position, Load, Store, Loop, End, Argument, Result,
  And, Or, Xor, Add, Subtract, Multiply, ShiftLeft, ShiftRight, Minimum, Maximum, Less, Equal, Select, Swap, LookUp,
  Mad, ToFloat, ToInteger,
  Round, Share,
  FAdd, Accumulate, FMul, RowSum, ColumnSum,
};
// clang-format on

struct Affine {
  int64_t offset, factors[kMaxVariables];
};

struct Access {
  enum class Lanes { Segment, Shifted, Repeated, Scattered };  // where the 32 lanes of a load lie

  int64_t array, pitch;
  Format format;
  bool has_entry;
  Lanes lanes;
  Affine entry, row, column;
};

struct Table {
  const uint32_t* words;
  uint32_t mask;
};

constexpr int kFp32DestFlag = 1, kAccumulatorBugFlag = 2;  // of the matrix unit's instructions

struct Instruction {
  Primitive primitive;
  int16_t out, operands[kMaxOperands];
  int32_t partner;       // of a Loop and its End
  int64_t detail, more;  // an access and whether it is indexed; a table, a bit or a format; a variable and a count;
                         // phases and flags
};

// The first registers are the constants, which have one segment each.
struct Pass {
  int64_t grid[kMaxVariables];
  int dims, variables;  // of the grid, and with the loops'
  int along, block;     // the variable that a block runs along, and the most segments that it has
  int constant_count, register_count, instruction_count;
  const uint32_t* constants;
  const Instruction* instructions;
  const Access* accesses;
  const Table* tables;
};

}  // namespace meshtwin
