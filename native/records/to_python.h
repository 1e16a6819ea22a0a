// Turns what decoders have gathered into Python objects. All of this needs the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include "decoders.h"

namespace headrace {

void import_numpy();

void bind_locations(nanobind::module_& m);

nanobind::object to_array(const std::vector<int64_t>& values);

// A list of the payloads, as bytes or as dicts. The decoder is left empty.
nanobind::object take_rows(PayloadDecoder& decoder);

// For each column: `(values, defaulted, ends, step_counts, step_sizes)`, a flat array and four
// lists. The decoder is left empty.
nanobind::object take_columns(ColumnDecoder& decoder);

}  // namespace headrace
