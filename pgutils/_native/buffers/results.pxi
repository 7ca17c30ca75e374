# Python objects for the results that the core allocated.

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(
        PyTypeObject* subtype, cnp.dtype descr, int ndim, cnp.npy_intp* shape,
        cnp.npy_intp* strides, void* data, int flags, void* obj
    )

cdef extern from "Python.h":
    object PyType_GenericAlloc(PyTypeObject* kind, Py_ssize_t items)

cdef object new_tuple = tuple.__new__


cdef object named_tuple(object kind, tuple items):
    """`kind(*items)`, in a quarter of the time."""
    cdef int index
    if PY_VERSION_HEX >= 0x030E0000:  # from there on, a tuple holds more than its items
        return new_tuple(kind, items)
    result = PyType_GenericAlloc(<PyTypeObject*>kind, len(items))
    for index in range(len(items)):
        put(result, index, items[index])
    return result


cdef inline void put(object items, int index, object item) noexcept:
    Py_INCREF(item)  # the tuple steals this reference
    PyTuple_SET_ITEM(items, index, item)


cdef tuple shape_of(const View* view):
    cdef int d
    shape = PyTuple_New(view.ndim)
    for d in range(view.ndim):
        put(shape, d, view.shape[d])
    return shape


cdef void free_result(object capsule) noexcept:
    free(PyCapsule_GetPointer(capsule, NULL))


cdef object adopt_array(View* view, Buffer* memory, object dtype):
    owner = PyCapsule_New(memory.data(), NULL, free_result)
    memory.release()
    Py_INCREF(dtype)  # numpy steals this reference
    array = PyArray_NewFromDescr(
        <PyTypeObject*>ndarray, <cnp.dtype>dtype, view.ndim, <cnp.npy_intp*>view.shape, NULL,
        view.data, cnp.NPY_ARRAY_WRITEABLE, NULL
    )
    cnp.set_array_base(array, owner)
    return array


cdef object adopt_tensor(View* view, Buffer* memory):
    cdef void* raw
    if torch is None:
        load_torch()
    cdef Managed* managed = manage(view[0], memory[0])
    if torch_api == NULL:
        tensor = torch.from_dlpack(to_capsule(managed))
    else:
        torch_api.import_managed(managed, &raw)
        tensor = <object>raw
        Py_DECREF(tensor)
    return tensor if in_dlpack(view.dtype) else tensor.view(torch_dtypes[<int>view.dtype])


cdef object copy_to_tensor(const View* view):
    cdef View copy
    cdef Buffer memory
    memory = Buffer(view.bytes())
    pack(view[0], memory.data())
    copy.alias(view[0])
    copy.make_contiguous()
    copy.data = memory.data()
    return adopt_tensor(&copy, &memory)


cdef object adopt(View* view, Buffer* memory, bint own_device):
    """The result in `memory`. A device that only the sender named means the current one."""
    if view.kind != Kind.Tensor and not view.on_device():
        dtype = numpy_dtypes[<int>view.dtype]
        if dtype is not None:
            return adopt_array(view, memory, dtype)
    tensor = adopt_tensor(view, memory)
    if not view.on_device():
        return tensor
    if own_device:
        return tensor.cuda(view.device)
    # A rank with no GPU still gets its data.
    return tensor.cuda() if torch.cuda.is_available() else tensor


cdef object gathered(Call* call, object data):
    cdef int d
    result = named_tuple(Gathered, (data, <list>call.sizes.of))
    if call.dim != 0 or call.out.ndim != call.input.ndim:
        shape = [call.input.shape[d] for d in range(call.input.ndim)]
        shape[call.dim] = sum(result[1])
        result._layout = call.dim, shape
    return result
