cmake_minimum_required(VERSION 3.18)
project(headrace LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

option(HEADRACE_WERROR "Make warnings in our own code errors" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# The Skylake family decodes a loop anew in each round if a jump in it touches such a boundary.
include(CheckCXXCompilerFlag)
set(ALIGNED_JUMPS -Wa,-mbranches-within-32B-boundaries)
check_cxx_compiler_flag(${ALIGNED_JUMPS} CAN_ALIGN_JUMPS)

function(add_native_module name folder)
  nanobind_add_module(${name} NOMINSIZE ${ARGN})
  target_link_libraries(${name} PRIVATE Python::NumPy Threads::Threads)
  target_compile_options(${name} PRIVATE -Wall -Wextra $<$<BOOL:${HEADRACE_WERROR}>:-Werror>)
  target_compile_options(${name} PRIVATE $<$<BOOL:${CAN_ALIGN_JUMPS}>:${ALIGNED_JUMPS}>)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_SIZEOF_VOID_P EQUAL 8)
    target_sources(${name} PRIVATE ${PROJECT_SOURCE_DIR}/native/common/parking.cpp)
    target_link_options(${name} PRIVATE LINKER:--wrap=__gxx_personality_v0)
  endif()
  install(TARGETS ${name} LIBRARY DESTINATION headrace/${folder})
endfunction()

add_subdirectory(native/engine)
add_subdirectory(native/records)
add_subdirectory(native/jpeg)
add_subdirectory(native/replay)
