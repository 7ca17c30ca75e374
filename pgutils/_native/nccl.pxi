# NCCL communicators of our own, on the library that torch has loaded. torch's backend would bring
# a store, and a watchdog that ends the process on any error.

cdef vector[View] describe_each(object tensors) except *:
    cdef vector[View] views
    for tensor in tensors:
        views.resize(views.size() + 1)
        describe_tensor(tensor, &views.back())
    return views


@cython.final
cdef class NcclCommunicator:
    """Making it waits for all ranks, with no deadline. Its calls take flat tensors."""

    cdef shared_ptr[Communicator] native
    cdef int rank, device

    def __cinit__(self, bytes unique_name, int rank, int size, int device):
        cdef NcclName copied
        assert <size_t>len(unique_name) == copied.size()
        cdef OnDevice* on = new OnDevice(device)
        try:
            if torch is None:
                load_torch()
            self.rank, self.device = rank, device
            self.native.reset(new Communicator())
            memcpy(copied.data(), <char*>unique_name, copied.size())
            with nogil:
                self.native.get().join(copied, rank, size)
        finally:
            del on

    @staticmethod
    def load():
        load_nccl()

    @staticmethod
    def unique_name():
        """What one rank makes, and all join with."""
        cdef NcclName made = new_nccl_name()
        return made.data()[:made.size()]

    def end(self, *, bint abort):
        """Not collective. What NCCL has not done within a second, it does on a thread."""
        cdef vector[Communicator*] only
        only.push_back(self.native.get())
        with nogil:
            if abort:
                only[0].abort()
            else:
                Communicator.destroy(only)

    cdef int run(self, Collective what, source, target, op, int root) except -1:
        cdef Call call
        call.what, call.op, call.root = what, to_op(op), root
        describe_tensor(source, &call.input)
        describe_tensor(target, &call.out)
        call.stream = current_stream(self.device)
        with nogil:
            self.native.get().run(call)
        return 0

    def allreduce(self, source, target, op):
        self.run(Collective.AllReduce, source, target, op, 0)

    def reduce_scatter(self, source, target, op):
        self.run(Collective.ReduceScatter, source, target, op, 0)

    def reduce(self, tensor, op, root):
        self.run(Collective.Reduce, tensor, tensor, op, root)

    def broadcast(self, tensor, root):
        self.run(Collective.Broadcast, tensor, tensor, SUM, root)

    def allgather(self, source, target):
        self.run(Collective.AllGather, source, target, SUM, 0)

    def alltoall(self, sources, targets):
        cdef vector[View] sent = describe_each(sources), received = describe_each(targets)
        cdef void* stream = current_stream(self.device)
        targets[self.rank].copy_(sources[self.rank])
        with nogil:
            self.native.get().exchange(sent, received, stream)


@cython.final
cdef class NcclLines:
    """The communicators and the memory that a closed group's messages have used."""

    cdef vector[shared_ptr[Line]] lines

    def free(self):
        with nogil:
            free_lines(self.lines)
