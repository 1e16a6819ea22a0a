add_native_module(
  _native core
  arena.cpp calls.cpp columns.cpp copying.cpp keys.cpp memory.cpp meter.cpp module.cpp taking.cpp
  values.cpp
)
