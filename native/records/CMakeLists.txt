nanobind_add_module(
  _records NOMINSIZE
  bind_locations.cpp crc32c.cpp decoders.cpp example.cpp framing.cpp locations.cpp module.cpp
  reading.cpp source.cpp to_python.cpp
)
target_link_libraries(_records PRIVATE Python::NumPy)
install(TARGETS _records LIBRARY DESTINATION headrace/formats)
