# Asynchronous CUDA calls of torch.distributed, which run beside their caller's stream.

@cython.final
cdef class Aside:
    """Puts a side stream behind the current one, for one call, and lets streams wait for that."""

    cdef NativeAside native
    cdef int device
    cdef uintptr_t stream

    def __cinit__(self, int device, uintptr_t stream):
        if torch is None:
            load_torch()
        self.device, self.stream = device, stream
        self.native.begin(device, current_stream(device), <void*>stream)

    def end(self):
        """Once the call is in the side stream."""
        self.native.end()

    def allreduce(self, Group group not None, x, op):
        """The whole call, of a contiguous tensor, with no change of torch's current stream."""
        collective(
            group, Collective.AllReduce, x, None, None, False, op, None, None, None, None, None,
            False, self
        )
        self.native.end()

    def join(self):
        """Puts the current stream behind the call."""
        self.native.join(current_stream(self.device))

    def is_completed(self):
        return self.native.is_completed()
