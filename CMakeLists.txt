cmake_minimum_required(VERSION 3.18)
project(headrace LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

add_subdirectory(native/engine)
add_subdirectory(native/records)
add_subdirectory(native/jpeg)
