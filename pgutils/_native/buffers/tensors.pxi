# New tensors, made by torch.

# Inductor's own allocators give ordinary tensors, and skip the argument parser and the dispatcher.
# DLPack's allocator gives foreign storage, which can neither grow nor take record_stream().
cdef object allocate_on_host = None
cdef object allocate_on_gpu = None
cdef object current_gpu = None
cdef bint allocators_sought = False


cdef int seek_allocators() except -1:
    global allocate_on_host, allocate_on_gpu, current_gpu, allocators_sought
    guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
    allocate_on_host = getattr(guards, "_empty_strided_cpu", None)
    current_gpu = getattr(torch._C, "_cuda_getDevice", None)
    if current_gpu is not None:
        allocate_on_gpu = getattr(guards, "_empty_strided_cuda", None)
    allocators_sought = True
    return 0


cdef object new_like(object x, const View* like, DType dtype, void** data):
    """A contiguous tensor with the shape and the device of `x`, which `like` describes."""
    cdef View view
    if not allocators_sought:
        seek_allocators()
    allocate = allocate_on_gpu if like.on_device() else allocate_on_host
    shape = shape_of(like)
    if allocate is None or (like.on_device() and current_gpu() != like.device):
        result = x.new_empty(shape, dtype=torch_dtypes[<int>dtype])
    else:
        result = allocate(shape, row_major_strides(shape), torch_dtypes[<int>dtype])
    describe_tensor(result, &view)
    data[0] = view.data
    return result


cdef tuple row_major_strides(tuple shape):
    cdef Py_ssize_t d
    cdef int64_t stride = 1
    strides = PyTuple_New(len(shape))
    for d in range(len(shape) - 1, -1, -1):
        put(strides, d, stride)
        stride *= max(<int64_t>shape[d], 1)
    return strides


cdef object new_on_host(tuple shape, tuple strides, int dtype, View* view):
    """A CPU tensor, which `view` then describes."""
    if not allocators_sought:
        seek_allocators()
    if allocate_on_host is None:
        x = torch.empty_strided(shape, strides, dtype=torch_dtypes[dtype], device="cpu")
    else:
        x = allocate_on_host(shape, strides, torch_dtypes[dtype])
    describe_tensor(x, view)
    return x
