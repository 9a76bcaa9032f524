# A module of its own, so that no option chosen for speed can reach arithmetic that must not move.
nanobind_add_module(_exact NOMINSIZE module.cpp)
set(options -O3 -fno-fast-math -ffp-contract=off)
if(MSVC)
  list(TRANSFORM options PREPEND "/clang:")
endif()
target_compile_options(_exact PRIVATE ${options})
install(TARGETS _exact LIBRARY DESTINATION relume/engines/exact)
