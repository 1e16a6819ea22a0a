// The checksums of a disk cache's pages. A process verifies each page once, when it is first read.
#include <optional>
#include <vector>

#include "../common/crc32c.h"
#include "python.h"

namespace headrace {
namespace {

// Part of the cache's format. Small enough that a random read fetches little more than it needs.
constexpr size_t kPageBytes = 1 << 14;
constexpr size_t kPagesWorthReleasingTheGil = 16;

Bytes bytes_of(const nb::object& vector) {
    return {static_cast<const uint8_t*>(PyArray_DATA(as_array(vector))), size_t(PyArray_DIM(as_array(vector), 0))};
}

size_t page_count(Bytes data) { return (data.size + kPageBytes - 1) / kPageBytes; }

uint32_t checksum_of(Bytes data, size_t page) {
    const size_t start = page * kPageBytes;
    return masked_crc32c({data.data + start, std::min(kPageBytes, data.size - start)});
}

nb::bytes page_checksums(nb::handle array) {
    const nb::object vector = vector_of(array, NPY_UINT8);
    const Bytes data = bytes_of(vector);
    std::vector<uint32_t> checksums(page_count(data));
    for (size_t page = 0; page < checksums.size(); ++page) checksums[page] = checksum_of(data, page);
    return nb::bytes(reinterpret_cast<const char*>(checksums.data()), checksums.size() * sizeof(uint32_t));
}

class Pages {
public:
    Pages(nb::handle data, nb::handle checksums)
        : data_(vector_of(data, NPY_UINT8)),
          checksums_(vector_of(checksums, NPY_UINT8)),
          is_sound_(page_count(bytes_of(data_))),
          unverified_(is_sound_.size()) {
        if (bytes_of(checksums_).size != is_sound_.size() * sizeof(uint32_t)) {
            throw nb::value_error("its pages and their checksums differ in number");
        }
    }

    bool is_sound(size_t offset, size_t size) {
        std::vector<size_t> pages;
        add_unverified(offset, size, pages);
        return verify(pages);
    }

    bool rows_are_sound(nb::handle positions, size_t row_bytes) {
        if (!unverified_) return true;
        const nb::object indices = vector_of(positions, NPY_INT64);
        const auto* at = static_cast<const int64_t*>(PyArray_DATA(as_array(indices)));
        std::vector<size_t> pages;
        for (npy_intp i = 0; i < PyArray_DIM(as_array(indices), 0); ++i) {
            add_unverified(at[i] * row_bytes, row_bytes, pages);
        }
        return verify(pages);
    }

private:
    nb::object data_, checksums_;
    std::vector<bool> is_sound_;  // used only with the GIL
    size_t unverified_;

    void add_unverified(size_t offset, size_t size, std::vector<size_t>& pages) const {
        const size_t total = bytes_of(data_).size;
        if (offset > total || size > total - offset) throw nb::index_error("the bytes are outside the file");
        if (!size) return;
        for (size_t page = offset / kPageBytes; page * kPageBytes < offset + size; ++page) {
            if (!is_sound_[page] && (pages.empty() || pages.back() != page)) pages.push_back(page);
        }
    }

    bool verify(const std::vector<size_t>& pages) {
        const Bytes data = bytes_of(data_);
        const uint8_t* stored = bytes_of(checksums_).data;
        {
            std::optional<nb::gil_scoped_release> unlocked;
            if (pages.size() >= kPagesWorthReleasingTheGil) unlocked.emplace();
            for (const size_t page : pages) {
                if (checksum_of(data, page) != load<uint32_t>(stored + page * sizeof(uint32_t))) return false;
            }
        }
        for (const size_t page : pages) {
            unverified_ -= !is_sound_[page];
            is_sound_[page] = true;
        }
        return true;
    }
};

}  // namespace

void bind_pages(nb::module_& module) {
    module.def("page_checksums", &page_checksums);
    nb::class_<Pages>(module, "Pages")
        .def(nb::init<nb::handle, nb::handle>())
        .def("is_sound", &Pages::is_sound)
        .def("rows_are_sound", &Pages::rows_are_sound);
}

}  // namespace headrace
