# Describing a caller's buffer as a View.

cdef extern from "buffers/hold.h" namespace "pgcore::libtorch":
    void prepare_holds(object, object, uintptr_t, uintptr_t, uintptr_t)

    cdef cppclass Hold:
        void take(object owner)
        void release()
        bint is_last_user()

    cdef cppclass Holds:
        void take(list owners) except +set_python_error

cdef extern from "buffers/fields.h" namespace "pgcore::libtorch":
    cdef cppclass Fields:
        void forget()
        bint found()

    Fields tensor_fields "pgcore::libtorch::g_fields"

cdef object ndarray = numpy.ndarray

# By DType; None where numpy has no such type.
cdef list numpy_dtypes = [numpy.dtype(text) if hasattr(numpy, text + "_" * (text == "bool"))
                          else None for text in dtype_names]
cdef dict dtype_numbers = {text: number for number, text in enumerate(dtype_names)}

# The DType of each of numpy's built-in type numbers, or -1.
cdef int dtype_of_numpy[32]
cdef object code
for code in range(32):
    dtype_of_numpy[code] = -1
for code in numpy.typecodes["All"]:
    dtype_of_numpy[<int>numpy.dtype(code).num] = dtype_numbers.get(numpy.dtype(code).name, -1)

# Set by load_torch.
cdef object torch = None
cdef object tensor_type = None
cdef object parameter_type = None
cdef object tensor_is_neg = None
cdef list torch_dtypes = None
cdef set beyond_dlpack = None
cdef const ExchangeApi* torch_api = NULL


cpdef bint load_torch(bint exchange=True, bint libtorch=True) except *:
    """Imports torch, and tells whether tensors are read through libtorch.

    Failing that they are read through DLPack's exchange table, and failing that by attributes.
    """
    global torch, tensor_type, parameter_type, tensor_is_neg, torch_dtypes, torch_api
    global beyond_dlpack
    import torch as module
    torch_dtypes = [getattr(module, text, None) for text in dtype_names]
    beyond_dlpack = {torch_dtypes[d] for d in range(kDTypeCount) if not in_dlpack(<DType>d)}
    capsule = getattr(module.Tensor, "__dlpack_c_exchange_api__", None)
    torch_api = exchange_api(capsule) if exchange else NULL
    tensor_is_neg = module.Tensor.is_neg
    parameter_type = module.nn.Parameter
    tensor_type = module.Tensor
    torch = module
    disconnect_libtorch()
    prepare_holds(tensor_type, None, 0, 0, 0)
    try:
        with module._C._DisableTorchDispatch(), module._C.DisableTorchFunction():
            # A real one, in any mode.
            sample = module.empty((3, 5), dtype=module.complex64, device="cpu")[1:, ::2]
            if libtorch and connect_libtorch(sample, sample._cdata) and reads_rightly(sample):
                storage = sample.untyped_storage()
                prepare_holds(
                    tensor_type, sample, sample._cdata, storage._cdata, storage.data_ptr()
                )
                if not reads_rightly(sample):  # now from its fields
                    tensor_fields.forget()
                return True
    except AttributeError:
        pass
    disconnect_libtorch()
    return False


def reads_tensor_fields():
    """Whether, of the tensors that libtorch would describe, the usual ones are read directly."""
    return tensor_fields.found()


cdef bint reads_rightly(object sample) except *:
    """Whether libtorch's functions say of a complex matrix what its attributes do."""
    cdef View fast, slow
    describe_by_attributes(sample, &slow)
    if not describe_by_libtorch(sample, fast) or shape_of(&fast) != shape_of(&slow):
        return False
    return (
        fast.data == slow.data and fast.dtype == slow.dtype and fast.device == slow.device
        and fast.strides[0] == slow.strides[0] and fast.strides[1] == slow.strides[1]
        and not describe_by_libtorch(sample.conj(), fast)
        and describe_by_libtorch(sample.imag, fast) and fast.dtype == DType.Float32
        and not describe_by_libtorch(sample.conj().imag, fast)
    )


cdef object too_many_dims(int ndim):
    return ValueError(f"a buffer can have {kMaxDims} dims, not {ndim}: reshape it")


cdef DType unusual_dtype(object dtype) except *:
    if not dtype.isnative:
        raise TypeError(
            f"an array of {dtype} has the wrong byte order: "
            "convert it with astype(dtype.newbyteorder('='))"
        )
    if dtype.kind == "S" and dtype.itemsize == 1:
        return DType.Int8  # a C char
    if dtype.name not in dtype_numbers:
        raise TypeError(
            f"dtype {dtype} is not supported: use one of {', '.join(DTYPES)}, or an object call"
        )
    return <DType><int>dtype_numbers[dtype.name]


cdef inline int describe_array(cnp.ndarray x, View* view) except -1:
    cdef int d, number = cnp.PyArray_TYPE(x)
    if 0 <= number < 32 and dtype_of_numpy[number] >= 0 and cnp.PyArray_ISNOTSWAPPED(x):
        view.dtype = <DType>dtype_of_numpy[number]
    else:
        view.dtype = unusual_dtype((<object>x).dtype)
    if cnp.PyArray_NDIM(x) > kMaxDims:
        raise too_many_dims(cnp.PyArray_NDIM(x))
    view.kind = Kind.Array
    view.data = <byte*>cnp.PyArray_DATA(x)
    view.writable = cnp.PyArray_ISWRITEABLE(x)
    view.ndim = cnp.PyArray_NDIM(x)
    for d in range(view.ndim):
        view.shape[d] = cnp.PyArray_DIM(x, d)
        view.strides[d] = cnp.PyArray_STRIDE(x, d)
    return 0


cdef int describe_by_attributes(object x, View* view) except -1:
    cdef int d
    if x.dtype not in torch_dtypes:
        raise TypeError("its dtype is not supported")
    if not (x.is_cpu or x.is_cuda):
        raise TypeError("it is neither in CPU nor in CUDA memory")
    if x.layout is not torch.strided or x.is_nested:
        raise TypeError("it has no plain memory")
    if x.ndim > kMaxDims:
        raise too_many_dims(x.ndim)
    view.dtype = <DType><int>torch_dtypes.index(x.dtype)
    view.device = x.get_device() if x.is_cuda else kHost
    view.data = <byte*><uintptr_t>x.data_ptr()
    view.ndim = x.ndim
    for d, (length, stride) in enumerate(zip(x.shape, x.stride())):
        view.shape[d] = length
        view.strides[d] = stride * itemsize(view.dtype)
    return 0


cdef int describe_publicly(object x, View* view) except -1:
    cdef DLTensor tensor
    try:
        if torch_api != NULL and x.dtype not in beyond_dlpack:
            torch_api.describe(<void*>x, &tensor)
            describe_dlpack(tensor, view[0])
        else:
            describe_by_attributes(x, view)
        if lacks_memory(view[0], x.storage_offset()):
            raise TypeError("it has no memory")
    except (RuntimeError, TypeError, BufferError) as error:
        raise TypeError(
            f"a {x.layout} tensor of {x.dtype} on {x.device} cannot be sent "
            f"({str(error).partition(chr(10))[0]}): pass a dense CPU or CUDA tensor, "
            f"of one of {', '.join(DTYPES)}"
        ) from None
    if tensor_is_neg(x) or (is_complex(view.dtype) and x.is_conj()):
        raise ValueError(
            "the tensor's memory does not hold its values, since its conjugate or negative bit is "
            "set: pass x.resolve_conj().resolve_neg()"
        )
    return 0


cdef inline bint is_plain_tensor(object x) noexcept:
    return type(x) is tensor_type or type(x) is parameter_type


cdef inline int describe_tensor(object x, View* view) except -1:
    # A subclass may refuse to be read, in its __torch_function__, as a lazy parameter does.
    if not (is_plain_tensor(x) and describe_by_libtorch(x, view[0])):
        describe_publicly(x, view)
    view.kind = Kind.Tensor
    view.writable = True
    return 0


cdef object describe_foreign(object x, View* view):
    """A DLPack producer that is neither torch nor numpy."""
    device_type, device = x.__dlpack_device__()
    options = {}
    if device_type == kCuda:
        if torch is None:
            load_torch()
        # The producer orders its work before this stream. 1 stands for the default one.
        options["stream"] = <uintptr_t>current_stream(device) or 1
    try:
        capsule = x.__dlpack__(max_version=(1, 1), **options)
    except TypeError:
        capsule = x.__dlpack__(**options)
    try:
        describe_capsule(capsule, view[0])
    except TypeError as error:
        raise TypeError(f"a {type(x).__name__} cannot be sent: {error}") from None
    if not options:
        view.kind = Kind.Array
        return capsule
    view.kind = Kind.Tensor
    return torch.from_dlpack(capsule)


cdef object describe_other(object x, View* view):
    if isinstance(x, (int, float, complex, list, tuple, numpy.generic)):
        x = _arguments.value_array(x)
        describe_array(x, view)
        view.kind = Kind.Value
        return x
    if torch is None and "torch" in sys.modules:
        load_torch()
    if torch is not None and isinstance(x, tensor_type):
        if type(x).__torch_dispatch__ is not tensor_type.__torch_dispatch__:
            raise TypeError(
                f"a {type(x).__name__} has no plain memory of its own: pass the real tensor in it"
            )
        describe_tensor(x, view)
        return x
    if not isinstance(x, ndarray) and not PyObject_CheckBuffer(x) and hasattr(x, "__dlpack__"):
        return describe_foreign(x, view)
    x = _arguments.buffer_array(x)
    describe_array(x, view)
    return x


cdef inline object describe(object x, View* view):
    """Fills `view`, and returns the object that keeps its memory alive."""
    if type(x) is ndarray:
        describe_array(<cnp.ndarray>x, view)
    elif is_plain_tensor(x):
        describe_tensor(x, view)
    elif x is not None:
        return describe_other(x, view)
    return x


cdef object describe_output(object out, View* view):
    owner = describe(out, view)
    if view.kind == Kind.Value:
        raise TypeError(f"out cannot be a {type(out).__name__}: pass a tensor or an array")
    return owner


cdef void describe_pickle(bytes data, View* view) noexcept:
    view.data = <byte*>PyBytes_AS_STRING(data)
    view.kind = Kind.Object
    view.dtype = DType.UInt8
    view.ndim = 1
    view.shape[0] = len(data)
    view.strides[0] = 1


cdef void* current_stream(int device) except? NULL:
    cdef void* stream = NULL
    if torch_api == NULL:
        return <void*><uintptr_t>torch.cuda.current_stream(device).cuda_stream
    torch_api.current_stream(kCuda, device, &stream)
    return stream


def inspect(x):
    """The dtype name, shape, byte strides, address, writability and owner of a buffer."""
    cdef View view
    if x is None:
        raise TypeError("None is not a buffer: pass a tensor or an array")
    owner = describe(x, &view)
    strides = tuple([view.strides[d] for d in range(view.ndim)])
    dtype = dtype_names[<int>view.dtype]
    return dtype, shape_of(&view), strides, <uintptr_t>view.data, view.writable, owner
