// The bindings of `headrace.episodes._replay`, which `_replay.pyi` documents.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cmath>
#include <cstring>
#include <map>
#include <utility>

#include "../common/numpy.h"
#include "drawing.h"

namespace nb = nanobind;
using namespace headrace::replay;

namespace {

// From this size on, a copy is worth giving up the GIL for, and a sample's the lock too.
constexpr size_t kLongCopy = 1 << 17;

using Shape = std::vector<npy_intp>;
using Saved = std::tuple<int64_t, int64_t, uint64_t, uint32_t, double>;

PyArrayObject* as_array(nb::handle object) { return reinterpret_cast<PyArrayObject*>(object.ptr()); }
PyArray_Descr* as_dtype(nb::handle object) { return reinterpret_cast<PyArray_Descr*>(object.ptr()); }

template <class T = char>
T* data_of(nb::handle array) { return static_cast<T*>(PyArray_DATA(as_array(array))); }

nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

nb::object new_array(nb::object dtype, size_t length, const Shape& rest) {
  npy_intp shape[NPY_MAXDIMS] = {npy_intp(length)};
  if (rest.size() >= NPY_MAXDIMS) throw nb::value_error("A sample has more axes than NumPy allows.");
  std::copy(rest.begin(), rest.end(), shape + 1);
  return checked(PyArray_Empty(int(rest.size() + 1), shape, as_dtype(dtype.release()), 0));
}

nb::object new_array(int type, size_t length, const Shape& rest = {}) {
  return new_array(nb::steal(reinterpret_cast<PyObject*>(PyArray_DescrFromType(type))), length, rest);
}

nb::object array_of(const std::vector<int64_t>& values) {
  nb::object array = new_array(NPY_INT64, values.size());
  std::copy(values.begin(), values.end(), data_of<int64_t>(array));
  return array;
}

struct Column {
  nb::object path, dtype;
  Shape shape;

  // A contiguous array of `value`, or a null object unless its steps are exactly of this kind.
  nb::object fitting(PyObject* value) const {
    if (!value || !(PyArray_CheckExact(value) || PyList_CheckExact(value))) return {};
    nb::object array = nb::steal(PyArray_FromAny(value, nullptr, 0, 0, NPY_ARRAY_C_CONTIGUOUS, nullptr));
    if (!array.is_valid()) return PyErr_Clear(), nb::object();
    PyArrayObject* found = as_array(array);
    const bool fits = size_t(PyArray_NDIM(found)) == shape.size() + 1 && std::equal(shape.begin(), shape.end(), PyArray_DIMS(found) + 1) &&
                      PyArray_EquivTypes(PyArray_DESCR(found), as_dtype(dtype));
    return fits ? array : nb::object();
  }
};

constexpr int64_t kContested = -1;

struct Request {
  struct Part {
    size_t column;
    Shape shape, shape_of_values;
    std::vector<uint32_t> picks;
  };
  Reach reach;
  std::vector<Part> parts;
  size_t sample_bytes = 0;
};

class Bound {
 public:
  Bound(int file, uint32_t capacity, std::optional<double> exponent, bool is_new)
      : ring_(file, capacity, exponent.has_value(), is_new), exponent_(exponent.value_or(0)) {}

  std::pair<int64_t, int64_t> span() {
    return locked(false, [&] { return std::pair(ring_.header->oldest, ring_.header->added); });
  }

  void define(const std::string& description, size_t row_bytes) {
    locked(false, [&] { ring_.define(description, row_bytes); });
  }

  std::string description() {
    return locked(false, [&] { return ring_.description(); });
  }

  void bind(const std::vector<std::tuple<nb::str, nb::object, Shape>>& given) {
    if (!columns_.empty() || given.empty()) return;
    std::vector<Field> fields;
    std::vector<Column> columns;
    for (const auto& [path, dtype, shape] : given) {
      if (!PyArray_DescrCheck(dtype.ptr()) || PyDataType_REFCHK(as_dtype(dtype))) throw nb::type_error("expected a dtype of numbers");
      size_t bytes = size_t(PyDataType_ELSIZE(as_dtype(dtype)));
      for (const npy_intp size : shape) bytes *= size_t(size);
      if (!std::strcmp(path.c_str(), "is_first")) is_first_ = int(columns.size());
      if (!std::strcmp(path.c_str(), "is_last")) is_last_ = int(columns.size());
      fields.push_back({fields.empty() ? 0 : fields.back().offset + fields.back().bytes, bytes});
      columns.push_back({path, dtype, shape});
    }
    ring_.map_rows(std::move(fields));
    columns_ = std::move(columns);
  }

  std::optional<int64_t> add(nb::handle steps, nb::handle stream, uint64_t writer) {
    if (!PyDict_CheckExact(steps.ptr()) || columns_.empty() || size_t(PyDict_GET_SIZE(steps.ptr())) != columns_.size()) return {};
    uint32_t number;
    if (!PyLong_CheckExact(stream.ptr()) || !nb::try_cast(stream, number) || number >= kMostStreams) return {};
    std::vector<nb::object> arrays;
    Chunk chunk{};
    arrays.reserve(columns_.size()), chunk.columns.reserve(columns_.size());
    for (const Column& column : columns_) {
      const nb::object value = nb::borrow(PyDict_GetItem(steps.ptr(), column.path.ptr()));
      const nb::object& array = arrays.emplace_back(column.fitting(value.ptr()));
      if (!array.is_valid() || PyArray_DIM(as_array(array), 0) != PyArray_DIM(as_array(arrays[0]), 0)) return {};
      chunk.columns.push_back(data_of(array));
    }
    chunk.length = size_t(PyArray_DIM(as_array(arrays[0]), 0));
    if (is_first_ >= 0) chunk.is_first = chunk.columns[size_t(is_first_)];
    if (is_last_ >= 0) chunk.is_last = chunk.columns[size_t(is_last_)];
    return locked(chunk.length * ring_.row_bytes >= kLongCopy, [&] {
      bool& has_open_episode = has_open_episode_[{writer, number}];
      if (!take_over(number, writer, std::exchange(has_open_episode, false))) return kContested;
      const int64_t too_long = ring_.add(chunk, number);
      has_open_episode = ring_.streams[number].length > 0;
      return too_long;
    });
  }

  void cut_off(uint16_t stream) {
    locked(false, [&] { ring_.cut_off(ring_.streams[stream]); });
  }

  Request request(const std::vector<std::tuple<size_t, Shape, std::vector<int64_t>>>& given) const {
    std::vector<int64_t> all;
    for (const auto& each : given) all.insert(all.end(), std::get<2>(each).begin(), std::get<2>(each).end());
    Request request{Reach(std::move(all)), {}, 0};
    for (const auto& [number, shape, offsets] : given) {
      const Column& column = columns_.at(number);
      Request::Part& part = request.parts.emplace_back(Request::Part{number, shape, shape, {}});
      part.shape_of_values.insert(part.shape_of_values.end(), column.shape.begin(), column.shape.end());
      for (const int64_t offset : offsets) part.picks.push_back(request.reach.pick_of(offset));
      request.sample_bytes += offsets.size() * (ring_.fields[number].bytes + 1);
    }
    return request;
  }

  nb::object sample(const Request& request, size_t count, uint64_t seed) {
    nb::dict values, valid;
    std::vector<Output> outputs;
    for (const Request::Part& part : request.parts) {
      const Column& column = columns_.at(part.column);
      const nb::object own = new_array(column.dtype, count, part.shape_of_values), mask = new_array(NPY_BOOL, count, part.shape);
      values[column.path] = own, valid[column.path] = mask;
      outputs.push_back({ring_.fields[part.column], &part.picks, data_of(own), data_of(mask)});
    }
    int64_t* ids = nullptr;
    double* probabilities = nullptr;
    if (ring_.has_weights) {
      const nb::object first = new_array(NPY_INT64, count), second = new_array(NPY_FLOAT64, count);
      values["id"] = first, values["probability"] = second;
      ids = data_of<int64_t>(first), probabilities = data_of<double>(second);
    }
    Batch batch(ring_, request.reach, count, ids, probabilities);
    bool is_drawn;
    if (count * request.sample_bytes < kLongCopy) {
      is_drawn = locked(false, [&] { return batch.draw(seed) && (batch.copy(outputs), true); });
    } else {
      nb::gil_scoped_release released;
      is_drawn = waiting([&] { return batch.draw(seed); }) && (batch.copy(outputs), waiting([&] { return batch.mend(outputs); }));
    }
    return is_drawn ? nb::object(nb::make_tuple(values, valid)) : nb::none();
  }

  std::optional<size_t> update(nb::handle given_ids, nb::handle given_priorities) {
    const nb::object id_array = checked(PyArray_FROMANY(given_ids.ptr(), NPY_INT64, 0, 0, NPY_ARRAY_IN_ARRAY | NPY_ARRAY_FORCECAST));
    const nb::object array = checked(PyArray_FROMANY(given_priorities.ptr(), NPY_FLOAT64, 0, 0, NPY_ARRAY_IN_ARRAY | NPY_ARRAY_FORCECAST));
    const size_t count = nb::len(id_array);
    if (!ring_.has_weights || nb::len(array) != count) throw nb::value_error("expected a priority for each id");
    const std::vector<int64_t> ids(data_of<int64_t>(id_array), data_of<int64_t>(id_array) + count);
    std::vector<double> weights(count);
    for (size_t i = 0; i < count; ++i) {
      const double priority = data_of<double>(array)[i];
      if (!(priority >= 0 && std::isfinite(priority) && (weights[i] = std::pow(priority, exponent_)) <= kMostWeight)) return i;
    }
    return locked(false, [&]() -> std::optional<size_t> {
      for (size_t i = 0; i < count; ++i) {
        if (ids[i] < kNone || ids[i] >= ring_.header->added) return i;
      }
      ring_.set_weights(ids.data(), weights.data(), count);
      return {};
    });
  }

  nb::tuple finished() {
    std::vector<int64_t> ids, lengths;
    locked(true, [&] { ring_.finished(ids, lengths); });
    return nb::make_tuple(array_of(ids), array_of(lengths));
  }

  nb::object take(size_t number, nb::handle given_ids) {
    const nb::object ids = checked(PyArray_FROMANY(given_ids.ptr(), NPY_UINT64, 1, 1, NPY_ARRAY_IN_ARRAY | NPY_ARRAY_FORCECAST));
    const size_t count = nb::len(ids);
    const nb::object values = new_array(columns_.at(number).dtype, count, columns_[number].shape);
    const auto [offset, bytes] = ring_.fields[number];
    nb::gil_scoped_release released;
    for (size_t i = 0; i < count; ++i) {
      std::memcpy(data_of(values) + i * bytes, ring_.row(uint32_t(data_of<uint64_t>(ids)[i] % ring_.capacity)) + offset, bytes);
    }
    return values;
  }

  std::optional<Saved> write(int file) {
    const bool is_bound = !columns_.empty();
    return locked(true, [&]() -> std::optional<Saved> {
      const Counters& now = *ring_.header;
      if (now.added && !is_bound) return {};
      ring_.write(file);
      return Saved(now.oldest, now.added, now.draws, now.streams, now.highest);
    });
  }

  bool read(int file, int64_t offset, Saved saved) {
    const auto [oldest, added, draws, streams, highest] = saved;
    const Counters counters{oldest, added, draws, streams, highest};
    return locked(true, [&] {
      if (!ring_.read(file, offset, counters)) return false;
      for (uint32_t number = 0; is_first_ < 0 && number < counters.streams; ++number) ring_.cut_off(ring_.streams[number]);
      return true;
    });
  }

 private:
  // No episode goes on with another writer's steps, unless is_first decides that. The lower half of
  // a writer's number is the same after its restart. It is false if two writers take turns.
  bool take_over(uint32_t stream, uint64_t writer, bool has_open_episode) {
    const uint64_t before = ring_.writers[stream];
    if (before == writer) return true;
    const bool is_restart = uint32_t(before) == uint32_t(writer);
    if (has_open_episode && !is_restart) return false;
    if (is_restart || is_first_ < 0) ring_.cut_off(ring_.streams[stream]);
    ring_.writers[stream] = writer;
    return true;
  }

  struct Unlock {
    Ring& ring;
    ~Unlock() { ring.unlock(); }
  };

  template <class Work>
  auto waiting(Work work) -> decltype(work()) {
    ring_.lock(true);
    const Unlock unlock{ring_};
    return work();
  }

  // Nobody waits for the lock with the GIL, or for the GIL with the lock.
  template <class Work>
  auto locked(bool is_long, Work work) -> decltype(work()) {
    if (!is_long && ring_.lock(false)) {
      const Unlock unlock{ring_};
      return work();
    }
    nb::gil_scoped_release released;
    return waiting(work);
  }

  Ring ring_;
  const double exponent_;
  std::vector<Column> columns_;
  std::map<std::pair<uint64_t, uint32_t>, bool> has_open_episode_;  // by writer and stream
  int is_first_ = -1, is_last_ = -1;
};

void as_os_error(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
  }
}

}  // namespace

NB_MODULE(_replay, m) {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
  nb::register_exception_translator(as_os_error);
  m.attr("CONTESTED") = kContested;
  m.attr("MOST_STEPS") = kMostSteps;
  m.attr("MOST_STREAMS") = kMostStreams;
  nb::class_<Request>(m, "Request").def_ro("sample_bytes", &Request::sample_bytes);
  nb::class_<Bound>(m, "Ring")
      .def(nb::init<int, uint32_t, std::optional<double>, bool>(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("span", &Bound::span)
      .def("define", &Bound::define)
      .def("description", &Bound::description)
      .def("bind", &Bound::bind)
      .def("add", &Bound::add, nb::arg().none(), nb::arg().none(), nb::arg())
      .def("cut_off", &Bound::cut_off)
      .def("request", &Bound::request)
      .def("sample", &Bound::sample)
      .def("update", &Bound::update)
      .def("finished", &Bound::finished)
      .def("take", &Bound::take)
      .def("write", &Bound::write)
      .def("read", &Bound::read);
}
