add_native_module(
  _native support
  alarm.cpp arena.cpp calls.cpp columns.cpp copying.cpp digests.cpp keys.cpp memory.cpp meter.cpp
  module.cpp pages.cpp values.cpp ../common/crc32c.cpp
)
