# The library, its samples and the tests' own programs, for one platform.
cmake_minimum_required(VERSION 3.21)
project(tensorkiln_tests LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(TENSORKILN_STRICT ON CACHE BOOL "")
add_subdirectory(../../cpp cpp)
get_directory_property(compile_options DIRECTORY ../../cpp COMPILE_OPTIONS)
get_directory_property(link_options DIRECTORY ../../cpp LINK_OPTIONS)
add_compile_options(${compile_options})
add_link_options(${link_options})
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/cpp/bin)

find_package(Threads REQUIRED)
link_libraries(tensorkiln::tensorkiln Threads::Threads)
add_executable(runner runner.cpp)
add_executable(checks checks.cpp check_building.cpp check_layers.cpp check_plugins.cpp check_refitting.cpp
  check_running.cpp)
add_library(plugin_library MODULE plugin_library.cpp)
set_target_properties(plugin_library PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
add_dependencies(checks plugin_library)
target_compile_definitions(checks PRIVATE PLUGIN_LIBRARY="$<TARGET_FILE:plugin_library>")

# For a test that has put a fake driver in its own process.
add_library(runner_module MODULE runner.cpp)
set_target_properties(runner_module PROPERTIES PREFIX "" SUFFIX "" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
