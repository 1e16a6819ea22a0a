add_native_module(_jpeg formats avx2.cpp avx512.cpp decode.cpp header.cpp huffman.cpp module.cpp)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU") # version 12 warns of its own header for these instructions
  set_source_files_properties(avx512.cpp PROPERTIES COMPILE_OPTIONS -Wno-maybe-uninitialized)
endif()
