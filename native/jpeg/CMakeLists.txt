add_native_module(_jpeg formats avx2.cpp avx512.cpp decode.cpp header.cpp huffman.cpp module.cpp)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # Version 12 warns of its own header for these instructions.
  set_source_files_properties(avx512.cpp PROPERTIES COMPILE_OPTIONS -Wno-maybe-uninitialized)
  # By default it does not order instructions before it gives them registers.
  set_source_files_properties(avx2.cpp decode.cpp PROPERTIES COMPILE_OPTIONS "-fschedule-insns;-fsched-pressure")
endif()
