// The bindings of locations.h. They run several times for each sample, so they take arrays through
// NumPy's own interface, which is much quicker than nanobind's.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <functional>
#include <optional>

#include "../common/numpy.h"

#include "framing.h"
#include "locations.h"
#include "to_python.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace headrace {
namespace {

constexpr int64_t kRead = -1, kChanged = -2;

// Owns a descriptor, of a file that should stay the version that it was.
class OpenFile {
 public:
  OpenFile(int descriptor, int64_t size, int64_t modified_ns)
      : source(descriptor), descriptor_(descriptor), size_(size), modified_ns_(modified_ns) {}
  OpenFile(const OpenFile&) = delete;
  ~OpenFile() { close(descriptor_); }

  bool unchanged() const {
    struct stat status;
    if (fstat(descriptor_, &status)) return false;
#ifdef __APPLE__
    const timespec time = status.st_mtimespec;
#else
    const timespec time = status.st_mtim;
#endif
    return status.st_size == size_ && time.tv_sec * 1'000'000'000LL + time.tv_nsec == modified_ns_;
  }

  FileSource source;

 private:
  int descriptor_;
  int64_t size_, modified_ns_;
};

// An `OpenFile`, a `bytes`, or a function that reads.
class Origin final : public Source {
 public:
  explicit Origin(nb::handle from) {
    if (PyBytes_Check(from.ptr())) {
      bytes_ = {reinterpret_cast<uint8_t*>(PyBytes_AS_STRING(from.ptr())),
                size_t(PyBytes_GET_SIZE(from.ptr()))};
    } else if (PyCallable_Check(from.ptr())) {
      read_ = from;
    } else {
      file_ = &nb::cast<OpenFile&>(from);
    }
  }

  size_t read(uint64_t offset, uint8_t* into, size_t count) override {
    if (file_) return file_->source.read(offset, into, count);
    if (read_) {
      const auto got = nb::cast<nb::bytes>(read_(offset, count));
      count = std::min(count, got.size());
      std::memcpy(into, got.data(), count);
      return count;
    }
    if (offset >= bytes_.size) return 0;
    count = std::min<uint64_t>(count, bytes_.size - offset);
    std::memcpy(into, bytes_.data + offset, count);
    return count;
  }

  const OpenFile* file() const { return file_; }

  // A file may keep the reader waiting, so other threads run meanwhile.
  template <typename Read>
  Outcome checked(Read read) {
    if (!file_) return read();
    nb::gil_scoped_release released;
    const Outcome outcome = read();
    return file_->unchanged() ? outcome : Outcome::kChanged;
  }

 private:
  OpenFile* file_ = nullptr;
  nb::handle read_;
  Bytes bytes_;
};

nb::object owned(PyObject* object) {
  if (!object) throw nb::python_error();
  return nb::steal(object);
}

PyArrayObject* array_of(nb::handle object) { return reinterpret_cast<PyArrayObject*>(object.ptr()); }

uint8_t* data_of(nb::handle bytes) {
  return reinterpret_cast<uint8_t*>(PyBytes_AS_STRING(bytes.ptr()));
}

// An array of indices, or a single one.
class Indices {
 public:
  explicit Indices(nb::handle given) {
    if (PyLong_Check(given.ptr())) {
      single_ = nb::cast<int64_t>(given);
      return;
    }
    array_ = owned(PyArray_FROM_OTF(given.ptr(), NPY_INT64, NPY_ARRAY_IN_ARRAY));
    data = static_cast<const int64_t*>(PyArray_DATA(array_of(array_)));
    count = PyArray_SIZE(array_of(array_));
  }

  const int64_t* data = &single_;
  size_t count = 1;

 private:
  int64_t single_ = 0;
  nb::object array_;
};

Values values_of(Origin& origin, uint64_t base, nb::handle table, size_t key) {
  if (!PyArray_Check(table.ptr()) || PyArray_TYPE(array_of(table)) != NPY_UINT32 ||
      !PyArray_ISCARRAY_RO(array_of(table))) {
    throw nb::type_error("a table is a contiguous array of uint32");
  }
  const auto* words = static_cast<const uint32_t*>(PyArray_DATA(array_of(table)));
  return {origin, base, words, size_t(PyArray_SIZE(array_of(table))), key};
}

NumberType type_of(nb::handle out) {
  if (PyArray_Check(out.ptr()) && PyArray_ISCARRAY(array_of(out))) {
    const int type = PyArray_TYPE(array_of(out));
    const size_t size = PyArray_ITEMSIZE(array_of(out));
    if (type == NPY_FLOAT32) return {true, size, 0, 0};
    if (type == NPY_BOOL) return {false, size, 0, 1};
    if (PyTypeNum_ISINTEGER(type)) {
      if (size == 8) return {false, size, INT64_MIN, INT64_MAX};
      const int64_t span = int64_t(1) << 8 * size, least = PyTypeNum_ISSIGNED(type) ? -span / 2 : 0;
      return {false, size, least, least + span - 1};
    }
  }
  throw nb::type_error("numbers are read into a contiguous array of float32, integers or bool");
}

size_t width_of(nb::handle out, const Indices& rows) {
  const size_t size = PyArray_SIZE(array_of(out)), width = rows.count ? size / rows.count : 0;
  if (width * rows.count != size) throw nb::value_error("the array does not fit the rows");
  return width;
}

int64_t read_rows(nb::handle from, uint64_t base, nb::handle table, size_t key, nb::handle rows,
                  nb::handle out) {
  Origin origin(from);
  const Values values = values_of(origin, base, table, key);
  const Indices indices(rows);
  const NumberType type = type_of(out);
  const size_t width = width_of(out, indices);
  auto* into = static_cast<uint8_t*>(PyArray_DATA(array_of(out)));
  int64_t culprit = 0;
  const Outcome outcome = origin.checked(
      [&] { return values.read_rows(indices.data, indices.count, width, type, into, culprit); });
  return outcome == Outcome::kRead ? kRead : outcome == Outcome::kChanged ? kChanged : culprit;
}

nb::object read_strings(nb::handle from, uint64_t base, nb::handle table, size_t key,
                        nb::handle which) {
  Origin origin(from);
  const Values values = values_of(origin, base, table, key);
  const Indices indices(which);
  nb::list strings;
  std::vector<uint8_t*> places(indices.count);
  for (size_t i = 0; i < indices.count; ++i) {
    const size_t size = values.string_size(indices.data[i]);
    const nb::object string = owned(PyBytes_FromStringAndSize(nullptr, size));
    places[i] = data_of(string);
    strings.append(string);
  }
  const Outcome outcome =
      origin.checked([&] { return values.read_strings(indices.data, indices.count, places.data()); });
  return outcome == Outcome::kRead ? nb::object(strings) : nb::none();
}

// Some rows of one key, from each of several records, with one check of each file at the end.
bool read_rows_of_each(nb::list places, size_t key, nb::handle rows, nb::handle out) {
  const Indices indices(rows);
  const size_t each = places.size() ? indices.count / places.size() : 0;
  if (each * places.size() != indices.count) throw nb::value_error("the indices do not fit");
  std::deque<Origin> origins;  // `values` refer to them, so they must not move
  std::vector<Values> values;
  std::vector<const OpenFile*> files;
  for (nb::handle place : places) {
    Origin& origin = origins.emplace_back(place[0]);
    values.push_back(values_of(origin, nb::cast<uint64_t>(place[1]), place[2], key));
    files.push_back(origin.file());
  }
  std::sort(files.begin(), files.end(), std::less<>());
  files.erase(std::unique(files.begin(), files.end()), files.end());

  const NumberType type = type_of(out);
  const size_t width = width_of(out, indices), stride = each * width * PyArray_ITEMSIZE(array_of(out));
  auto* into = static_cast<uint8_t*>(PyArray_DATA(array_of(out)));
  std::optional<nb::gil_scoped_release> released;
  if (!std::count(files.begin(), files.end(), nullptr)) released.emplace();
  int64_t culprit = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    const Outcome outcome = values[i].read_rows(indices.data + i * each, each, width, type, into + i * stride, culprit);
    if (outcome != Outcome::kRead) return false;
  }
  return std::all_of(files.begin(), files.end(), [](auto* file) { return !file || file->unchanged(); });
}

nb::object read_payload(OpenFile& file, uint64_t offset, uint64_t size) {
  if (size < kFramingBytes || size - kFramingBytes > kMaxRecordBytes) return nb::none();
  PyObject* bytes = owned(PyBytes_FromStringAndSize(nullptr, size)).release().ptr();
  nb::object record = nb::steal(bytes);
  {
    nb::gil_scoped_release released;
    uint8_t* data = data_of(bytes);
    const bool sound = read_exactly(file.source, offset, data, size) && unframe({data, size});
    if (sound && file.unchanged()) {
      std::memmove(data, data + kHeaderBytes, size - kFramingBytes);
    } else {
      size = 0;
    }
  }
  if (!size) return nb::none();
  record.release();
  _PyBytes_Resize(&bytes, size - kFramingBytes);
  return owned(bytes);
}

nb::object table_of(const Locator& locator, const nb::bytes& payload) {
  const Bytes bytes{data_of(payload), payload.size()};
  std::optional<std::vector<uint32_t>> table;
  {
    nb::gil_scoped_release released;
    table = locator.table_of(bytes);
  }
  if (!table) return nb::none();
  npy_intp size = table->size();
  nb::object array = owned(PyArray_SimpleNew(1, &size, NPY_UINT32));
  std::copy(table->begin(), table->end(), static_cast<uint32_t*>(PyArray_DATA(array_of(array))));
  return array;
}

}  // namespace

void bind_locations(nb::module_& m) {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
  m.attr("ABSENT") = kAbsent;
  m.attr("READ") = kRead;
  m.attr("CHANGED") = kChanged;
  nb::class_<OpenFile>(m, "OpenFile")
      .def(nb::init<int, int64_t, int64_t>(), "descriptor"_a, "size"_a, "modified_ns"_a)
      .def("read_payload", &read_payload);
  nb::class_<Locator>(m, "Locator")
      .def(nb::init<std::vector<std::string>, std::vector<uint32_t>>(), "keys"_a, "strides"_a)
      .def("table_of", &table_of);
  m.def("read_rows", &read_rows);
  m.def("read_strings", &read_strings);
  m.def("read_rows_of_each", &read_rows_of_each);
}

}  // namespace headrace
