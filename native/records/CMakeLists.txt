add_native_module(
  _records formats
  bind_locations.cpp decoders.cpp example.cpp framing.cpp locations.cpp module.cpp
  reading.cpp source.cpp to_python.cpp ../common/crc32c.cpp
)
