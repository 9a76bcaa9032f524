# For training the upscaler. A module of its own, so that upscaling never loads it.
nanobind_add_module(_operations NOMINSIZE module.cpp)

set(options -O3 -fno-math-errno -fno-trapping-math)
if(MSVC)
  list(TRANSFORM options PREPEND "/clang:")
endif()
target_compile_options(_operations PRIVATE ${options})

install(TARGETS _operations LIBRARY DESTINATION relume/training/fused)
