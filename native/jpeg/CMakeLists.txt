nanobind_add_module(_jpeg NOMINSIZE avx2.cpp avx512.cpp decode.cpp header.cpp huffman.cpp module.cpp)
target_link_libraries(_jpeg PRIVATE Python::NumPy)
target_compile_options(_jpeg PRIVATE -Wall -Wextra)
install(TARGETS _jpeg LIBRARY DESTINATION headrace/formats)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU") # version 12 warns of its own header for these instructions
  set_source_files_properties(avx512.cpp PROPERTIES COMPILE_OPTIONS -Wno-maybe-uninitialized)
endif()
