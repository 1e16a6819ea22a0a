// The bindings of `headrace.formats._jpeg`, which `_jpeg.pyi` documents.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdlib>
#include <string_view>

#include "../common/numpy.h"
#include "decode.h"

namespace nb = nanobind;
using namespace headrace;

namespace {

Bytes contents(nb::handle file) {
  if (!PyBytes_Check(file.ptr())) return {};
  return {reinterpret_cast<const uint8_t*>(PyBytes_AS_STRING(file.ptr())), size_t(PyBytes_GET_SIZE(file.ptr()))};
}

// `out`, if it is an array of this many axes that pixels can be written to as they are.
PyArrayObject* as_pixels(nb::handle out, int axes) {
  auto* array = reinterpret_cast<PyArrayObject*>(out.ptr());
  const bool fits = PyArray_Check(out.ptr()) && PyArray_ISCARRAY(array) && PyArray_TYPE(array) == NPY_UINT8;
  return fits && PyArray_NDIM(array) == axes ? array : nullptr;
}

// The kernels in use; none on a processor that has no such instructions.
const jpeg::Kernels* kernels = nullptr;

// The variable is read at each call, since a program may set it at any time, and workers follow its
// environment from epoch to epoch. The GIL keeps `os.environ` from changing meanwhile.
bool is_on() {
  const char* text = std::getenv("HEADRACE_USE_LIBJPEG");
  return kernels && (!text || !*text || std::string_view(text) == "0");
}

// It needs no GIL.
bool decode_as(Bytes file, const npy_intp* shape, void* pixels, bool blue_first) {
  const auto header = jpeg::read_header(file);
  return header && header->height == size_t(shape[0]) && header->width == size_t(shape[1]) &&
         header->channels == size_t(shape[2]) &&
         jpeg::decode(*header, *kernels, {0, 0, header->height, header->width}, static_cast<uint8_t*>(pixels), blue_first);
}

nb::object shape_of(nb::handle file) {
  const auto header = is_on() ? jpeg::read_header(contents(file)) : std::nullopt;
  return header ? nb::object(nb::make_tuple(header->height, header->width, header->channels)) : nb::none();
}

bool decode_into(nb::handle file, nb::handle out, bool blue_first) {
  PyArrayObject* image = as_pixels(out, 3);
  if (!image || !is_on()) return false;
  const Bytes bytes = contents(file);
  nb::gil_scoped_release released;
  return decode_as(bytes, PyArray_DIMS(image), PyArray_DATA(image), blue_first);
}

bool decode_box(nb::handle file, size_t top, size_t left, nb::handle out) {
  PyArrayObject* image = as_pixels(out, 3);
  const auto header = image && is_on() ? jpeg::read_header(contents(file)) : std::nullopt;
  if (!header || header->channels != size_t(PyArray_DIM(image, 2)) || !PyArray_SIZE(image)) return false;
  const jpeg::Box box{top, left, size_t(PyArray_DIM(image, 0)), size_t(PyArray_DIM(image, 1))};
  if (top > header->height || box.height > header->height - top || left > header->width || box.width > header->width - left) return false;
  nb::gil_scoped_release released;
  return jpeg::decode(*header, *kernels, box, static_cast<uint8_t*>(PyArray_DATA(image)), false);
}

std::vector<size_t> decode_each(nb::list files, nb::handle out) {
  PyArrayObject* images = is_on() ? as_pixels(out, 4) : nullptr;
  if (images && size_t(PyArray_DIM(images, 0)) != files.size()) throw nb::value_error("expected an image for each file");
  const nb::tuple held(files);  // the list might change once the GIL is released
  std::vector<size_t> declined;
  nb::gil_scoped_release released;
  for (size_t i = 0; i < held.size(); ++i) {
    const nb::handle file = PyTuple_GET_ITEM(held.ptr(), i);
    if (file.is_none()) continue;
    if (!images || !decode_as(contents(file), PyArray_DIMS(images) + 1, PyArray_GETPTR1(images, i), false)) declined.push_back(i);
  }
  return declined;
}

void use_kernels(std::optional<std::string> name) {
  kernels = nullptr;
  for (const jpeg::Kernels* each : jpeg::available_kernels()) {
    if (name == each->name) kernels = each;
  }
}

}  // namespace

NB_MODULE(_jpeg, m) {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
  std::vector<std::string> names;
  for (const jpeg::Kernels* each : jpeg::available_kernels()) names.emplace_back(each->name);
  if (!names.empty()) use_kernels(names[0]);
  m.attr("KERNELS") = names;
  m.def("use_kernels", &use_kernels, nb::arg().none());
  m.def("shape_of", &shape_of);
  m.def("decode_into", &decode_into, nb::arg(), nb::arg(), nb::arg() = false);
  m.def("decode_box", &decode_box);
  m.def("decode_each", &decode_each);
}
