# Forward and backward kernels for training on a CPU, in modules that rendering never loads.
nanobind_add_module(_halves renderer/module.cpp)

function(add_backward set)
  add_instruction_set(_halves ${set}_backward renderer/kernels.cpp ${ARGN})
endfunction()

add_backward(portable)
if(RELUME_X86)
  add_backward(avx2 -mavx2 -mfma)
  add_backward(avx512 ${avx512})
  add_backward(avx512bf16 ${avx512} ${bf16})
  target_compile_definitions(_halves PRIVATE RELUME_X86)
elseif(RELUME_ARM)
  add_backward(neon -DRELUME_NEON)
  target_compile_definitions(_halves PRIVATE RELUME_ARM)
endif()

nanobind_add_module(_operations NOMINSIZE upscaler/module.cpp)
set(options -O3 -fno-math-errno -fno-trapping-math)
if(MSVC)
  list(TRANSFORM options PREPEND "/clang:")
endif()
target_compile_options(_operations PRIVATE ${options})

install(TARGETS _halves _operations LIBRARY DESTINATION relume/training/fused)
