add_native_module(_replay episodes adding.cpp drawing.cpp module.cpp ring.cpp storing.cpp)
