// The bindings of `headrace.formats._records`, which `_records.pyi` documents.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cerrno>
#include <memory>
#include <system_error>

#include "../common/crc32c.h"
#include "reading.h"
#include "to_python.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace headrace;

namespace {

using Memory = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Bounds = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Spans = nb::ndarray<const int64_t, nb::shape<-1, 3>, nb::c_contig, nb::device::cpu>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

Bytes view(const nb::bytes& bytes) {
  return {static_cast<const uint8_t*>(bytes.data()), bytes.size()};
}

class PythonSource final : public Source {
 public:
  explicit PythonSource(nb::object read) : read_(std::move(read)) {}

  size_t read(uint64_t offset, uint8_t* into, size_t count) override {
    nb::gil_scoped_acquire gil;
    const auto got = nb::cast<nb::bytes>(read_(offset, count));
    if (got.size() > count) throw nb::value_error("the source gave more bytes than were asked for");
    std::memcpy(into, got.data(), got.size());
    return got.size();
  }

 private:
  nb::object read_;
};

std::unique_ptr<Source> to_source(nb::object source) {
  if (nb::isinstance<nb::int_>(source)) return std::make_unique<FileSource>(nb::cast<int>(source));
  return std::make_unique<PythonSource>(std::move(source));
}

struct Reader {
  Reader(nb::object from, std::optional<uint64_t> size, uint64_t start, uint64_t max_length)
      : source(to_source(std::move(from))),
        framer(*source, size.value_or(kUnknownSize), start,
               std::min(max_length, kMaxRecordBytes)) {}

  std::unique_ptr<Source> source;
  Framer framer;
};

void bind_checksums(nb::module_& m) {
  m.def("crc32c_implementations", [] {
    std::vector<std::string> names;
    for (const Crc32c& crc : crc32c_implementations()) names.emplace_back(crc.name);
    return names;
  });
  m.def(
      "crc32c",
      [](const nb::bytes& data, std::optional<std::string> implementation) {
        const Bytes bytes = view(data);
        for (const Crc32c& crc : crc32c_implementations()) {
          if (implementation && *implementation != crc.name) continue;
          nb::gil_scoped_release released;
          return crc.compute(bytes);
        }
        throw nb::value_error("this processor has no such implementation of CRC-32C");
      },
      "data"_a, nb::kw_only(), "implementation"_a = nb::none());
}

void bind_decoders(nb::module_& m) {
  nb::enum_<Kind>(m, "Kind")
      .value("BYTES", Kind::kBytes)
      .value("FLOAT", Kind::kFloat)
      .value("INT64", Kind::kInt);

  nb::class_<Refusal>(m, "Refusal")
      .def_ro("reason", &Refusal::reason)
      .def_ro("column", &Refusal::column)
      .def_ro("step", &Refusal::step)
      .def_ro("found", &Refusal::found);

  nb::class_<Decoder>(m, "Decoder")
      .def_ro("rows", &Decoder::rows)
      .def_ro("refusal", &Decoder::refusal)
      .def(
          "add",
          [](Decoder& decoder, const nb::bytes& payload) {
            const Bytes bytes = view(payload);
            nb::gil_scoped_release released;
            return decoder.add(bytes);
          },
          "payload"_a);

  nb::class_<PayloadDecoder, Decoder>(m, "PayloadDecoder")
      .def(nb::init<bool>(), nb::kw_only(), "examples"_a)
      .def("take", &take_rows);

  nb::class_<ColumnSpec>(m, "ColumnSpec")
      .def(nb::init<std::string, Kind, std::vector<int64_t>, bool, bool, bool, int64_t, int64_t>(),
           "name"_a, "kind"_a, "shape"_a, nb::kw_only(), "has_default"_a, "is_text"_a, "is_half"_a,
           "least"_a, "most"_a);

  nb::class_<ColumnDecoder, Decoder>(m, "ColumnDecoder")
      .def(nb::init<const std::vector<ColumnSpec>&>(), "specs"_a)
      .def("take", &take_columns);
}

void bind_framing(nb::module_& m) {
  m.attr("MAX_RECORD_BYTES") = kMaxRecordBytes;

  nb::enum_<Status>(m, "Status")
      .value("GOOD", Status::kGood)
      .value("END", Status::kEnd)
      .value("BAD_HEADER", Status::kBadHeader)
      .value("NO_HEADER", Status::kNoHeader)
      .value("CUT_HEADER", Status::kCutHeader)
      .value("CUT_PAYLOAD", Status::kCutPayload)
      .value("BAD_PAYLOAD", Status::kBadPayload)
      .value("TOO_LONG", Status::kTooLong);

  nb::class_<Frame>(m, "Frame")
      .def_ro("status", &Frame::status)
      .def_ro("offset", &Frame::offset)
      .def_ro("length", &Frame::length);

  nb::class_<Reader>(m, "Reader")
      .def(nb::init<nb::object, std::optional<uint64_t>, uint64_t, uint64_t>(), "source"_a,
           nb::kw_only(), "size"_a.none(), "start"_a = 0, "max_length"_a = kMaxRecordBytes)
      .def(
          "read",
          [](Reader& reader, Decoder& decoder, uint64_t horizon, size_t rows, size_t bytes) {
            return read_block(reader.framer, decoder, horizon, rows, bytes);
          },
          "decoder"_a, "horizon"_a, "max_rows"_a, "max_bytes"_a, WithoutGil())
      .def(
          "scan",
          [](Reader& reader, size_t count) {
            std::vector<int64_t> bounds;
            {
              nb::gil_scoped_release released;
              bounds = scan(reader.framer, count);
            }
            return to_array(bounds);
          },
          "count"_a);

  m.def("has_header", [](const nb::bytes& data) { return has_header(view(data)); }, "data"_a);
  m.def(
      "read_spans",
      [](nb::object from, const Spans& spans, const Memory& into) {
        const std::unique_ptr<Source> source = to_source(std::move(from));
        nb::gil_scoped_release released;
        return read_spans(*source, spans.data(), spans.shape(0), into.data(), into.size());
      },
      "source"_a, "spans"_a, "into"_a.noconvert());
  m.def(
      "decode_records",
      [](const Memory& records, const Bounds& bounds, Decoder& decoder, size_t max_bytes) {
        if (!bounds.size()) return;
        decode_records({records.data(), records.size()}, bounds.data(), bounds.size() - 1, decoder,
                       max_bytes);
      },
      "records"_a, "bounds"_a, "decoder"_a, "max_bytes"_a, WithoutGil());
}

}  // namespace

NB_MODULE(_records, m) {
  import_numpy();
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const std::system_error& error) {
      errno = error.code().value();
      PyErr_SetFromErrno(PyExc_OSError);
    }
  });
  // A daemon thread may still hold a reader when the interpreter exits, and that is no leak.
  nb::set_leak_warnings(false);
  bind_checksums(m);
  bind_decoders(m);
  bind_framing(m);
  bind_locations(m);
}
