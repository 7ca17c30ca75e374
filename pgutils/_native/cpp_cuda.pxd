# What the binding uses of the core's CUDA routes.

from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libcpp cimport bool as cbool
from libcpp.memory cimport shared_ptr
from libcpp.string cimport string
from libcpp.vector cimport vector

from .cpp cimport Call, DType, NativeGroup, NativeMessage, ReduceOp, View, byte, set_python_error


cdef extern from "cuda/dispatcher.h" namespace "pgcore::cuda" nogil:
    const size_t kMaxPeers, kMaxWorkers, kWorkspaceBytes, kStagingOffset, kStagingBytes
    const size_t kMnnvlStages, kSentinel

    ctypedef void* CudaModule "pgcore::cuda::Module"
    ctypedef void* CudaFunction "pgcore::cuda::Function"

    cdef enum class Request:
        SetUp, Load, Mnnvl, StartNccl, Nccl, Fold, Allocate, Epilogue

    cdef cppclass Status:
        pass

    cdef cppclass Peers:
        char* base
        uint64_t stride

    cdef cppclass Variant:
        cbool reduces
        DType dtype
        ReduceOp op
        cbool fused

    cdef cppclass Hardware:
        int device
        int multiprocessors
        cbool dependent_launch
        Peers workspace
        Status* status

    cdef cppclass Settings:
        string no_kernels, no_nccl, reach
        cbool local_kernels, reproducible
        size_t oneshot_max, fused_oneshot_max, nccl_min

    cdef cppclass UserBuffer:
        const byte* data
        size_t bytes
        vector[uint64_t] address_at

    cdef cppclass MnnvlBuffer:
        Peers peers
        char* multicast
        unsigned* state
        size_t half_bytes
        cbool collect, dependent_launch
        uint64_t number

    cdef cppclass Launcher:
        unsigned max_blocks()
        void load(Variant, CudaModule) except +set_python_error
        void add_user_buffer(const UserBuffer&) except +set_python_error
        void remove_user_buffer(const byte*)

    cdef cppclass Post:
        long parcels()

    cdef cppclass Line:
        pass

    cdef cppclass NcclName:
        char* data()
        size_t size()

    cdef cppclass Communicator:
        void join(const NcclName&, int rank, int size) except +set_python_error
        void run(const Call&) except +set_python_error
        void exchange(vector[View]&, vector[View]&, void* stream) except +set_python_error
        void abort() except +set_python_error

        @staticmethod
        void destroy(const vector[Communicator*]&) except +set_python_error

    cdef cppclass OnDevice:
        OnDevice(int device) except +set_python_error

    cdef cppclass NativeDispatcher "pgcore::cuda::Dispatcher":
        void configure(const Hardware&) except +set_python_error
        void settle(const Settings&) except +set_python_error
        void carry_by_nccl() except +set_python_error
        vector[shared_ptr[Line]] lines() except +set_python_error
        void allow_skipping()
        void watch_nccl(shared_ptr[Communicator]) except +set_python_error
        void set_mnnvl(const MnnvlBuffer&)
        Launcher& launcher()
        Post& post()
        const void* graphs()
        int device()

    const char* dtype_name "pgcore::name"(DType)
    Variant variant(const Call&)
    cbool becomes_idle(int device, double seconds) except +set_python_error
    void load_nccl() except +set_python_error
    NcclName new_nccl_name() except +set_python_error
    void free_lines "pgcore::cuda::Line::free"(vector[shared_ptr[Line]]&) except +set_python_error

cdef extern from "cuda/aside.h" nogil:
    cdef cppclass NativeAside "pgcore::cuda::Aside":
        void begin(int device, void* callers, void* side) except +set_python_error
        void end() except +set_python_error
        void join(void* waiter) except +set_python_error
        cbool is_completed() except +set_python_error

cdef extern from "cuda/traffic.h" namespace "pgcore::cuda" nogil:
    cdef cppclass Rows:
        size_t count, step

    cdef cppclass Traffic:
        Traffic(const Call&, int rank, int size)
        Rows rows
        int64_t sent_to(int)
        int64_t received_from(int)

cdef extern from "cuda_upcall.h" namespace "pgcore::python":
    NativeDispatcher* dispatcher_of(NativeGroup&)
    void attach_cuda(NativeGroup&, void* group, int (*serve)(void*, Request, const Call*) except -1)
    void carry_by_kernels(
        NativeDispatcher&, CudaModule, void* owner,
        int (*map)(void*, int, int, unsigned, size_t, uintptr_t*) except -1
    ) except +set_python_error
    void deliver_parcel(NativeDispatcher&, NativeMessage&) except +set_python_error nogil
    View arrived_in(const NativeMessage&)
    void* made_for(const Call&)
    void keep_made_in(Call&, void* list)
    void use_mnnvl(Call&, const MnnvlBuffer*)
