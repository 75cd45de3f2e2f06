// Sharing a call among threads. No result depends on how it is shared.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "calls.h"

namespace meshtwin {

// While it lives, this thread computes with denormals, whatever torch.set_flush_denormal has asked of it.
class KeepingDenormals {
 public:
  KeepingDenormals() : saved_(control()) {
    if (saved_ & kFlushing) set_control(saved_ & ~kFlushing);
  }
  ~KeepingDenormals() {
    if (saved_ & kFlushing) set_control(saved_);
  }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlushing = 0x8040;  // MXCSR's bits for results and for operands
  static uint64_t control() { return __builtin_ia32_stmxcsr(); }
  static void set_control(uint64_t bits) { __builtin_ia32_ldmxcsr(unsigned(bits)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlushing = 1 << 24;  // FPCR.FZ
  static uint64_t control() {
    uint64_t bits;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void set_control(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits) : "memory"); }
#else
  static constexpr uint64_t kFlushing = 0;
  static uint64_t control() { return 0; }
  static void set_control(uint64_t) {}
#endif
  const uint64_t saved_;
};

struct Team {
  int threads;
  std::function<bool()> interrupted;  // asked now and then, on the calling thread alone
};

// Runs task(index, thread) for each index, on OpenMP's threads, which are PyTorch's. False if it was interrupted.
template <class Task>
bool run_tasks(const Team& team, int64_t count, Task task) {
  using Clock = std::chrono::steady_clock;
  constexpr auto kPollInterval = std::chrono::milliseconds(100);
  std::atomic<int64_t> next{0};
  bool finished = true;
  [[maybe_unused]] const int threads = int(std::clamp<int64_t>(count, 1, team.threads));
#pragma omp parallel num_threads(team.threads) if (threads > 1)
  {
#ifdef _OPENMP
    const int thread = omp_get_thread_num();
#else
    const int thread = 0;
#endif
    const KeepingDenormals keeping;
    auto polled = Clock::now();
    for (int64_t index; thread < threads && (index = next.fetch_add(1, std::memory_order_relaxed)) < count;) {
      task(index, thread);
      if (thread == 0 && Clock::now() - polled > kPollInterval) {
        if (team.interrupted()) finished = false, next = count;
        polled = Clock::now();
      }
    }
  }
  return finished;
}

// A kernel over `units`, of which `grain` are worth waking a thread for.
template <class Call>
bool run_units(const Team& team, void (*kernel)(const Call&, int64_t, int64_t), const Call& call, int64_t units,
               int64_t grain) {
  const int64_t step = std::clamp(units / (8 * team.threads), grain, 64 * grain);
  return run_tasks(team, ceil_div(units, step),
                   [&](int64_t index, int) { kernel(call, index * step, std::min(units, (index + 1) * step)); });
}

// Memory of each thread's own.
class Scratch {
 public:
  Scratch(int64_t threads, int64_t bytes)
      : bytes_(ceil_div(bytes, kAlignment) * kAlignment), memory_(new uint8_t[threads * bytes_ + kAlignment]) {}

  uint8_t* of(int thread) const {
    return memory_.get() + (kAlignment - reinterpret_cast<uintptr_t>(memory_.get()) % kAlignment) + thread * bytes_;
  }

 private:
  static constexpr int64_t kAlignment = 64;
  const int64_t bytes_;
  const std::unique_ptr<uint8_t[]> memory_;
};

// From the last task on: in causal attention the later rows have more keys, and short tasks should come at the end.
inline bool run_attention(Team team, const Kernels& kernels, const AttentionCall& call) {
  constexpr int64_t kTilesWorthThreads = 16;
  const int64_t count = call.task_count;
  int64_t tiles = 0;
  for (int64_t i = 0; i < count; ++i) tiles += call.tasks[i].end - call.tasks[i].first;
  if (tiles * call.q.panels < kTilesWorthThreads) team.threads = 1;
  const Scratch scratch(std::min<int64_t>(team.threads, count), kernels.attention_scratch_bytes(call));
  return run_tasks(team, count,
                   [&](int64_t i, int thread) { kernels.attend(call, count - 1 - i, scratch.of(thread)); });
}

// Of one row. Only panels that meet K in the same order can share their steps.
inline int64_t panels_together(const MatmulCall& call) {
  if (!call.turns) return kRowPanels;
  const int32_t* const end = call.turns + call.out.panels;
  return std::find_if(call.turns, end, [&](int32_t turn) { return turn != call.turns[0]; }) - call.turns;
}

// A task is a band of one job's rows, over a run of panels. Unpacking a tile of weights is shared by the band's rows,
// and unpacking the band by the panels that a thread goes on to.
inline bool run_matmul(const Team& team, const Kernels& kernels, const MatmulCall& call) {
  constexpr int64_t kBandRows = 144, kRowMultiple = 24, kBandElements = 1 << 21, kTaskProducts = 1 << 26;
  constexpr int64_t kSmallestTask = 1 << 16;
  std::vector<int64_t> jobs;
  for (int64_t job = 0; job < call.job_count; ++job) {
    if (!call.spans || call.spans[2 * job] < call.spans[2 * job + 1]) jobs.push_back(job);
  }
  const int64_t batches = std::max(call.a_batches, call.w_batches), rows = call.out.rows / batches,
                panels = call.panel_count;
  if (jobs.empty() || rows == 0 || panels == 0) return true;

  const int64_t most_rows = std::clamp(kBandElements / call.k, kRowMultiple, kBandRows);
  const int64_t band = std::min(rows, ceil_div(ceil_div(rows, ceil_div(rows, most_rows)), kRowMultiple) * kRowMultiple);
  const int64_t bands = ceil_div(rows, band), strips = int64_t(jobs.size()) * batches * bands;
  const int64_t panel_products = band * call.k * kTile, for_balance = panels * strips / (16 * team.threads);
  const int64_t longest =
      std::max(std::min(kTaskProducts / panel_products, for_balance), ceil_div(kSmallestTask, panel_products));
  const int64_t multiple = band == 1 ? panels_together(call) : 1;
  const int64_t run = ceil_div(panels, ceil_div(panels, longest) * multiple) * multiple, runs = ceil_div(panels, run);

  const int64_t threads = std::min<int64_t>(team.threads, strips * runs);
  const Scratch scratch(threads, kernels.matmul_scratch_bytes(call, band));
  std::vector<std::pair<int64_t, int64_t>> unpacked(threads, {kNone, 0});  // each thread's slot and first row of A

  return run_tasks(team, strips * runs, [&](int64_t index, int thread) {
    const int64_t strip = index / runs, job = jobs[strip / bands / batches], batch = strip / bands % batches;
    const int64_t row = strip % bands * band, first_panel = index % runs * run;
    const std::pair<int64_t, int64_t> a{call.jobs[job].a, batch % call.a_batches * rows + row};
    const MatmulTask task{job,
                          batch * rows + row,
                          a.second,
                          batch % call.w_batches,
                          std::min(band, rows - row),
                          first_panel,
                          std::min(panels, first_panel + run),
                          unpacked[thread] == a};
    unpacked[thread] = a;
    kernels.matmul(call, task, scratch.of(thread));
  });
}

}  // namespace meshtwin
