// Python's lists as a program. Whatever passes these checks keeps within its registers, tables and variables; the
// interpreter itself keeps within the arrays.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>
#include <tuple>
#include <vector>

#include "arguments.h"

namespace meshtwin {

using Numbers = std::vector<int64_t>;
using Words = nb::ndarray<const uint32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
// The grid; the variable of the blocks; the constants; the instructions; the accesses.
using ListedPass = std::tuple<Numbers, int, std::vector<uint32_t>, std::vector<Numbers>, std::vector<Numbers>>;

using Condition = std::optional<std::pair<int64_t, int64_t>>;  // an array, and the entry that names its slot

class CheckedPass {
 public:
  Pass pass{};
  int64_t blocks = 1;  // of one job
  double cost = 0;     // of one block, in instructions on a segment
  std::vector<Access> accesses;

  CheckedPass(const ListedPass& listed, const std::vector<Table>& tables) : constants_(std::get<2>(listed)) {
    take_grid(std::get<0>(listed), std::get<1>(listed));
    require(constants_.size() < kFrameSegments, "fewer constants");
    pass.register_count = pass.constant_count = int(constants_.size());
    for (const Numbers& each : std::get<3>(listed)) take_instruction(each, std::get<4>(listed).size(), tables.size());
    require(open_loops_.empty(), "an end for each loop");
    for (const Numbers& each : std::get<4>(listed)) take_access(each);
    choose_block();
    pass.instruction_count = int(instructions_.size());
    pass.constants = constants_.data(), pass.instructions = instructions_.data();
    pass.accesses = accesses.data(), pass.tables = tables.data();
  }

  CheckedPass(CheckedPass&&) = default;  // the vectors keep their addresses

 private:
  static constexpr int64_t kLargestSize = int64_t{1} << 33;
  static constexpr double kLargestIndex = 0x1p60;
  static constexpr int kLongestBlock = 32, kCachedSegments = 208;  // most of a 32 KiB L1

  void take_grid(const Numbers& grid, int along) {
    require(grid.size() >= 2 && grid.size() <= kMaxVariables && grid[kLane] == kTile, "a grid of whole segments");
    require(kLane < along && along < int(grid.size()), "blocks along a variable of the grid");
    pass.along = along, pass.variables = pass.dims = int(grid.size());
    double points = 1;
    for (int i = 0; i < pass.dims; ++i) pass.grid[i] = grid[i], points *= double(within(grid[i], 1, kLargestSize));
    require(points <= 64.0 * kLargestSize, "a smaller grid");
  }

  // The primitive, the result's register, two details, and the operands' registers.
  void take_instruction(const Numbers& listed, size_t access_count, size_t table_count) {
    require(listed.size() >= 4 && listed.size() <= 4 + kMaxOperands, "an instruction's fields");
    Instruction next{choice(listed[0], Primitive::ColumnSum), 0, {}, 0, listed[2], listed[3]};
    next.out = take_register(listed[1], pass.constant_count);
    for (size_t i = 4; i < listed.size(); ++i) next.operands[i - 4] = take_register(listed[i], 0);
    switch (next.primitive) {
      case Primitive::Position:
      case Primitive::Load:
      case Primitive::Store:
        within(next.detail, 0, int64_t(access_count) - 1);
        break;
      case Primitive::LookUp:
        within(next.detail, 0, int64_t(table_count) - 1);
        break;
      case Primitive::Swap:
      case Primitive::Round:
        within(next.detail, 1, 24);
        break;
      case Primitive::Share:
        within(next.detail, int(Format::BF8), int(Format::BF4));
        break;
      case Primitive::FMul:
      case Primitive::RowSum:
      case Primitive::ColumnSum:
        within(next.detail, 1, 4);
        break;
      case Primitive::Loop:
        require(next.detail == pass.dims + int(open_loops_.size()) && next.detail < kMaxVariables, "a loop's variable");
        pass.grid[next.detail] = std::max(pass.grid[next.detail], within(next.more, 0, kLargestSize));
        pass.variables = std::max(pass.variables, int(next.detail) + 1);
        open_loops_.push_back(int32_t(instructions_.size()));
        break;
      case Primitive::End:
        require(!open_loops_.empty(), "a loop for each end");
        next.partner = open_loops_.back(), open_loops_.pop_back();
        instructions_[next.partner].partner = int32_t(instructions_.size());
        break;
      default:
        break;
    }
    instructions_.push_back(next);
    double turns = next.primitive >= Primitive::RowSum ? 32 : next.primitive >= Primitive::Mad ? 4 : 1;
    for (int32_t loop : open_loops_) turns *= double(instructions_[loop].more);
    cost += turns;
  }

  int16_t take_register(int64_t number, int lowest) {
    pass.register_count = std::max(pass.register_count, int(within(number, lowest, kFrameSegments - 1)) + 1);
    return int16_t(number);
  }

  // The array, its format, whether there is an entry, and the pitch. Then the entry, the row and the column, each as
  // an offset and a factor for every variable.
  void take_access(const Numbers& listed) {
    const size_t terms = 1 + pass.variables;
    require(listed.size() == 4 + 3 * terms, "an access's fields");
    Access next{
        listed[0],          within(listed[3], 0, kLargestSize), choice(listed[1], Format::Integer), listed[2] != 0, {},
        affine(&listed[4]), affine(&listed[4 + terms]),         affine(&listed[4 + 2 * terms])};
    const int64_t lane_step = next.column.factors[kLane];
    bool whole = next.column.offset % kTile == 0;
    for (int i = kLane + 1; i < pass.variables; ++i) whole &= next.column.factors[i] % kTile == 0;
    next.lanes = next.pitch || next.row.factors[kLane] || lane_step < 0 || lane_step > 1 ? Access::Lanes::Scattered
                 : lane_step == 0                                                        ? Access::Lanes::Repeated
                 : whole                                                                 ? Access::Lanes::Segment
                                                                                         : Access::Lanes::Shifted;
    accesses.push_back(next);
  }

  Affine affine(const int64_t* listed) const {
    Affine result{listed[0], {}};
    double largest = std::abs(double(result.offset));
    for (int i = 0; i < pass.variables; ++i) {
      result.factors[i] = listed[1 + i];
      largest += std::abs(double(listed[1 + i])) * double(pass.grid[i] + kTile);
    }
    require(largest < kLargestIndex, "indices that do not overflow");
    return result;
  }

  void choose_block() {
    const int registers = std::max(pass.register_count - pass.constant_count, 1);
    const int64_t size = pass.grid[pass.along];
    const int room =
        std::min(std::max(kCachedSegments / registers, 8), (kFrameSegments - pass.constant_count) / registers);
    pass.block = int(std::min<int64_t>({size, kLongestBlock, room > kRowsPerStep ? room & -kRowsPerStep : room}));
    for (int i = kLane + 1; i < pass.dims; ++i) blocks *= i == pass.along ? ceil_div(size, pass.block) : pass.grid[i];
    cost *= pass.block;
  }

  std::vector<uint32_t> constants_;
  std::vector<Instruction> instructions_;
  std::vector<int32_t> open_loops_;
};

class CheckedProgram {
 public:
  std::vector<CheckedPass> passes;

  const Condition when;

  CheckedProgram(const std::vector<ListedPass>& listed, const std::vector<Words>& tables, Condition when)
      : when(when), held_(tables) {
    for (const Words& each : tables) {
      const size_t size = each.size();
      require(size > 0 && size <= 1u << 31 && (size & (size - 1)) == 0, "tables whose size is a power of two");
      tables_.push_back({each.data(), uint32_t(size - 1)});
    }
    passes.reserve(listed.size());
    for (const ListedPass& each : listed) passes.emplace_back(each, tables_);
  }

  CheckedProgram(const CheckedProgram&) = delete;

  void check_arrays(const std::vector<Packed>& arrays, const std::vector<bool>& writable) const {
    for (const CheckedPass& each : passes) {
      for (int i = 0; i < each.pass.instruction_count; ++i) {
        const Instruction& instruction = each.pass.instructions[i];
        const bool stores = instruction.primitive == Primitive::Store;
        if (!stores && instruction.primitive != Primitive::Load) continue;
        const Access& access = each.accesses[instruction.detail];
        const int64_t array = within(access.array, 0, int64_t(arrays.size()) - 1);
        require(segment_bytes(arrays[array].format) == segment_bytes(access.format), "arrays in the program's formats");
        require(!stores || writable[array], "results that may be written");
      }
    }
  }

  // With a condition, the jobs that meet it.
  std::vector<int32_t> chosen_jobs(const std::vector<Packed>& arrays, const int32_t* jobs, int64_t count,
                                   int64_t entries) const {
    std::vector<int32_t> chosen;
    if (!when) return chosen;
    const Packed& words = arrays[within(when->first, 0, int64_t(arrays.size()) - 1)];
    require(words.panels > 0 && words.rows > 0, "a word for the condition");
    within(when->second, 0, entries - 1);
    for (int32_t job = 0; job < count; ++job) {
      const int32_t slot = jobs[job * entries + when->second];
      if (0 <= slot && slot < words.slots && std::memcmp(segment_at(words, slot, 0, 0), "\0\0\0", 4))
        chosen.push_back(job);
    }
    return chosen;
  }

  // The one pass of a function of the register.
  const Pass* activation() const {
    require(passes.size() == 1 && passes[0].accesses.empty(), "an activation of one pass, without arrays");
    return &passes[0].pass;
  }

 private:
  std::vector<Words> held_;
  std::vector<Table> tables_;
};

}  // namespace meshtwin
