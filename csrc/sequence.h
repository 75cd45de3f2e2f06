// Calls that are kept with their arguments, to be made later, any number of times, with no Python between them.
#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <tuple>

#include "checked_program.h"

namespace meshtwin {

using Findings = nb::ndarray<const uint8_t, nb::c_contig, nb::device::cpu>;

// An argument that stays valid for as long as the sequence holds it. Arrays and lists own their contents already.
template <class Argument>
struct Held {
  Argument value;
};

template <>
struct Held<nb::handle> {
  nb::object value;
  Held(nb::handle given) : value(nb::borrow(given)) {}
};

template <>
struct Held<const CheckedProgram*> {
  const CheckedProgram* value;
  nb::object owner;
  Held(const CheckedProgram* given) : value(given), owner(given ? nb::find(given) : nb::none()) {}
};

template <>
struct Held<const CheckedProgram&> {
  const CheckedProgram& value;
  nb::object owner;
  Held(const CheckedProgram& given) : value(given), owner(nb::find(given)) {}
};

// Each call checks its arguments when it is made, so the arrays that it holds may be rewritten between two plays.
class Sequence {
 public:
  bool is_open = false;  // then calls are kept, and not made

  void add(std::function<void()> call) {
    calls_.push_back([call = std::move(call)] { return call(), false; });
  }

  // A place at which Python takes over: always, or only if `findings` is not all zeros. Returns its number.
  size_t add_stop(std::optional<Findings> findings) {
    calls_.push_back([findings] {
      return !findings ||
             std::any_of(findings->data(), findings->data() + findings->size(), [](uint8_t x) { return x; });
    });
    return calls_.size() - 1;
  }

  // From call `first` on. Returns the number of the stop that ended it, if one did.
  std::optional<size_t> play(size_t first) const {
    for (size_t i = first; i < calls_.size(); ++i) {
      if (calls_[i]()) return i;
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
    }
    return std::nullopt;
  }

 private:
  std::deque<std::function<bool()>> calls_;  // whose entries stay where they are while it grows
};

// A method of a class that has a `sequence`, which keeps its calls while it is open.
template <class Owner, class... Arguments>
auto keepable(void (Owner::*method)(Arguments...) const) {
  return [method](Owner& owner, Arguments... arguments) {
    if (!owner.sequence.is_open) return (owner.*method)(arguments...);
    owner.sequence.add([&owner, method, held = std::make_tuple(Held<Arguments>{arguments}...)] {
      std::apply([&](const auto&... each) { (owner.*method)(each.value...); }, held);
    });
  };
}

}  // namespace meshtwin
