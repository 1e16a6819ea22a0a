#define HEADRACE_IMPORTS_NUMPY
#include "python.h"

NB_MODULE(_native, module) {
    if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
    headrace::bind_alarm(module);
    headrace::bind_calls(module);
    headrace::bind_columns(module);
    headrace::bind_digests(module);
    headrace::bind_keys(module);
    headrace::bind_memory(module);
    headrace::bind_meter(module);
    headrace::bind_pages(module);
    headrace::bind_values(module);
}
