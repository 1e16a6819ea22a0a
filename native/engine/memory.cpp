// NumPy arrays that live in an Arena, and a NumPy allocator that makes them there to begin with.
#include <nanobind/stl/vector.h>
#include <sys/mman.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/syscall.h>
#endif
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <system_error>

#include "arena.h"
#include "python.h"

namespace headrace {
namespace {


// One hold on a slot. It is the base of the array over that slot, so it ends with the last view.
struct Lease {
    std::shared_ptr<Arena> arena;
    uint64_t address;
    ~Lease() { arena->release(address); }
};

// Places arrays in the arena if their size is one that was sent before, so that sending them takes
// no copy. Everything else, a user's long-lived state above all, stays with NumPy's own allocator.
class Placer {
public:
    static constexpr size_t kSmallest = 1 << 15;

    explicit Placer(std::shared_ptr<Arena> arena) : arena_(std::move(arena)) {
        auto* standard = static_cast<PyDataMem_Handler*>(PyCapsule_GetPointer(PyDataMem_DefaultHandler, "mem_handler"));
        standard_ = standard->allocator;
        handler_ = {"headrace", 1, {this, on_malloc, on_calloc, on_realloc, on_free}};
        capsule_ = checked(PyCapsule_New(&handler_, "mem_handler", nullptr)).release();
    }

    void install() const { checked(PyDataMem_SetHandler(capsule_.ptr())); }

    bool holds(const void* data) const { return arena_->find(data); }

    void learn(size_t bytes) {
        if (bytes >= kSmallest && !knows(bytes)) sizes_[next_++ % std::size(sizes_)] = bytes;
    }

private:
    std::shared_ptr<Arena> arena_;
    PyDataMemAllocator standard_;
    PyDataMem_Handler handler_;
    nb::handle capsule_;
    std::atomic<size_t> sizes_[64] = {};
    size_t next_ = 0;

    bool knows(size_t bytes) const {
        return std::find(std::begin(sizes_), std::end(sizes_), bytes) != std::end(sizes_);
    }

    void* place(size_t bytes) noexcept {
        if (bytes < kSmallest || !knows(bytes) || arena_->forked()) return nullptr;
        try {
            return arena_->data(arena_->allocate(bytes));
        } catch (const std::exception&) {
            return nullptr;
        }
    }

    static void* on_malloc(void* context, size_t bytes) {
        auto* self = static_cast<Placer*>(context);
        void* data = self->place(bytes);
        return data ? data : self->standard_.malloc(self->standard_.ctx, bytes);
    }

    static void* on_calloc(void* context, size_t count, size_t each) {
        auto* self = static_cast<Placer*>(context);
        void* data = self->place(count * each);
        return data ? std::memset(data, 0, count * each) : self->standard_.calloc(self->standard_.ctx, count, each);
    }

    static void* on_realloc(void* context, void* data, size_t bytes) {
        auto* self = static_cast<Placer*>(context);
        const uint64_t address = self->arena_->find(data);
        if (!address) return self->standard_.realloc(self->standard_.ctx, data, bytes);
        void* moved = self->standard_.malloc(self->standard_.ctx, bytes);
        if (!moved) return nullptr;
        std::memcpy(moved, data, std::min<uint64_t>(bytes, self->arena_->capacity(address)));
        self->arena_->release(address);
        return moved;
    }

    static void on_free(void* context, void* data, size_t bytes) {
        auto* self = static_cast<Placer*>(context);
        if (const uint64_t address = self->arena_->find(data)) return self->arena_->release(address);
        self->standard_.free(self->standard_.ctx, data, bytes);
    }
};

// A process produces for one loader at most. Never freed, since arrays may outlive all else.
Placer* placer = nullptr;

nb::object byte_type() { return checked(reinterpret_cast<PyObject*>(PyArray_DescrFromType(NPY_UINT8))); }

// An array over memory that `owner` keeps alive.
nb::object array_over(char* data, nb::handle dtype, const std::vector<npy_intp>& shape, nb::object owner) {
    if (!PyArray_DescrCheck(dtype.ptr())) throw nb::type_error("expected a NumPy dtype");
    nb::object array = new_array(reinterpret_cast<PyArray_Descr*>(dtype.ptr()), shape.size(), shape.data(), data);
    if (PyArray_SetBaseObject(as_array(array), owner.release().ptr()) < 0) throw nb::python_error();
    return array;
}

class Memory {
public:
    Memory(int descriptor, uint64_t region, uint64_t budget, int region_bits, bool portable)
        : arena_(std::make_shared<Arena>(descriptor, region, budget, region_bits, portable)) {}

    nb::object empty(npy_intp bytes) { return leased(allocate(bytes), byte_type(), {bytes}); }

    nb::list adopt(const std::vector<uint64_t>& addresses, nb::handle dtype, const std::vector<npy_intp>& shape) {
        nb::list arrays;
        for (const uint64_t address : addresses) {
            arena_->adopt(address);
            append(arrays, leased(address, dtype, shape));
        }
        return arrays;
    }

    void release(uint64_t address) {
        arena_->adopt(address);
        arena_->release(address);
    }

    // The list gives a way to count references: one means that nobody else can see the array.
    std::vector<uint64_t> share(nb::list arrays) {
        std::vector<uint64_t> addresses;
        for (Py_ssize_t i = 0; i < PyList_GET_SIZE(arrays.ptr()); ++i) {
            PyObject* array = PyList_GET_ITEM(arrays.ptr(), i);
            if (!is_plain_array(array)) throw nb::type_error("expected plain arrays");
            addresses.push_back(share_one(as_array(array)));
        }
        return addresses;
    }

    void place_arrays() {
        if (!placer) placer = new Placer(arena_);
        placer->install();
    }

    void set_budget(uint64_t bytes) { arena_->set_budget(bytes); }

    void retire() { arena_->retire(); }

private:
    std::shared_ptr<Arena> arena_;

    uint64_t allocate(uint64_t bytes) {
        nb::gil_scoped_release unlocked;  // fresh pages take a while
        return arena_->allocate(bytes);
    }

    uint64_t share_one(PyArrayObject* array) {
        PyArrayObject* owner = PyArray_IS_C_CONTIGUOUS(array) ? sole_owner(array) : nullptr;
        if (const uint64_t address = owner ? slot_of(owner) : 0) {
            arena_->retain(address);
            return address;
        }
        if (placer && owner && PyArray_CHKFLAGS(owner, NPY_ARRAY_OWNDATA)) placer->learn(byte_count(owner));
        const Lease copy{arena_, allocate(byte_count(array))};
        copy_bytes_of(array, arena_->data(copy.address), true);
        arena_->retain(copy.address);
        return copy.address;
    }

    uint64_t slot_of(PyArrayObject* array) const {
        if (PyArray_CHKFLAGS(array, NPY_ARRAY_OWNDATA)) return arena_->find(PyArray_DATA(array));
        PyObject* base = PyArray_BASE(array);
        if (!base || !PyCapsule_IsValid(base, kLeaseName) || Py_REFCNT(base) != 1) return 0;
        const auto* lease = static_cast<Lease*>(PyCapsule_GetPointer(base, kLeaseName));
        return lease->arena == arena_ ? lease->address : 0;
    }

    nb::object leased(uint64_t address, nb::handle dtype, const std::vector<npy_intp>& shape) {
        nb::object lease = checked(PyCapsule_New(new Lease{arena_, address}, kLeaseName, [](PyObject* capsule) {
            delete static_cast<Lease*>(PyCapsule_GetPointer(capsule, kLeaseName));
        }));
        return array_over(arena_->data(address), dtype, shape, std::move(lease));
    }
};

// Python's own mmap keeps a descriptor open for as long as the mapping lasts.
nb::object map_private(int descriptor, size_t bytes) {
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, descriptor, 0);
    if (start == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "cannot map shared memory");
    struct Mapping {
        void* start;
        size_t bytes;
        ~Mapping() { munmap(start, bytes); }
    };
    nb::capsule owner(new Mapping{start, bytes}, [](void* mapping) noexcept { delete static_cast<Mapping*>(mapping); });
    return array_over(static_cast<char*>(start), byte_type(), {static_cast<npy_intp>(bytes)}, std::move(owner));
}

#ifdef SYS_memfd_create
// A Python that was built against an old C library, as conda's is, has no os.memfd_create.
int create_memory_file(const char* name) {
    constexpr unsigned kCloseOnExec = 1;  // MFD_CLOEXEC, which such a library's headers lack too
    const long descriptor = syscall(SYS_memfd_create, name, kCloseOnExec);
    if (descriptor < 0) throw std::system_error(errno, std::generic_category(), "cannot create shared memory");
    return static_cast<int>(descriptor);
}
#endif

// glibc gives freed memory back to the kernel beyond twice the largest block that it has seen freed.
// A few of our blocks exceed that, and faulting them in again costs more than filling them. This
// is for the user's own process, and leaves it as any program is that has dropped an 8 MB array.
void keep_freed_blocks() {
    void* volatile block = std::malloc(8 << 20);
    std::free(block);
}

[[maybe_unused]] bool keeps_freed_memory = false;

void release_freed_memory() {
#ifdef __GLIBC__
    if (keeps_freed_memory) malloc_trim(0);
#endif
}

// Our own processes go further. A worker that holds a batch's decoded images and then drops them
// all would spend a sixth of its time on faulting the pages in again.
void keep_freed_memory() {
#ifdef __GLIBC__
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    mallopt(M_TRIM_THRESHOLD, 128 << 20);
    mallopt(M_ARENA_MAX, 1);  // or each thread of a concurrent map would keep as much
    keeps_freed_memory = true;
    Arena::on_rest = release_freed_memory;
#endif
}

}  // namespace

bool is_placed(const void* data) { return placer && placer->holds(data); }

void bind_memory(nb::module_& module) {
    nb::set_leak_warnings(false);  // a loader may well be alive when the interpreter exits
    nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
        try {
            std::rethrow_exception(thrown);
        } catch (const std::system_error& error) {
            PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
        }
    });
    keep_freed_blocks();
    module.attr("MOST_REGION_BITS") = Arena::kMostRegionBits;
    module.attr("LARGE_ARRAY_BYTES") = Placer::kSmallest;
    module.def("keep_freed_memory", &keep_freed_memory);
    module.def("release_freed_memory", &release_freed_memory);
    module.def("map_private", &map_private);
#ifdef SYS_memfd_create
    module.def("memfd_create", &create_memory_file);
#endif
    nb::class_<Memory>(module, "Memory")
        .def(nb::init<int, uint64_t, uint64_t, int, bool>())
        .def("empty", &Memory::empty)
        .def("adopt", &Memory::adopt)
        .def("release", &Memory::release)
        .def("share", &Memory::share)
        .def("place_arrays", &Memory::place_arrays)
        .def("set_budget", &Memory::set_budget)
        .def("retire", &Memory::retire, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace headrace
