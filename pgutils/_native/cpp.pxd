# What the binding uses of the C++ core.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t, uintptr_t
from libcpp cimport bool as cbool
from libcpp.memory cimport shared_ptr
from libcpp.pair cimport pair
from libcpp.string cimport string
from libcpp.vector cimport vector


cdef extern from "<cstddef>" namespace "std":
    cdef enum class byte:
        pass

cdef extern from "base/error.h" namespace "pgcore":
    cdef enum class ErrorKind(uint8_t):
        Other, Mismatch, Peer, Timeout, Backend, Config, Value, Type, Memory, Interrupt

    vector[int] native_minority "pgcore::minority"(const vector[vector[int]]&) except +

cdef extern from "base/log.h" namespace "pgcore":
    cdef cppclass Log:
        pass

cdef extern from "upcalls.h" namespace "pgcore::python":
    cbool check_signals() noexcept nogil
    void set_python_error()
    void set_translators(object encode, object decode)

    cdef cppclass PythonLog(Log):
        PythonLog(object logger)

cdef extern from "call/call.h" namespace "pgcore" nogil:
    cdef enum class DType(uint8_t):
        Bool, Int8, Int64, UInt8, Float16, BFloat16, Float32, Float64, Float8E4M3

    cdef enum class ReduceOp(uint8_t):
        SUM

    cdef enum class Algorithm(uint8_t):
        Auto

    cdef enum class Transfer(uint8_t):
        Any, Push, UserBuffer, CopyEngine, Mnnvl

    cdef enum class Kind(uint8_t):
        Absent, Array, Tensor, Value, Object

    cdef enum class Collective(uint8_t):
        Barrier, AllReduce, AllGather, AllGatherV, ReduceScatter, AllToAll, AllToAllV, Broadcast,
        Reduce, Gather, Scatter, AllReduceCoalesced, AllGatherObject, GatherObject,
        BroadcastObject, Refusal

    enum:
        kMaxDims, kHost, kDTypeCount, kOpCount, kAlgorithmCount, kCollectiveCount

    const char* name(DType)
    const char* name(ReduceOp)
    const char* name(Algorithm)
    const char* name(Collective)
    size_t itemsize(DType)
    cbool is_complex(DType)
    cbool is_opaque(DType)
    cbool in_dlpack(DType)
    cbool fuses(DType)

    ctypedef cbool (*Interrupt "pgcore::Interrupt")() noexcept nogil

    cdef cppclass Buffer:
        Buffer()
        Buffer(size_t) except +set_python_error
        byte* data()
        byte* release()

    cdef cppclass View:
        byte* data
        Kind kind
        DType dtype
        cbool writable
        int device
        int ndim
        int64_t shape[1]
        int64_t strides[1]
        cbool present()
        cbool on_device()
        cbool contiguous()
        size_t count()
        size_t bytes()
        void alias(const View&)
        void shape_like(const View&)
        void make_contiguous()

    void pack(const View&, byte* to)
    void copy_bytes(void* to, const void* source, size_t)

    cdef cppclass CoalescedBuffers "pgcore::Coalesced":
        pass

    cdef cppclass Sizes:
        cbool given
        vector[int64_t] of

    cdef cppclass Fusion:
        const void* bias
        const void* residual
        const void* weight
        const float* scale
        void* normed
        int64_t hidden
        float eps

    cdef struct Keeper:
        cbool offered, needed

    cdef cppclass Call:
        Collective what
        ReduceOp op
        Algorithm algorithm
        Transfer transfer
        int64_t root
        int64_t dim
        View input "in"
        View out
        Buffer result
        Sizes sizes
        Sizes send_sizes
        Fusion fusion
        const CoalescedBuffers* coalesced
        cbool follows
        cbool aside
        void* stream
        double timeout
        Interrupt interrupt
        Keeper keeper
        cbool on_device()

cdef extern from "call/rules.h" namespace "pgcore" nogil:
    enum:
        kMaxRanks, kMaxLocalRanks

    cdef cppclass Topology:
        int rank
        int host_count()

    cbool reduces(Collective)
    cbool has_root(Collective)
    cbool works_in_place(Collective)
    cbool takes_buffer(Collective)
    cbool is_internal(Collective)
    cbool is_ragged(Collective)
    void refuse(Call&, string reason)
    int64_t part_length(const Call&, int rank, int size)
    cbool learns_shape(const Call&)
    cbool has_result(const Call&, int rank)
    void check_call(Call&, const Topology&) except +set_python_error
    void check_writable(const View&) except +set_python_error
    void result_shape(const Call&, const Topology&, View&) except +set_python_error

cdef extern from "buffers/dlpack_abi.h" namespace "pgcore::dlpack":
    enum:
        kCuda

    cdef struct DLTensor "pgcore::dlpack::Tensor":
        pass

    cdef struct Managed:
        pass

    cdef struct ExchangeApi:
        int (*import_managed)(Managed*, void**) except -1
        int (*describe)(void*, DLTensor*) except -1
        int (*current_stream)(int32_t, int32_t, void**) except -1

    const ExchangeApi* exchange_api(object capsule)
    void describe_dlpack "pgcore::dlpack::describe"(const DLTensor&, View&) except +set_python_error
    void describe_capsule(object capsule, View&) except +set_python_error
    Managed* manage(const View&, Buffer&) except +set_python_error
    object to_capsule(Managed*)

cdef extern from "buffers/libtorch.h" namespace "pgcore::libtorch":
    cbool connect_libtorch "pgcore::libtorch::connect"(object sample, uintptr_t implementation)
    void disconnect_libtorch "pgcore::libtorch::disconnect"()
    cbool describe_by_libtorch "pgcore::libtorch::describe"(object tensor, View&)
    cbool lacks_memory(const View&, int64_t storage_offset)

cdef extern from "group/group.h" namespace "pgcore" nogil:
    const int64_t kAnyTag, kAnySource, kFirstPartTag

    cdef struct Sequel:
        void (*run)(void*) noexcept nogil
        void* argument

    cdef cppclass Operation:
        cbool done()
        void complete()
        cbool failed "error.has_value"()

    cdef cppclass QueuedCall(Operation):
        Call call
        Sequel sequel

    cdef cppclass NativeMessage "pgcore::Message"(Operation):
        int64_t peer
        int64_t tag
        View buffer
        cbool wants_object "object"
        size_t batch_bytes
        cbool parcel, keeps_parcel
        void* waiting_stream
        void* stream
        double timeout
        Interrupt interrupt
        Keeper keeper
        Buffer heap
        cbool asynchronous

    cdef cppclass NativeSharedMemory "pgcore::SharedMemory":
        NativeSharedMemory(int fd, size_t bytes) except +set_python_error
        byte* data()
        size_t bytes()
        void claim(int rank) except +set_python_error
        void close_file()

    size_t native_segment_bytes "pgcore::Segment::bytes"(int local_size, int size)
    const char* native_simd_level "pgcore::simd_level"()

    cdef cppclass Health:
        cbool forked()
        void check() except +set_python_error

    cdef cppclass NativeTransport "pgcore::Transport":
        pass

    cdef cppclass NativeLink "pgcore::Link":
        cbool drained()
        pair[uint64_t, uint64_t] traffic()
        void send_raw(int rank, string frame) except +set_python_error

    cdef cppclass GroupOptions:
        string name
        int rank
        vector[int] hosts
        shared_ptr[NativeSharedMemory] mapping
        shared_ptr[NativeTransport] transport
        shared_ptr[Log] log
        double timeout
        cbool oversubscribed
        size_t oneshot_max, message_cost

    cdef cppclass NativeGroup "pgcore::Group":
        const Topology& topology()
        Health& health()
        NativeLink& link()
        uint64_t calls()
        double timeout()
        void set_timeout(double)
        void submit(QueuedCall&) except +set_python_error
        void send(NativeMessage&) except +set_python_error
        void receive(NativeMessage&) except +set_python_error
        bint withdraw(NativeMessage&, cbool expired) except +set_python_error
        void hurry()
        void wait(QueuedCall&, double, Interrupt) except +set_python_error
        void wait(NativeMessage&, double, Interrupt) except +set_python_error
        void synchronize(Interrupt, void* current_stream) except +set_python_error
        void abort(string) except +set_python_error
        void close(string exit_error, Interrupt) except +set_python_error
        string explain(Call&) except +set_python_error
        void add_shared(shared_ptr[NativeSharedMemory]) except +set_python_error

    shared_ptr[NativeGroup] make_group(GroupOptions) except +set_python_error

cdef extern from "base/watchdog.h" namespace "pgcore" nogil:
    cdef cppclass Watchdog:
        Watchdog(double seconds, string last_words) except +set_python_error

cdef extern from "blocking.h" namespace "pgcore::python":
    int run_blocking(NativeGroup&, Call&) except -1
    int run_blocking(NativeGroup&, Call&, object source, object owner) except -1
