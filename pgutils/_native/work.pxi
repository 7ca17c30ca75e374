# Asynchronous calls.

# The core uses a Work's buffers until it is done, whether or not the caller keeps the Work.
cdef set in_flight = set()
cdef Py_ssize_t sweep_at = 0


cdef int sweep() except -1:
    """Lets go of the dropped Works that are done."""
    global sweep_at
    cdef Work work
    for work in list(in_flight):
        if work.operation.done():
            work.settle()
    sweep_at = 2 * len(in_flight)
    return 0


@cython.final
cdef class Work:
    """An asynchronous call. It completes even if this object is dropped."""

    cdef Group group
    cdef Operation* operation
    cdef QueuedCall* queued  # one of these two is the operation
    cdef NativeMessage* message
    cdef bint receives, started, concluded
    cdef object x, target, strided, result
    cdef tuple owners  # of the input and of the output

    def __init__(self):
        raise TypeError("a Work comes from a call with async_op=True")

    def __dealloc__(self):
        if not self.started or self.operation.done():
            del self.operation

    cdef void hold(self, object x, object target, tuple owners, object strided) noexcept:
        self.x, self.target, self.owners, self.strided = x, target, owners, strided

    cdef int track(self) except -1:
        self.started = True
        in_flight.add(self)
        if self.operation.done():
            self.settle()
        if len(in_flight) > sweep_at + 1:
            sweep()
        return 0

    cdef int submit(self) except -1:
        self.started = True
        in_flight.add(self)
        with nogil:
            self.group.native.submit(self.queued[0])
        return self.track()

    cdef int settle(self) except -1:
        """Once the core is done: finishes what only torch can do, and lets go of the buffers."""
        in_flight.discard(self)
        strided, owners = self.strided, self.owners
        self.strided = self.owners = None
        if strided is not None and not self.operation.failed():
            strided.detach().copy_(owners[1])
        return 0

    def is_completed(self):
        """Whether the call has ended, in success or failure. It never waits."""
        if not self.operation.done():
            return False
        self.settle()
        return True

    def wait(self, timeout=None):
        """Returns the call's result, or raises its error.

        If `timeout` seconds pass first it raises `TimeoutError`, and can be called again.
        """
        cdef double seconds = -1 if timeout is None else _arguments.seconds(timeout, True)
        try:
            with nogil:
                if self.queued != NULL:
                    self.group.native.wait(self.queued[0], seconds, check_signals)
                else:
                    self.group.native.wait(self.message[0], seconds, check_signals)
        finally:
            if self.operation.done():
                self.settle()
        if not self.concluded:
            with self.group.concluding:  # the result's memory can be adopted only once
                if not self.concluded:
                    self.result = self.conclude()
                    self.concluded = True
        return self.result

    def _withdraw(self):
        """Ends a receive that has matched nothing, and says whether this was one."""
        cdef bint withdrawn = False
        if self.receives:
            with nogil:
                withdrawn = self.group.native.withdraw(self.message[0])
        return withdrawn

    cdef object conclude(self):
        if self.queued != NULL:
            return conclude(self.group, &self.queued.call, self.x, self.target)
        return received(self.message, self.target) if self.receives else None


cdef Work new_call_work(Group group):
    cdef Work work = Work.__new__(Work)
    work.group = group
    work.operation = work.queued = new QueuedCall()
    return work


cdef Work new_message_work(Group group, bint receives):
    cdef Work work = Work.__new__(Work)
    work.group = group
    work.receives = receives
    work.operation = work.message = new NativeMessage()
    work.message.asynchronous = True
    return work
