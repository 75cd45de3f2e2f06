// Calls that are kept with their arguments, to be made again with no Python between them.
#pragma once

#include <deque>
#include <functional>
#include <tuple>

#include "checked_program.h"

namespace meshtwin {

// An argument that stays valid for as long as the tape holds it. Arrays and lists own their contents already.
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

// Each call checks its arguments again, so the tables that it holds may be rewritten between two plays.
class Tape {
 public:
  bool recording = false;

  void add(std::function<void()> call) { calls_.push_back(std::move(call)); }

  void play() const {
    for (size_t i = 0; i < calls_.size(); ++i) {
      calls_[i]();
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
    }
  }

 private:
  std::deque<std::function<void()>> calls_;  // whose entries stay where they are while it grows
};

// A method of a class that has a `tape`, which records its calls.
template <class Owner, class... Arguments>
auto taped(void (Owner::*method)(Arguments...) const) {
  return [method](Owner& owner, Arguments... arguments) {
    (owner.*method)(arguments...);
    if (!owner.tape.recording) return;
    owner.tape.add([&owner, method, held = std::make_tuple(Held<Arguments>{arguments}...)] {
      std::apply([&](const auto&... each) { (owner.*method)(each.value...); }, held);
    });
  };
}

}  // namespace meshtwin
