cmake_minimum_required(VERSION 3.18...3.30)
project(meshtwin LANGUAGES CXX)

option(MESHTWIN_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP)

# Every rounding in the kernels is deliberate.
add_compile_options(-ffp-contract=off -fno-fast-math -fno-strict-aliasing)
if(MESHTWIN_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
endif()

nanobind_add_module(_native NOMINSIZE csrc/module.cpp)

function(add_instruction_set name)
  add_library(kernels_${name} OBJECT csrc/kernels.cpp)
  target_compile_definitions(kernels_${name} PRIVATE MESHTWIN_ISA=${name})
  target_compile_options(kernels_${name} PRIVATE $<IF:$<BOOL:${MESHTWIN_SANITIZE}>,-O1,-O2> ${ARGN})
  target_link_libraries(_native PRIVATE kernels_${name})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon)
else()
  add_instruction_set(sse2)
  add_instruction_set(avx2 -mavx2 -mfma -mtune=haswell)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mtune=skylake-avx512)
endif()

if(OpenMP_CXX_FOUND)
  target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "The compiler has no OpenMP, so meshtwin's kernels will use one thread")
endif()

install(TARGETS _native LIBRARY DESTINATION meshtwin)
