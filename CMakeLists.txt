# The engine's C++ tests. Generated projects have a CMakeLists.txt of their own, with Vitis targets.
cmake_minimum_required(VERSION 3.16)
project(bapipe_engine CXX)

option(BAPIPE_SANITIZE "Build with the address and undefined-behaviour sanitizers" ON)
set(CMAKE_CXX_STANDARD 14)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
find_package(Threads REQUIRED)
enable_testing()

# HLS pragmas and loop labels mean nothing to an ordinary compiler.
add_compile_options(-O1 -g -ffp-contract=off -Wall -Wextra -Werror -Wno-unknown-pragmas
                    -Wno-unused-label)
if(BAPIPE_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

# The instruction set's header is generated from isa.py, by a Python that has bapipe-hls installed.
find_program(BAPIPE_PYTHON python3 HINTS "${PROJECT_SOURCE_DIR}/.venv/bin")
add_custom_command(
  OUTPUT isa.hpp
  COMMAND "${BAPIPE_PYTHON}" -m bapipe_hls._fpga.isa_header "${PROJECT_BINARY_DIR}/isa.hpp"
  DEPENDS bapipe_hls/_fpga/isa.py bapipe_hls/_fpga/isa_header.py
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  VERBATIM)
add_custom_target(isa_header DEPENDS isa.hpp)

function(engine_test name source)
  add_executable(${name} tests/cpp/${source}_test.cpp)
  target_include_directories(${name} PRIVATE templates "${PROJECT_BINARY_DIR}")
  add_dependencies(${name} isa_header)
  target_link_libraries(${name} PRIVATE Threads::Threads)
  target_compile_definitions(${name} PRIVATE ${ARGN})
  add_test(NAME ${name} COMMAND ${name})
endfunction()

# The fast build reads a memory without its banks, so that test is also built as Vitis simulates it.
configure_file(templates/stand_ins/hls_stream.h hls_stream.h COPYONLY)
engine_test(memory_fast memory)
engine_test(memory_in_banks memory BAPIPE_VITIS)
foreach(unit array cursor formats lookup vector)
  engine_test(${unit}_fast ${unit} BAPIPE_SPECIALISED)
  engine_test(${unit}_checked ${unit} BAPIPE_CHECKED)
endforeach()
engine_test(probes probes BAPIPE_CHECKED)
