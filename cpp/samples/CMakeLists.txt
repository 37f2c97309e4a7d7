# The samples that use TensorRT's API need CUDA's runtime for a GPU's memory. Without it, they use the CPU.
if(NOT CMAKE_CROSSCOMPILING AND NOT TENSORKILN_SANITIZE)
  find_package(CUDAToolkit QUIET)
endif()
if(WIN32)
  enable_language(RC)
endif()

foreach(sample run generate deconvolution mnist mnist_int8 plugin)
  # On Windows, the manifest makes arguments and paths UTF-8.
  add_executable(sample_${sample} ${sample}.cpp $<$<PLATFORM_ID:Windows>:utf8.$<IF:$<BOOL:${MSVC}>,manifest,rc>>)
  target_link_libraries(sample_${sample} PRIVATE tensorkiln::tensorkiln)
  if(CUDAToolkit_FOUND AND NOT sample MATCHES "^(run|generate)$")
    target_link_libraries(sample_${sample} PRIVATE CUDA::cudart_static)
    target_compile_definitions(sample_${sample} PRIVATE SAMPLES_HAVE_CUDA)
  endif()
endforeach()
target_compile_definitions(sample_deconvolution PRIVATE TENSORKILN_TRT_MAJOR=8)
