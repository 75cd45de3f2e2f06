// A product whose matrices are paired by a table that a program has written. backends/protocol.py gives its meaning.
#pragma once

#include "equal_rows.h"

namespace meshtwin {

struct RoutedJob {
  int32_t out, a, w, bias, routes;
};

struct Route {
  int32_t a, w;
};

// One slot of an array, with each of its matrices as a slot.
inline Packed by_matrix(Packed x, int64_t slot, int64_t matrices) {
  x.data += slot * x.slot_stride, x.slots = matrices, x.rows /= matrices, x.slot_stride = x.rows * x.row_stride;
  return x;
}

inline void clear_slot(const Packed& x, int64_t slot) {
  const int64_t bytes = segment_bytes(x.format), run = x.row_stride == bytes ? x.rows : 1;
  for (int64_t panel = 0; panel < x.panels; ++panel) {
    for (int64_t row = 0; row < x.rows; row += run) std::memset(segment_at(x, slot, panel, row), 0, run * bytes);
  }
}

// `whole` with the sizes of one product.
inline MatmulCall one_matrix(MatmulCall whole, const RoutedJob& job, int64_t products) {
  whole.out = by_matrix(whole.out, job.out, products);
  whole.a = by_matrix(whole.a, job.a, whole.a_batches), whole.w = by_matrix(whole.w, job.w, whole.w_batches);
  whole.bias = job.bias == kNone ? Packed{} : by_matrix(whole.bias, job.bias, whole.w_batches);
  whole.a_batches = whole.w_batches = 1;
  return whole;
}

inline bool run_routed(const Team& team, const Kernels& kernels, const MatmulCall& whole, const RoutedJob& job,
                       const Packed& routes) {
  MatmulCall call = one_matrix(whole, job, routes.rows);
  std::vector<MatmulJob> products;
  for (int32_t matrix = 0; matrix < routes.rows; ++matrix) {
    Route route;
    std::memcpy(&route, segment_at(routes, job.routes, 0, matrix), sizeof(route));
    if (0 <= route.a && route.a < call.a.slots && 0 <= route.w && route.w < call.w.slots) {
      products.push_back({matrix, route.a, route.w, job.bias == kNone ? kNone : route.w});
    } else {
      clear_slot(call.out, matrix);
    }
  }
  // Each expert has other tokens, and zeros for the rest. Taken alone, it pays only for its own.
  const size_t together = call.out.rows > 1 ? 1 : products.size();
  for (size_t first = 0; first < products.size(); first += together) {
    call.jobs = &products[first], call.job_count = int64_t(together);
    if (!run_distinct_rows(team, kernels, call) || (call.out.rows > kTile && team.interrupted())) return false;
  }
  return true;
}

}  // namespace meshtwin
