// NumPy's C interface. Built with the headers of NumPy 2, a module runs on NumPy 1.26 as well.
#pragma once

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_1_25_API_VERSION  // 1.26 added nothing to it
#include <numpy/arrayobject.h>
