# An object as it travels: an envelope, and the parts that follow it.
#
# A part is the elements of a large tensor or array, or of any CUDA tensor, in one piece. It moves
# by an ordinary call, from where it lies into the receiver's new tensor. An envelope is the pickle
# alone if there are no parts. Otherwise it is HAS_PARTS, the manifest's length in 8 bytes, the
# manifest and the pickle. The manifest can be read where the pickle cannot, so the parts always
# find their receiver.

cdef extern from "base/buffer.h" namespace "pgcore" nogil:
    void expect_allocations(size_t total_bytes)
    void prefer_huge_pages(void* memory, size_t nbytes)

cdef enum:
    HAS_PARTS = 0  # a pickle starts with 0x80
    MANIFEST_AT = 9
    MOST_PLAIN_ITEMS = 64

cdef object dumps = pickle.dumps
cdef object loads = pickle.loads
cdef object prod = math.prod


cdef int count_plain(object obj, int most) noexcept:
    """What is left of `most` items after those in `obj`. Negative unless all are built-in data."""
    kind = type(obj)
    if kind is int or kind is str or obj is None or kind is float or kind is bytes or kind is bool:
        return most - 1
    most -= 1
    if kind is list or kind is tuple:
        for item in obj:
            if most < 0:
                break
            most = count_plain(item, most)
        return most
    if kind is dict:
        for key, item in (<dict>obj).items():
            if most < 0:
                break
            most = count_plain(item, count_plain(key, most))
        return most
    return -1


@cython.final
@cython.internal
cdef class Shipment:
    """An object that is being sent. Host data of `apart` bytes or more becomes a part."""

    cdef bytes envelope
    cdef list parts, manifest, chunks
    cdef size_t apart
    cdef bint snapshot  # the parts are copies
    cdef int64_t tag  # of the parts, if they go as messages

    cdef int pack(self, object obj) except -1:
        global shipments_made
        self.chunks, self.manifest = [], []
        try:
            if torch is None and "torch" in sys.modules:
                load_torch()
            pickler = _ShipmentPickler(self, 5)
            pickler.reducer_override = self.reduce
            pickler.dump(obj)
        except Exception as error:
            raise TypeError(f"the {type(obj).__name__} cannot be pickled: {error}") from error
        if self.parts:
            shipments_made += 1
            self.tag = kFirstPartTag - shipments_made
            manifest = dumps((self.tag, self.manifest), 5)
            self.chunks[:0] = bytes([HAS_PARTS]), len(manifest).to_bytes(8, "little"), manifest
        self.envelope, self.chunks = b"".join(self.chunks), None
        return 0

    def write(self, chunk):
        self.chunks.append(chunk.raw() if type(chunk) is pickle.PickleBuffer else chunk)

    def reduce(self, obj):
        if type(obj) is ndarray:
            return self.reduce_array(obj)
        if torch is not None and PyObject_TypeCheck(obj, <PyTypeObject*>tensor_type):
            return self.reduce_any_tensor(obj)
        return NotImplemented

    cdef object add_part(self, object part, object dtype, tuple shape, bint on_device):
        """Returns its reduction. `dtype` is None for the bytes of an array."""
        self.parts.append(part)
        self.manifest.append((dtype, shape, on_device))
        return _part, (len(self.parts) - 1,)

    cdef object reduce_array(self, object x):
        if x.nbytes < self.apart or x.dtype.hasobject:
            return NotImplemented
        order = "F" if x.flags.fnc else "C"
        flat = x.flatten(order) if self.snapshot else x.ravel(order)
        writable = x.flags.writeable or not x.flags.forc  # as pickle has it
        part = _Reduced(self.add_part(flat.view(numpy.uint8), None, (x.nbytes,), False))
        return _array_from, (part, x.dtype, x.shape, order, writable)

    cdef object reduce_any_tensor(self, object x):
        if type(x) is tensor_type and not x.__dict__:
            return self.reduce_tensor(x, x.requires_grad)
        kind = type(x)
        if (
            kind.__reduce_ex__ is not tensor_type.__reduce_ex__  # a Parameter pickles its `data`
            or kind.__torch_dispatch__ is not tensor_type.__torch_dispatch__
            or kind in copyreg.dispatch_table
        ):
            return NotImplemented
        # torch has it as rebuild(inner, type, arguments of inner, attributes). Only inner is ours.
        theirs = x.__reduce_ex__(5)
        if theirs[0] is not torch._tensor._rebuild_from_type_v2:
            return theirs
        ours = self.reduce_tensor(x.as_subclass(tensor_type), x.requires_grad)
        if ours is NotImplemented:
            return theirs
        return theirs[0], (ours[0], theirs[1][1], ours[1], theirs[1][3])

    cdef object reduce_tensor(self, object x, bint requires_grad):
        cdef View view
        try:
            describe_tensor(x, &view)
        except (TypeError, ValueError):
            if x.is_conj() or x.is_neg():
                return self.reduce_tensor(x.detach().resolve_conj().resolve_neg(), requires_grad)
            return NotImplemented  # sparse, quantized, meta and the like
        shape, dtype = shape_of(&view), <int>view.dtype
        is_large = not view.on_device() and view.bytes() >= self.apart
        if is_large and is_row_major(&view) and not (requires_grad or self.snapshot):
            return self.add_part(x, dtype, shape, False)
        strides = x.stride() if view.contiguous() else in_memory_order(&view)
        if is_large or view.on_device():
            flat = self.flatten(x.detach(), &view)
            data = _Reduced(self.add_part(flat, dtype, (view.count(),), view.on_device()))
        else:
            data = PyBytes_FromStringAndSize(NULL, view.bytes())
            pack(view, <byte*>PyBytes_AS_STRING(data))
        return _tensor_from, (data, dtype, shape, strides, requires_grad)

    cdef object flatten(self, object x, View* view):
        """The elements of `view`, which are among those of `x`, as a vector."""
        cdef int d
        if view.contiguous():
            x = x.as_strided((view.count(),), (1,))
            if not self.snapshot:
                return x
        elif view.on_device():
            size = itemsize(view.dtype)
            x = x.as_strided(shape_of(view), [view.strides[d] // size for d in range(view.ndim)])
        if view.on_device():
            return x.clone(memory_format=torch.contiguous_format).view(-1)
        return copy_to_tensor(view).view(-1)


cdef int64_t shipments_made = 0


class _ShipmentPickler(pickle.Pickler):
    """Unlike its base, it can be given a `reducer_override`."""


class _Reduced(tuple):
    """Stands in a pickle for the object that has this reduction."""

    def __reduce__(self):
        return tuple(self)


cdef Shipment new_shipment(object obj, size_t apart, bint snapshot):
    cdef Shipment shipment = Shipment.__new__(Shipment)
    shipment.parts, shipment.apart, shipment.snapshot = [], apart, snapshot
    if count_plain(obj, MOST_PLAIN_ITEMS) >= 0:
        shipment.envelope = dumps(obj, 5)
    else:
        shipment.pack(obj)
    return shipment


cdef tuple in_memory_order(View* view):
    """Sorts the view's dims by stride, and drops those that only repeat elements.

    Returns the strides that give the old shape to a vector of the new view's elements.
    """
    cdef int d, place
    cdef int64_t step = 1
    strides = [0 if view.strides[d] == 0 else 1 for d in range(view.ndim)]
    dims = sorted([(view.strides[d], view.shape[d], d) for d in range(view.ndim) if strides[d]])
    view.ndim = len(dims)
    for place, (stride, length, d) in enumerate(dims, 1):
        view.strides[view.ndim - place], view.shape[view.ndim - place] = stride, length
        strides[d] = step
        step *= <int64_t>length
    return tuple(strides)


cdef bint is_row_major(const View* view) noexcept:
    """Whether a new tensor of its shape has its strides, even those of dims of length one."""
    cdef View new
    new.shape_like(view[0])
    new.make_contiguous()
    return not memcmp(new.strides, view.strides, view.ndim * sizeof(int64_t))


cdef inline bint has_parts(const byte* envelope, int64_t size) noexcept nogil:
    return size > 0 and <int>envelope[0] == HAS_PARTS


@cython.final
@cython.internal
cdef class Delivery:
    """An object with parts that is being received. It reads the envelope where it lies."""

    cdef object pickled
    cdef list manifest, parts
    cdef size_t on_host  # the bytes of the parts that come from host memory
    cdef int64_t tag

    cdef int make_room(self) except -1:
        """Allocates the parts: those from a GPU on the current one, or with none, on the host."""
        cdef View view
        self.parts = []
        for dtype, shape, on_device in self.manifest:
            if dtype is None:
                self.on_host += shape[0]
            elif not on_device:
                self.on_host += prod(shape) * itemsize(<DType><int>dtype)
        expect_allocations(self.on_host)
        for dtype, shape, on_device in self.manifest:
            if dtype is not None and torch is None:
                load_torch()
            if dtype is None:
                part = numpy.empty(shape, numpy.uint8)
            elif on_device and torch.cuda.is_available():
                part = torch.empty(shape, dtype=torch_dtypes[dtype], device="cuda")
            else:
                part = new_on_host(shape, row_major_strides(shape), dtype, &view)
                prefer_huge_pages(view.data, view.bytes())
            self.parts.append(part)
        return 0

    cdef object unpack(self):
        unpickler = _DeliveryUnpickler(io.BytesIO(self.pickled))
        unpickler.parts = self.parts
        return unpickler.load()


class _DeliveryUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        if name == "_part" and module == __name__:
            return self.parts.__getitem__
        return super().find_class(module, name)


cdef Delivery new_delivery(const byte* envelope, int64_t size):
    cdef Delivery delivery = Delivery.__new__(Delivery)
    whole = PyMemoryView_FromMemory(<char*>envelope, size, PyBUF_READ)
    end = MANIFEST_AT + int.from_bytes(whole[1:MANIFEST_AT], "little")
    delivery.tag, delivery.manifest = loads(whole[MANIFEST_AT:end])
    delivery.pickled = whole[end:]
    return delivery


cdef inline object from_pickle(const byte* data, Py_ssize_t size):
    return loads(PyMemoryView_FromMemory(<char*>data, size, PyBUF_READ))


# What the pickles call. They are never stored, so these are free to change.

def _part(number):
    raise pickle.UnpicklingError("only the call that received this object has its tensors")


def _array_from(part, dtype, shape, order, writable):
    array = part.view(dtype).reshape(shape, order=order)
    array.flags.writeable = writable
    return array


def _tensor_from(data, int dtype, shape, strides, bint requires_grad):
    cdef View view
    if torch is None:
        load_torch()
    if type(data) is bytes:
        x = new_on_host(shape, strides, dtype, &view)
        copy_bytes(view.data, PyBytes_AS_STRING(data), len(<bytes>data))
    else:
        x = data.as_strided_(shape, strides)
    return x.requires_grad_() if requires_grad else x
