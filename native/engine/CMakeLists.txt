nanobind_add_module(_native NOMINSIZE
    module.cpp arena.cpp calls.cpp columns.cpp copying.cpp keys.cpp memory.cpp meter.cpp
    taking.cpp values.cpp)
target_link_libraries(_native PRIVATE Python::NumPy Threads::Threads)
target_compile_options(_native PRIVATE -Wall -Wextra)
install(TARGETS _native LIBRARY DESTINATION headrace/core)
