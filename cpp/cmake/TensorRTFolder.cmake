# Installs tensorrt-MAJOR/, which is laid out like TensorRT's own archive and has its libraries' names.
#
# Those names are only for the linker. A program that is linked to them needs tensorkiln by its own name, and nothing
# here has a name that a program linked to NVIDIA's libraries looks for.
function(install_tensorrt_folder major)
  file(READ ${PROJECT_SOURCE_DIR}/include/NvInferVersion.h versions)
  if(NOT versions MATCHES "TENSORKILN_TRT_MAJOR == ${major}\n(#define[^\n]*\n#define[^\n]*\n)")
    message(FATAL_ERROR "TENSORKILN_TRT_FOLDERS has '${major}', but takes only 7, 8, 10 and 11.")
  endif()
  set(folder tensorrt-${major})

  # With plain numbers, as projects' CMake files read them.
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/${folder}/NvInferVersion.h CONTENT
    "// The version of TensorRT's interface that these headers present. tensorkiln is not affiliated with NVIDIA.

#pragma once

#define TENSORKILN_TRT_MAJOR ${major}
#define NV_TENSORRT_MAJOR ${major}
${CMAKE_MATCH_1}#define NV_TENSORRT_BUILD 0
")
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/include DESTINATION ${folder} PATTERN NvInferVersion.h EXCLUDE)
  install(FILES ${PROJECT_BINARY_DIR}/${folder}/NvInferVersion.h DESTINATION ${folder}/include)

  install(TARGETS tensorkiln DESTINATION ${folder}/lib)
  set(names nvinfer nvinfer_plugin nvonnxparser nvparsers nvcaffe_parser)
  if(WIN32)
    list(TRANSFORM names APPEND _${major} OUTPUT_VARIABLE numbered)
    list(APPEND names ${numbered})
  endif()
  foreach(name IN LISTS names)
    install(FILES $<TARGET_LINKER_FILE:tensorkiln> DESTINATION ${folder}/lib
      RENAME $<TARGET_LINKER_FILE_PREFIX:tensorkiln>${name}$<TARGET_LINKER_FILE_SUFFIX:tensorkiln>)
  endforeach()
endfunction()
