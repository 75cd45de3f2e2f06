// Checked arguments of each kernel, and the table of kernels that each instruction set provides.
// backends/formats.py defines the packed layout, and backends/protocol.py the meaning of every field.
#pragma once

#include "program.h"

namespace meshtwin {

constexpr int64_t ceil_div(int64_t size, int64_t step) { return (size + step - 1) / step; }

enum class Rounding { Host, HostViaBf16, HostThenFit };

struct Packed {
  uint8_t* data;
  int64_t slots, panels, rows;
  int64_t slot_stride, panel_stride, row_stride;
  Format format;
};

// Static, as all that the kernels call: see kernels/simd.h.
static inline uint8_t* segment_at(const Packed& packed, int64_t slot, int64_t panel, int64_t row) {
  return packed.data + slot * packed.slot_stride + panel * packed.panel_stride + row * packed.row_stride;
}

// A float32, bfloat16 or int32 tensor [parts0, parts1, batch, rows, columns], with strides in bytes.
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

struct RunCall {
  const Pass* pass;
  const Packed* arrays;
  const int32_t* jobs;
  int64_t entries;        // in the row of each job
  const int32_t* chosen;  // the numbers of the jobs to run, or null for all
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
  int fidelity_phases;
  bool fp32_dest, l1_acc, fast;
  const Pass* activation;  // or null
  const int32_t* panels;   // those to compute, or null for all
  int64_t panel_count;
  bool accumulator_bug, w_transposed;
  const int32_t* turns = nullptr;  // for each panel, or null
  bool spills = true;
};

// A row's steps wait for each other, so a task of one row takes those of so many panels together.
constexpr int kRowPanels = 4;

// Some rows of one job's product, over a run of the call's panels.
struct MatmulTask {
  int64_t job, out_row, a_row, w_batch, rows, first_panel, end_panel;
  bool same_a;  // the scratch memory still holds these rows of A, from this thread's last task
};

struct Arithmetic {
  int fidelity_phases;
  bool fp32_dest, fast, accumulator_bug;
};

// backends/attention.py gives the meaning of these.
struct ListedTask {
  int32_t q, q_row, k, v, mask, mask_row, table, user, head, span;
};

struct Span {
  int32_t rows, first, end, chunk, piece, resumed, lowest, highest, limit, keys;
};

struct AttentionTask : ListedTask, Span {
  int64_t state;
};

struct AttentionCall {
  Packed state, q, k, v, mask, table;
  const AttentionTask* tasks;
  int64_t task_count, heads, page_rows, pages_per_user, longest_chunk;
  Arithmetic how;
  bool decode, half_tiles, bfloat16_sums;
  const uint32_t *weights, *factors;
  int table_shift;
};

// encode and decode take a range of tiles, and run a range of blocks.
struct Kernels {
  const char* name;
  void (*encode)(const EncodeCall&, int64_t begin, int64_t end);
  void (*decode)(const DecodeCall&, int64_t begin, int64_t end);
  void (*run)(const RunCall&, int64_t begin, int64_t end);
  int64_t (*matmul_scratch_bytes)(const MatmulCall&, int64_t rows);
  void (*matmul)(const MatmulCall&, const MatmulTask&, uint8_t* scratch);
  int64_t (*attention_scratch_bytes)(const AttentionCall&);
  void (*attend)(const AttentionCall&, int64_t task, uint8_t* scratch);
  double (*multiply_adds)(int64_t rounds);  // keeps the FMA units full, and returns how many products that took
};

}  // namespace meshtwin
