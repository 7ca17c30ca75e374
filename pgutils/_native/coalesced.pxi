# allreduce_coalesced. The core takes the buffers on the host; those on a GPU are packed by torch.

cdef extern from "group/coalesced_call.h" namespace "pgcore" nogil:
    cdef enum class Way "pgcore::Coalesced::Way"(unsigned char):
        Packed "pgcore::Coalesced::Way::Packed"
        InPlace "pgcore::Coalesced::Way::InPlace"

    cdef cppclass Part "pgcore::Coalesced::Part":
        bint on_device
        Way way

    cdef cppclass NativeCoalesced "pgcore::Coalesced":
        void add(const View&, ReduceOp) except +set_python_error
        const vector[Part]& parts()
        bint any_on_device()
        bint any_on_host()

    void begin_coalesced(
        NativeCoalesced&, size_t count, const Topology&, size_t alone_on_device
    ) except +set_python_error
    void end_coalesced(NativeCoalesced&, Call&) except +set_python_error

cdef extern from "coalesced.h" namespace "pgcore::python":
    void add_known_tensors(
        NativeCoalesced&, list, Py_ssize_t& index, ReduceOp, object, object
    ) except +set_python_error

cdef extern from "blocking.h" namespace "pgcore::python":
    int run_holding_all(NativeGroup&, Call&, Holds&, list owners) except -1

# From about here, two more copies on a GPU cost more than a launch of its own.
cdef size_t ALONE_ON_DEVICE = 4 << 20


@cython.final
@cython.internal
cdef class Coalesced:
    """What the core reads of one call, and what keeps its buffers alive."""

    cdef NativeCoalesced native
    cdef list owners
    cdef Holds holds

    cdef int describe_all(self, Group group, list buffers, ReduceOp op) except -1:
        cdef View view
        cdef Py_ssize_t index = 0
        cdef list owners = buffers[:]
        self.owners = owners
        begin_coalesced(self.native, len(owners), group.native.topology(), ALONE_ON_DEVICE)
        try:
            while index < len(owners):
                x = owners[index]
                if is_plain_tensor(x):
                    add_known_tensors(self.native, owners, index, op, tensor_type, parameter_type)
                    if index == len(owners):
                        break
                    x = owners[index]
                view.kind, view.device = Kind.Absent, kHost
                owner = describe(x, &view)
                if owner is not x:
                    owners[index] = owner
                self.native.add(view, op)
                index += 1
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"buffers[{index}]: {error}") from None
        return 0

    cdef int reduce_on_device(self, Group group, const Call* whole) except -1:
        """In the order that the core has on the host: read all, reduce, then write back."""
        cdef Py_ssize_t index
        cdef bint follows = self.native.any_on_host()
        cdef dict packs = {}
        cdef list alone = []
        for index, x in enumerate(self.owners):
            if not self.native.parts()[index].on_device:
                continue
            x = x.detach()
            if self.native.parts()[index].way == Way.Packed:
                packs.setdefault(x.dtype, []).append(x)
            elif self.native.parts()[index].way == Way.InPlace:
                alone.append((x, x))
            else:
                alone.append((x, x.clone(memory_format=torch.contiguous_format)))
        flats = [torch._utils._flatten_dense_tensors(pack) for pack in packs.values()]
        # Of one tensor that gives a view, which another buffer may share.
        flats = [f.clone() if len(pack) == 1 else f for f, pack in zip(flats, packs.values())]
        for x in [*flats, *[reduced for _, reduced in alone]]:
            reduce_part(group, whole, x, follows)
            follows = True
        for x, reduced in alone:
            if reduced is not x:
                x.copy_(reduced)
        for flat, pack in zip(flats, packs.values()):
            torch._foreach_copy_(pack, torch._utils._unflatten_dense_tensors(flat, pack))
        return 0

    cdef int check_one_device(self) except -1:
        cdef Py_ssize_t index
        devices = set()
        for index, x in enumerate(self.owners):
            if self.native.parts()[index].on_device:
                devices.add(str(x.device))
        if len(devices) > 1:
            raise ValueError(f"the buffers are on {' and '.join(sorted(devices))}: use one GPU")
        return 0


cdef int reduce_part(Group group, const Call* whole, object x, bint follows) except -1:
    cdef Call call
    call.what = Collective.AllReduce
    call.op, call.timeout, call.coalesced = whole.op, whole.timeout, whole.coalesced
    call.follows = follows
    call.interrupt = check_signals
    describe_tensor(x, &call.input)
    call.out.alias(call.input)
    call.stream = current_stream(call.input.device)
    return run_blocking(group.native[0], call)


cdef object reduce_coalesced(Group group, object buffers, object op, object timeout, bint async_op):
    cdef Call local
    cdef Work work = new_call_work(group) if async_op else None
    cdef Call* call = &work.queued.call if async_op else &local
    cdef Coalesced coalesced = Coalesced.__new__(Coalesced)
    call.what = Collective.AllReduceCoalesced
    call.interrupt = check_signals
    try:
        call.timeout = to_timeout(timeout)
        call.op = to_op(op)
        if type(buffers) is not list:
            buffers = _arguments.as_buffers(buffers)
        coalesced.describe_all(group, buffers, call.op)
        if coalesced.native.any_on_device():
            coalesced.check_one_device()
        end_coalesced(coalesced.native, call[0])
    except Exception as error:
        refuse_call(group, call, work, error)
        raise
    _event = profile(name(call.what), &call.input, None, work)
    if async_op:
        work.result, work.concluded = buffers, True
        if not coalesced.native.any_on_device():
            coalesced.holds.take(coalesced.owners)
            work.source = coalesced
            work.submit()
            return work
    # Device work must enter the caller's stream in the caller's order, so none of this is queued.
    if coalesced.native.any_on_host() or not coalesced.native.any_on_device():
        run_holding_all(group.native[0], call[0], coalesced.holds, coalesced.owners)
    if coalesced.native.any_on_device():
        coalesced.reduce_on_device(group, call)
    settle_ended()
    if not async_op:
        return buffers
    work.operation.complete()
    return work
