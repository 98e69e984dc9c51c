cmake_minimum_required(VERSION 3.18)
project(trueroll LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR MSVC)
  message(FATAL_ERROR "trueroll builds its kernels with GCC 11+ or Clang 14+, and found neither. Install one: "
    "'apt install g++', 'dnf install gcc-c++' or 'xcode-select --install'. On Windows, use WSL.")
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(NATIVE src/trueroll/devices/cpu/native)
# The bits depend on the first two: the compiler may neither fuse nor reorder arithmetic.
set(FLAGS -fno-fast-math -ffp-contract=off -fno-math-errno -fno-strict-aliasing -O3 -Wall -Wextra)

option(TRUEROLL_EMULATED "For tests: build the AVX-512 and VNNI kernels over SIMDe, to run on AVX2" OFF)
if(TRUEROLL_EMULATED)
  add_compile_definitions(TRUEROLL_EMULATED)
  list(APPEND FLAGS -O1 -Wno-psabi)  # The build takes longer than the tests.
endif()

nanobind_add_module(_native NOMINSIZE ${NATIVE}/attention.cpp ${NATIVE}/bindings.cpp ${NATIVE}/delta.cpp
  ${NATIVE}/experts.cpp ${NATIVE}/gradients.cpp ${NATIVE}/isa.cpp ${NATIVE}/linear.cpp ${NATIVE}/pool.cpp
  ${NATIVE}/sampler.cpp ${NATIVE}/tree_attention.cpp)
target_compile_options(_native PRIVATE ${FLAGS})
target_link_libraries(_native PRIVATE Threads::Threads)

# The inner loops are compiled once per instruction set. Everything else runs on the architecture's baseline.
function(add_isa isa sources)
  string(TOUPPER ${isa} upper)
  foreach(source ${sources})
    add_library(${source}_${isa} OBJECT ${NATIVE}/${source}.cpp)
    target_compile_definitions(${source}_${isa} PRIVATE TABLE=${source}_${isa} ISA_${upper})
    if(TRUEROLL_EMULATED AND isa MATCHES "avx512|vnni")
      target_include_directories(${source}_${isa} PRIVATE tests/support/simde)
      target_compile_options(${source}_${isa} PRIVATE ${FLAGS} -mavx2 -mfma)
    else()
      target_compile_options(${source}_${isa} PRIVATE ${FLAGS} ${ARGN})
    endif()
    target_sources(_native PRIVATE $<TARGET_OBJECTS:${source}_${isa}>)
  endforeach()
endfunction()

set(LOOPS "primitives;exact_sums;gradient_loops")
set(TARGET_CPU "${CMAKE_OSX_ARCHITECTURES}")
if(NOT TARGET_CPU)
  set(TARGET_CPU "${CMAKE_SYSTEM_PROCESSOR}")
endif()
add_isa(portable "${LOOPS}")
if(TARGET_CPU MATCHES "^(x86_64|AMD64|amd64)$")
  set(AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  add_isa(avx2 "${LOOPS}" -mavx2 -mfma)
  add_isa(avxvnni exact_sums -mavx2 -mfma -mavxvnni)
  add_isa(avx512 "${LOOPS}" ${AVX512})
  add_isa(avx512vnni exact_sums ${AVX512} -mavx512vnni)
  add_isa(avx512bf16 primitives ${AVX512} -mavx512bf16)
elseif(TARGET_CPU MATCHES "^(aarch64|arm64)$")
  add_isa(neon "${LOOPS}")
else()
  message(FATAL_ERROR "trueroll builds for x86-64 or 64-bit Arm, one at a time; the target is '${TARGET_CPU}'.")
endif()

install(TARGETS _native LIBRARY DESTINATION trueroll/devices/cpu)
