// Checked arguments of each kernel, and the table of kernels that each instruction set provides.
// backends/protocol.py defines the packed layout and the meaning of every field.
#pragma once

#include <cstdint>

namespace meshtwin {

constexpr int kTile = 32;
constexpr int kNone = -1;

enum class Format { F32 = 128, BF16 = 64, BF8 = 34, BF4 = 18 };
enum class Rounding { Host, HostViaBf16, HostThenFit, Pack, Typecast, Move };
enum class Arithmetic { Add, AddWide, MulVector, MulMatrix, MulExact, AddVector, AddExact };

struct Packed {
  uint8_t* data;
  int64_t slots, panels, rows;
  int64_t slot_stride, panel_stride, row_stride;
  Format format;
};

struct Activation {
  bool relu;
  const uint32_t* table;  // 65,536 float32 bit patterns, or null
};

// A float32 or bfloat16 tensor [parts0, parts1, batch, rows, columns], with strides in bytes.
struct Dense {
  uint8_t* data;
  int64_t shape[5], strides[5];
  Format format;
};

struct EncodeCall {
  Packed out;
  Dense source;
  const int32_t* picks;
  Rounding rounding;
  uint32_t pad_bits;
};

struct DecodeCall {
  Dense out;  // [1, 1, picks, rows, columns]
  Packed packed;
  const int32_t* picks;
};

struct ConvertCall {
  Packed out, x;
  const int32_t* jobs;
  Rounding rounding;
  Activation activation;
};

struct BinaryCall {
  Packed out, a, b;
  const int32_t* jobs;
  Arithmetic arithmetic;
  Activation before_a, before_b, after;
};

struct ReduceCall {
  Packed out, pool;
  const int32_t *chains, *own;
  int64_t variants, longest, matrix_rows;
  bool wide;
};

struct MatmulJob {
  int32_t out, a, w, bias;
};

struct MatmulCall {
  Packed out, a, w, bias, carry;
  const MatmulJob* jobs;
  int64_t job_count;
  const int32_t *order, *spans;  // null for a product in one piece
  int64_t slices;
  int64_t k, block_tiles, a_batches, w_batches;
  int phases;
  bool wide, packer_l1_acc, fast;
  Activation activation;
};

// Some rows of one job's product, over a run of panels.
struct MatmulTask {
  int64_t job, out_row, a_row, w_row, rows, first_panel, end_panel;
  bool same_a;  // the scratch memory still holds these rows of A, from this thread's last task
};

// The elementwise kernels take a range of units: tiles for encode and decode, segments for the others.
struct Kernels {
  const char* name;
  void (*encode)(const EncodeCall&, int64_t begin, int64_t end);
  void (*decode)(const DecodeCall&, int64_t begin, int64_t end);
  void (*convert)(const ConvertCall&, int64_t begin, int64_t end);
  void (*binary)(const BinaryCall&, int64_t begin, int64_t end);
  void (*reduce)(const ReduceCall&, int64_t begin, int64_t end);
  int64_t (*matmul_scratch_bytes)(const MatmulCall&, int64_t rows);
  void (*matmul)(const MatmulCall&, const MatmulTask&, uint8_t* scratch);
  double (*multiply_adds)(int64_t rounds);  // keeps the FMA units full, and returns how many products that took
};

}  // namespace meshtwin
