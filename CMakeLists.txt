cmake_minimum_required(VERSION 3.20)
project(relume LANGUAGES NONE)

set(cure "Install GCC 12+ or Clang 14+ and try again. Debian and Ubuntu: apt install g++. \
macOS: xcode-select --install. Windows: add Visual Studio's 'C++ Clang tools', and set \
CMAKE_GENERATOR_TOOLSET=ClangCL. Or install a Relume wheel, which needs no compiler.")
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR "Building Relume from source needs a C++ compiler, and none was found. ${cure}")
endif()
enable_language(CXX)
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "Relume's kernels use vector extensions that ${CMAKE_CXX_COMPILER_ID} "
                      "${CMAKE_CXX_COMPILER_VERSION} lacks. ${cure}")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_kernels NOMINSIZE
  native/module.cpp native/network.cpp native/pixels.cpp native/cpu.cpp)
target_link_libraries(_kernels PRIVATE Threads::Threads)

# The one kernel source, compiled for one instruction set. cpu.cpp chooses among them at run time.
function(add_kernels name)
  set(options -O3 -ffp-contract=fast -fno-math-errno ${ARGN})
  if(MSVC)
    list(TRANSFORM options PREPEND "/clang:")
  endif()
  add_library(${name} OBJECT native/kernels.cpp)
  target_compile_definitions(${name} PRIVATE RELUME_ISA=${name})
  target_compile_options(${name} PRIVATE ${options})
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_link_libraries(_kernels PRIVATE ${name})
endfunction()

add_kernels(portable)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" RELUME_X86)
if(RELUME_X86)
  set(avx512 -mfma -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  add_kernels(avx2 -mavx2 -mfma)
  add_kernels(avx512 ${avx512})
  add_kernels(avx512bf16 ${avx512} -mavx512bf16)
  target_compile_definitions(_kernels PRIVATE RELUME_X86)
endif()

install(TARGETS _kernels LIBRARY DESTINATION relume/engines/native)

if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/native/exact/CMakeLists.txt)
  add_subdirectory(native/exact)
endif()
