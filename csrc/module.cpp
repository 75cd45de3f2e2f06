// meshtwin._native: the kernels of one instruction set, checked, threaded, and run without the GIL.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "checked_program.h"
#include "dispatch.h"
#include "equal_rows.h"
#include "moves.h"
#include "routed.h"
#include "sequence.h"

namespace meshtwin {
namespace {

constexpr int kMaxThreads = 4096, kMaxJobs = 1 << 24;
constexpr int kMaxKeyTiles = 1 << 26, kMaxChunkTiles = 1 << 10, kMaxAttentionRows = 1 << 12;
constexpr int64_t kTileGrain = 16, kCopyGrain = 1 << 17;
constexpr double kCostGrain = 1 << 12;  // of a program: what is worth waking a thread, or giving up the GIL, for

template <class Work>
void without_gil(int threads, Work work) {
  const Team team{std::clamp(threads, 1, kMaxThreads), [] {
                    nb::gil_scoped_acquire held;
                    return PyErr_CheckSignals() != 0;
                  }};
  bool finished;
  {
    nb::gil_scoped_release released;
    finished = work(team);
  }
  if (!finished) throw nb::python_error();
}

Format format_of(int code) { return choice(code, Format::Integer); }
Format float_format(int code) { return choice(code, Format::BF4); }

struct Core {
  const Kernels* kernels;
  Sequence sequence;

  explicit Core(const std::string& name) : kernels(nullptr) {
    for (const Kernels* each : usable_kernels()) kernels = name == each->name ? each : kernels;
    require(kernels, "an instruction set that this CPU has");
  }

  void encode(Output out, int format, nb::ndarray<nb::ro, nb::device::cpu> source, Indices picks, int rounding,
              uint32_t pad_bits, int threads) const {
    const EncodeCall call{packed(out, format_of(format)), dense(source), picks.data(),
                          choice(rounding, Rounding::HostThenFit), pad_bits};
    const int64_t* shape = call.source.shape;
    require(call.out.rows == shape[2] * shape[3] && call.out.panels == ceil_div(shape[4], kTile),
            "a source of the result's size");
    require_size(picks, call.out.slots);
    require_within(picks, 0, shape[0] * shape[1]);
    const int64_t tiles = call.out.slots * call.out.panels * ceil_div(call.out.rows, kTile);
    without_gil(threads,
                [&](const Team& team) { return run_units(team, kernels->encode, call, tiles, tile_grain(call.out)); });
  }

  void decode(nb::ndarray<nb::c_contig, nb::ndim<3>, nb::device::cpu> out, Input from, int format, Indices picks,
              int threads) const {
    DecodeCall call{dense(out), packed(from, format_of(format)), picks.data()};
    const int64_t* shape = call.out.shape;
    call.out.strides[4] = segment_bytes(call.out.format) / kTile;  // that of a dim of size 1 may be anything
    require(call.packed.rows == shape[3] && call.packed.panels == ceil_div(shape[4], kTile),
            "a result of the source's size");
    require_size(picks, shape[2]);
    require_within(picks, 0, call.packed.slots);
    const int64_t tiles = shape[2] * call.packed.panels * ceil_div(call.packed.rows, kTile);
    without_gil(threads, [&](const Team& team) {
      return run_units(team, kernels->decode, call, tiles, tile_grain(call.packed));
    });
  }

  void run(const CheckedProgram& program, nb::list given, nb::handle table, int threads) const {
    std::vector<HeldBuffer> held(given.size() + 1);
    std::vector<Packed> arrays(given.size());
    std::vector<bool> writable(given.size());
    for (size_t i = 0; i < arrays.size(); ++i) {
      held[i].hold(given[i], 4, 1);
      arrays[i] = held[i].packed(), writable[i] = !held[i].view.readonly;
    }
    program.check_arrays(arrays, writable);
    held.back().hold(table, 2, sizeof(int32_t));
    const Py_buffer& jobs = held.back().view;
    require(PyBuffer_IsContiguous(&jobs, 'C') && jobs.shape[0] <= kMaxJobs, "a contiguous table of jobs");
    const int32_t* const entries = static_cast<const int32_t*>(jobs.buf);
    const std::vector<int32_t> chosen = program.chosen_jobs(arrays, entries, jobs.shape[0], jobs.shape[1]);
    const int64_t count = program.when ? int64_t(chosen.size()) : jobs.shape[0];
    for (const CheckedPass& each : program.passes) {
      const RunCall call{&each.pass, arrays.data(), entries, jobs.shape[1], program.when ? chosen.data() : nullptr};
      const int64_t blocks = count * each.blocks, grain = int64_t(kCostGrain / (each.cost + 1)) + 1;
      if (double(blocks) * each.cost <= kCostGrain) {
        const KeepingDenormals keeping;
        kernels->run(call, 0, blocks);
      } else {
        without_gil(threads, [&](const Team& team) { return run_units(team, kernels->run, call, blocks, grain); });
      }
    }
  }

  void copy(Output out, Input source, Indices picks, int threads) const {
    const Format format = format_with(out.shape(3));
    const CopyCall call{packed(out, format), packed(source, format), picks.data()};
    require_alike(call.out, call.source);
    require_size(picks, call.out.slots);
    require_within(picks, kNone, call.source.slots);
    const int64_t panels = call.out.slots * call.out.panels, bytes = call.out.rows * segment_bytes(format);
    if (panels * bytes <= kCopyGrain) return copy_panels(call, 0, panels);
    without_gil(threads, [&](const Team& team) {
      return run_units(team, copy_panels, call, panels, ceil_div(kCopyGrain, bytes));
    });
  }

  void select(Output out, Input keys, int32_t width, int32_t count, int threads) const {
    const Packed to = packed(out, Format::Integer), from = packed(keys, Format::Integer);
    require(0 < count && count <= width && from.panels == ceil_div(width, kTile) &&
                to.panels == ceil_div(count, kTile) && to.slots == from.slots && to.rows == from.rows,
            "a row of columns for each row of keys");
    without_gil(threads, [&](const Team& team) { return run_select(team, to, from, width, count); });
  }

  void matmul(Output out, Input a, Input w, std::optional<Input> bias, std::array<int, 4> formats, Indices jobs,
              int32_t k, int32_t block_tiles, int fidelity_phases, bool fp32_dest, bool accumulator_bug, bool l1_acc,
              int32_t a_batches, int32_t w_batches, const CheckedProgram* activation, bool fast,
              std::optional<Indices> order, std::optional<Indices> spans, std::optional<Output> carry, int threads,
              std::optional<Indices> panels, bool w_transposed, std::optional<Indices> turns, bool spills) const {
    require(jobs.ndim() == 2 && jobs.shape(1) == 4 && order.has_value() == spans.has_value() &&
                (!order || order->ndim() == 2),
            "four slots per job");
    const MatmulCall call{packed(out, float_format(formats[0])),
                          packed(a, float_format(formats[1])),
                          packed(w, float_format(formats[2])),
                          bias ? packed(*bias, float_format(formats[3])) : Packed{},
                          carry ? packed(*carry, Format::F32) : Packed{},
                          reinterpret_cast<const MatmulJob*>(jobs.data()),
                          int64_t(jobs.shape(0)),
                          order ? order->data() : nullptr,
                          spans ? spans->data() : nullptr,
                          order ? int64_t(order->shape(1)) : 1,
                          k,
                          block_tiles,
                          a_batches,
                          w_batches,
                          fidelity_phases,
                          fp32_dest,
                          l1_acc,
                          fast,
                          activation ? activation->activation() : nullptr,
                          panels ? panels->data() : nullptr,
                          int64_t(panels ? panels->size() : out.shape(1)),
                          accumulator_bug,
                          w_transposed,
                          turns ? turns->data() : nullptr,
                          spills};
    check_sizes(call, bias.has_value());
    require_within(jobs, 0, call.out.slots, 0, 4);
    require_within(jobs, 0, call.a.slots, 1, 4);
    require_within(jobs, 0, call.w.slots, 2, 4);
    require_within(jobs, kNone, call.bias.slots, 3, 4);
    if (panels) require_within(*panels, 0, call.out.panels);
    if (order) check_partial_products(call, *order, *spans, carry.has_value());
    if (turns) require_size(*turns, call.out.panels), require_within(*turns, 0, call.slices);
    without_gil(threads, [&](const Team& team) { return run_distinct_rows(team, *kernels, call); });
  }

  void routed_matmul(Output out, Input a, Input w, std::optional<Input> bias, Input table, std::array<int, 4> formats,
                     Indices jobs, int32_t k, int32_t block_tiles, int fidelity_phases, bool fp32_dest,
                     bool accumulator_bug, bool l1_acc, int32_t a_batches, int32_t w_batches, bool fast,
                     int threads) const {
    MatmulCall call{};
    call.out = packed(out, float_format(formats[0])), call.a = packed(a, float_format(formats[1]));
    call.w = packed(w, float_format(formats[2]));
    if (bias) call.bias = packed(*bias, float_format(formats[3]));
    call.slices = 1, call.k = k, call.block_tiles = block_tiles, call.panel_count = call.out.panels;
    call.a_batches = within(a_batches, 1, INT32_MAX), call.w_batches = within(w_batches, 1, INT32_MAX);
    call.fidelity_phases = fidelity_phases, call.fp32_dest = fp32_dest, call.accumulator_bug = accumulator_bug;
    call.l1_acc = l1_acc, call.fast = fast;
    const Packed routes = packed(table, Format::Integer);
    require(jobs.ndim() == 2 && jobs.shape(1) == 5, "five slots per job");
    require(routes.panels == 1 && 0 < routes.rows && routes.rows <= kMaxJobs && call.out.rows % routes.rows == 0 &&
                call.a.rows % a_batches == 0 && call.w.rows % w_batches == 0 && (!bias || call.bias.rows == w_batches),
            "a route for each matrix of the result");
    require_within(jobs, 0, call.out.slots, 0, 5);
    require_within(jobs, 0, call.a.slots, 1, 5);
    require_within(jobs, 0, call.w.slots, 2, 5);
    require_within(jobs, kNone, call.bias.slots, 3, 5);
    require_within(jobs, 0, routes.slots, 4, 5);
    const RoutedJob* const first = reinterpret_cast<const RoutedJob*>(jobs.data());
    check_sizes(one_matrix(call, {0, 0, 0, bias ? 0 : kNone, 0}, routes.rows), bias.has_value());
    without_gil(threads, [&](const Team& team) {
      return std::all_of(first, first + jobs.shape(0),
                         [&](const RoutedJob& job) { return run_routed(team, *kernels, call, job, routes); });
    });
  }

  void attend(Output state, Input q, Input k, Input v, std::optional<Input> mask, Input spans,
              std::optional<Input> table, std::array<int, 4> formats, Indices listed, int32_t heads, int32_t page_rows,
              int32_t pages_per_user, int fidelity_phases, bool fp32_dest, bool accumulator_bug, bool fast, bool decode,
              bool half_tiles, bool bfloat16_sums, Indices weights, Indices factors, int threads) const {
    require(listed.ndim() == 2 && listed.shape(1) == sizeof(ListedTask) / sizeof(int32_t), "a table of tasks");
    const int table_shift = fp32_dest ? 12 : 16;
    require(weights.size() == size_t{1} << (32 - table_shift) && factors.size() == weights.size(),
            "a weight and a factor for every difference");
    AttentionCall call{packed(state, Format::F32),
                       packed(q, float_format(formats[0])),
                       packed(k, float_format(formats[1])),
                       packed(v, float_format(formats[2])),
                       mask ? packed(*mask, float_format(formats[3])) : Packed{},
                       table ? packed(*table, Format::Integer) : Packed{},
                       nullptr,
                       0,
                       within(heads, 1, INT32_MAX),
                       within(page_rows, 1, INT32_MAX),
                       pages_per_user,
                       1,
                       {int(within(fidelity_phases, 1, 4)), fp32_dest, fast, accumulator_bug},
                       decode,
                       half_tiles,
                       bfloat16_sums,
                       reinterpret_cast<const uint32_t*>(weights.data()),
                       reinterpret_cast<const uint32_t*>(factors.data()),
                       table_shift};
    require(int64_t(listed.shape(0)) == call.state.slots && call.state.panels == call.q.panels + 2 &&
                call.state.rows <= kMaxAttentionRows && call.k.panels == call.q.panels &&
                call.q.panels <= kMaxChunkTiles,
            "a state for each task, of the heads' width");
    require_alike(call.k, call.v);
    within(pages_per_user, 0, table ? call.table.panels * kTile : 1);
    const std::vector<AttentionTask> tasks = tasks_with_rows(call, listed, packed(spans, Format::Integer));
    call.tasks = tasks.data(), call.task_count = int64_t(tasks.size());
    for (const AttentionTask& each : tasks) call.longest_chunk = std::max<int64_t>(call.longest_chunk, each.chunk);
    without_gil(threads, [&](const Team& team) { return run_attention(team, *kernels, call); });
  }

  // Keeps every thread's FMA units full for a while, and returns how many products that took.
  double multiply_adds(int32_t rounds, int threads) const {
    std::atomic<double> each{0};
    threads = std::clamp(threads, 1, kMaxThreads);
    without_gil(threads, [&](const Team& team) {
      return run_tasks(team, threads, [&](int64_t, int) { each = kernels->multiply_adds(rounds); });
    });
    return each * threads;
  }

 private:
  static int64_t tile_grain(const Packed& x) { return kTileGrain * kTile / std::clamp<int64_t>(x.rows, 1, kTile); }

  static void check_sizes(const MatmulCall& call, bool has_bias) {
    require(
        call.k > 0 && call.block_tiles > 0 && call.slices > 0 && 1 <= call.fidelity_phases && call.fidelity_phases <= 4,
        "a positive K, block and fidelity");
    require(call.a.panels == ceil_div(call.k, kTile), "a panel of A for each tile of K");
    const int64_t fewer = std::min(call.a_batches, call.w_batches), batches = std::max(call.a_batches, call.w_batches);
    require(fewer > 0 && (fewer == 1 || fewer == batches) && call.out.rows % batches == 0, "batches that broadcast");
    const int64_t w_rows = call.w.rows / call.w_batches;
    const bool w_fits = call.w_transposed ? call.w.panels == call.a.panels && ceil_div(w_rows, kTile) == call.out.panels
                                          : w_rows == call.k && call.w.panels == call.out.panels;
    require(call.a.rows == call.out.rows / batches * call.a_batches && call.w.rows % call.w_batches == 0 && w_fits,
            "operands of the result's size");
    require(!has_bias || (call.bias.rows > 0 && call.bias.panels == call.out.panels), "a bias of the result's width");
  }

  static std::vector<AttentionTask> tasks_with_rows(const AttentionCall& call, const Indices& listed,
                                                    const Packed& spans) {
    require(spans.panels == 1 && spans.rows == 1, "a span in each slot");
    std::vector<AttentionTask> tasks;
    for (int64_t state = 0; state < call.state.slots; ++state) {
      AttentionTask task{reinterpret_cast<const ListedTask*>(listed.data()) [state], {}, state};
      std::memcpy(static_cast<Span*>(&task), segment_at(spans, within(task.span, 0, spans.slots - 1), 0, 0),
                  sizeof(Span));
      if (task.rows == 0) continue;
      within(task.q, 0, call.q.slots - 1), within(task.k, 0, call.k.slots - 1), within(task.v, 0, call.v.slots - 1);
      within(task.rows, 1, call.state.rows), within(task.q_row, 0, call.q.rows - task.rows);
      if (within(task.mask, kNone, call.mask.slots - 1) != kNone) within(task.mask_row, 0, call.mask.rows - task.rows);
      if (within(task.table, kNone, call.table.slots - 1) != kNone) within(task.user, 0, call.table.rows - 1);
      within(task.head, 0, call.heads - 1), within(task.end, 0, kMaxKeyTiles), within(task.first, 0, task.end);
      within(task.chunk, 1, kMaxChunkTiles), within(task.piece, 0, kMaxChunkTiles);
      tasks.push_back(task);
    }
    return tasks;
  }

  static void check_partial_products(const MatmulCall& call, const Indices& order, const Indices& spans,
                                     bool has_carry) {
    require_size(order, call.job_count * call.slices);
    require_size(spans, call.job_count * 2);
    require_within(order, 0, call.slices);
    require_within(spans, 0, call.slices + 1);
    if (has_carry) {
      require_alike(call.out, call.carry);
      return require(call.carry.slots == call.out.slots, "a float32 carry like the result");
    }
    for (int64_t job = 0; job < call.job_count; ++job) {
      const int32_t first = call.spans[2 * job], end = call.spans[2 * job + 1];
      require(first >= end || (first == 0 && end == call.slices), "a carry for partial products");
    }
  }
};

}  // namespace
}  // namespace meshtwin

NB_MODULE(_native, module) {
  using namespace meshtwin;
  nb::set_leak_warnings(false);  // programs are cached until the process ends
  // No argument is converted, because a converted array would be a copy. Those marked so may be None.
  const auto array = nb::arg().noconvert();
  const auto maybe = nb::arg().noconvert().none();
  const auto value = nb::arg();
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* each : usable_kernels()) names.push_back(each->name);
    return names;
  });
  nb::class_<CheckedProgram>(module, "Program")
      .def(nb::init<std::vector<ListedPass>, std::vector<Words>, Condition>(), value, value,
           nb::arg("when") = nb::none());
  nb::class_<Core>(module, "Core")
      .def(nb::init<std::string>())
      .def("encode", &Core::encode, array, value, array, array, value, value, value)
      .def("decode", &Core::decode, array, array, value, array, value)
      .def("run", keepable(&Core::run))
      .def("matmul", keepable(&Core::matmul), array, array, array, maybe, value, array, value, value, value, value,
           value, value, value, value, maybe, value, maybe, maybe, maybe, value,
           nb::arg("panels").noconvert() = nb::none(), nb::arg("w_transposed") = false,
           nb::arg("turns").noconvert() = nb::none(), nb::arg("spills") = true)
      .def("routed_matmul", keepable(&Core::routed_matmul), array, array, array, maybe, array, value, array, value,
           value, value, value, value, value, value, value, value, value)
      .def("attend", keepable(&Core::attend), array, array, array, array, maybe, array, maybe, value, array, value,
           value, value, value, value, value, value, value, value, value, array, array, value)
      .def("copy", keepable(&Core::copy), array, array, array, value)
      .def("select", keepable(&Core::select), array, array, value, value, value)
      .def("keep_calls", [](Core& core) { core.sequence.is_open = true; })
      .def(
          "add_stop", [](Core& core, std::optional<Findings> findings) { return core.sequence.add_stop(findings); },
          maybe)
      .def("play", [](const Core& core, size_t first) { return core.sequence.play(first); })
      .def("multiply_adds", &Core::multiply_adds);
}
