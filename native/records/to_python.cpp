#include "to_python.h"

#include <nanobind/stl/vector.h>

#include "../common/numpy.h"

namespace nb = nanobind;

namespace headrace {
namespace {

nb::object checked(PyObject* object) {
  if (!object) throw nb::python_error();
  return nb::steal(object);
}

// A feature with no kind becomes an empty array of bool, which NumPy promotes to any other dtype.
int type_of(Kind kind) {
  constexpr int kTypes[] = {NPY_BOOL, NPY_OBJECT, NPY_FLOAT32, NPY_INT64};
  return kTypes[int(kind)];
}

nb::object new_array(size_t count, int type) {
  npy_intp size = count;
  return checked(PyArray_SimpleNew(1, &size, type));
}

template <typename T>
T* data_of(nb::handle array) {
  return static_cast<T*>(PyArray_DATA(reinterpret_cast<PyArrayObject*>(array.ptr())));
}

nb::object to_string(std::string_view chars, bool is_text) {
  const char* data = chars.empty() ? "" : chars.data();
  return checked(is_text ? PyUnicode_DecodeUTF8(data, chars.size(), nullptr)
                         : PyBytes_FromStringAndSize(data, chars.size()));
}

template <typename Get>
nb::object string_array(size_t count, bool is_text, Get get) {
  nb::object array = new_array(count, NPY_OBJECT);
  PyObject** items = data_of<PyObject*>(array);
  for (size_t i = 0; i < count; ++i) items[i] = to_string(get(i).chars(), is_text).release().ptr();
  return array;
}

nb::object take_values(Column& column) {
  if (column.spec.kind == Kind::kBytes) {
    return string_array(column.value_count, column.spec.is_text,
                        [&](size_t i) { return column.strings[i]; });
  }
  npy_intp size = column.value_count;
  uint8_t* memory = column.numbers.release();
  nb::capsule owner(memory, [](void* owned) noexcept { std::free(owned); });
  const int type = type_of(column.spec.kind);
  nb::object array = checked(PyArray_SimpleNewFromData(1, &size, type, memory));
  if (PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(array.ptr()), owner.release().ptr())) {
    throw nb::python_error();
  }
  return array;
}

// Makes a dict of each Example, with sorted keys, since files keep them in no steady order.
class DictMaker {
 public:
  nb::object make(Bytes payload) {
    example_.parse(payload);
    sorted_.clear();
    for (const Entry& entry : example_.entries()) sorted_.push_back(&entry);
    std::sort(sorted_.begin(), sorted_.end(), [](const Entry* a, const Entry* b) {
      if (a->is_list != b->is_list) return b->is_list;
      const int order = a->key.compare(b->key);
      return order ? order < 0 : a < b;
    });
    nb::dict row;
    for (size_t i = 0; i < sorted_.size(); ++i) {
      const Entry& entry = *sorted_[i];
      const Entry* next = i + 1 < sorted_.size() ? sorted_[i + 1] : nullptr;
      if (next && next->is_list == entry.is_list && next->key == entry.key) continue;
      nb::object key = key_for(entry.key);
      if (entry.is_list) {
        while (row.contains(key)) key = to_string(kListPrefix, true) + key;
        row[key] = steps_of(entry);
      } else {
        row[key] = values_of(example_.feature(entry), Kind::kNone);
      }
    }
    return row;
  }

 private:
  nb::object key_for(std::string_view chars) {
    nb::object& key = keys_[chars];
    if (!key.is_valid()) key = to_string(chars, true);
    return key;
  }

  nb::object values_of(const Feature& feature, Kind fallback) const {
    if (feature.kind == Kind::kNone) return new_array(0, type_of(fallback));
    if (feature.kind == Kind::kBytes) {
      return string_array(feature.count, false,
                          [&](size_t i) { return example_.run(feature.first_run + i); });
    }
    nb::object array = new_array(feature.count, type_of(feature.kind));
    example_.copy_numbers(feature, data_of<uint8_t>(array));
    return array;
  }

  nb::object steps_of(const Entry& entry) const {
    Kind kind = Kind::kNone;
    for (uint32_t step = 0; step < entry.steps() && kind == Kind::kNone; ++step) {
      kind = example_.feature(entry, step).kind;
    }
    nb::list steps;
    for (uint32_t step = 0; step < entry.steps(); ++step) {
      steps.append(values_of(example_.feature(entry, step), kind));
    }
    return steps;
  }

  Example example_;
  std::vector<const Entry*> sorted_;
  std::unordered_map<std::string_view, nb::object> keys_;
};

}  // namespace

void import_numpy() {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
}

nb::object to_array(const std::vector<int64_t>& values) {
  nb::object array = new_array(values.size(), NPY_INT64);
  std::copy(values.begin(), values.end(), data_of<int64_t>(array));
  return array;
}

nb::object take_rows(PayloadDecoder& decoder) {
  nb::list rows;
  DictMaker dicts;
  for (size_t row = 0; row < decoder.rows; ++row) {
    const Bytes payload = decoder.payloads[row];
    rows.append(decoder.examples ? dicts.make(payload) : to_string(payload.chars(), false));
  }
  decoder.clear();
  return rows;
}

nb::object take_columns(ColumnDecoder& decoder) {
  nb::list columns;
  for (Column& column : decoder.columns) {
    columns.append(nb::make_tuple(take_values(column), column.defaulted, column.ends,
                                  column.step_counts, column.step_sizes));
  }
  decoder.clear();
  return columns;
}

}  // namespace headrace
