# A module of its own, so that rendering never loads it.
nanobind_add_module(_halves module.cpp)

function(add_halves set)
  add_instruction_set(_halves ${set}_halves halves.cpp ${ARGN})
endfunction()

add_halves(portable)
if(RELUME_X86)
  add_halves(avx2 -mavx2 -mfma)
  add_halves(avx512 ${avx512})
  add_halves(avx512bf16 ${avx512} ${bf16})
  target_compile_definitions(_halves PRIVATE RELUME_X86)
elseif(RELUME_ARM)
  add_halves(neon -DRELUME_NEON)
  target_compile_definitions(_halves PRIVATE RELUME_ARM)
endif()

install(TARGETS _halves LIBRARY DESTINATION relume/training/fused)
