# The methods of a group that are on the hot path. pgutils.Group adds the rest.

cdef class Group:
    """The native part of `pgutils.Group`."""

    cdef shared_ptr[NativeGroup] owner
    cdef NativeGroup* native
    cdef object concluding
    cdef object make_cuda_state  # gives, for this group, the object that answers `serve_cuda`
    cdef readonly int rank
    """This process's rank in the group."""
    cdef readonly int size
    """The number of ranks."""

    def __cinit__(
        self, str name, int rank, list hosts, SharedMemory mapping not None, connection,
        double timeout, bint oversubscribed, size_t oneshot_max, make_cuda_state
    ):
        cdef GroupOptions options
        options.name = to_text(name)
        options.rank = rank
        options.hosts = hosts
        options.mapping = mapping.native
        if connection is not None:
            options.transport = (<Transport?>connection.transport).native
            options.message_cost = connection.message_cost
        options.log.reset(new PythonLog(log))
        options.timeout = timeout
        options.oversubscribed = oversubscribed
        options.oneshot_max = oneshot_max
        with nogil:  # it takes a lock whose holder may be waiting for the GIL
            self.owner = make_group(options)
        self.native = self.owner.get()
        attach_cuda(self.native[0], <void*>self, serve_cuda)
        self.rank, self.size = rank, len(hosts)
        self.make_cuda_state = make_cuda_state
        self.concluding = threading.RLock()

    def __dealloc__(self):
        if self.native != NULL:
            attach_cuda(self.native[0], NULL, serve_cuda)
        with nogil:
            self.owner.reset()

    @property
    def timeout(self):
        """Seconds that a call may wait with no progress. It can be set, to `inf` too."""
        return self.native.timeout()

    @timeout.setter
    def timeout(self, seconds):
        self.native.set_timeout(_arguments.seconds(seconds))

    def allreduce(
        self, x, op="sum", *, out=None, algorithm=None, timeout=None, bint async_op=False
    ):
        """Reduces `x` over the ranks, in place or into `out`, and returns that buffer.

        A number or a list gives a new one. `algorithm` forces "oneshot", "twoshot" or "nccl".
        """
        return collective(
            self, Collective.AllReduce, x, out, timeout, async_op, op, None, None, None, None,
            algorithm
        )

    def allreduce_coalesced(self, buffers, op="sum", *, timeout=None, bint async_op=False):
        """Reduces each of `buffers` in place, as one call, and returns the list."""
        return reduce_coalesced(self, buffers, op, timeout, async_op)

    def allgather(self, x, *, dim=0, out=None, timeout=None, bint async_op=False):
        """Joins the ranks' equal parts along `dim`. Scalars give a vector."""
        return collective(self, Collective.AllGather, x, out, timeout, async_op, None, None, dim)

    def allgatherv(self, x, sizes=None, *, dim=0, out=None, timeout=None, bint async_op=False):
        """Joins parts whose lengths along `dim` differ, and returns `Gathered(data, sizes)`."""
        return collective(
            self, Collective.AllGatherV, x, out, timeout, async_op, None, None, dim, sizes
        )

    def reduce_scatter(
        self, x, op="sum", *, dim=0, sizes=None, out=None, timeout=None, bint async_op=False
    ):
        """Reduces `x` over the ranks, and returns this rank's part along `dim`."""
        return collective(
            self, Collective.ReduceScatter, x, out, timeout, async_op, op, None, dim, sizes
        )

    def alltoall(self, x, *, out=None, timeout=None, bint async_op=False):
        """Sends each rank an equal part along dim 0, and returns the parts received."""
        return collective(self, Collective.AllToAll, x, out, timeout, async_op)

    def alltoallv(
        self, x, send_sizes, recv_sizes=None, *, out=None, timeout=None, bint async_op=False
    ):
        """Sends rank r the next `send_sizes[r]` rows, and returns `Gathered(data, sizes)`."""
        return collective(
            self, Collective.AllToAllV, x, out, timeout, async_op, None, None, None, recv_sizes,
            send_sizes
        )

    def broadcast(self, x, root=0, *, timeout=None, bint async_op=False):
        """Overwrites `x` with the root's, and returns it. A number or a list gives a new one."""
        return collective(self, Collective.Broadcast, x, None, timeout, async_op, None, root)

    def reduce(self, x, op="sum", root=0, *, out=None, timeout=None, bint async_op=False):
        """As `allreduce` on the root. Elsewhere it changes nothing, and returns None."""
        return collective(self, Collective.Reduce, x, out, timeout, async_op, op, root)

    def gather(self, x, root=0, *, dim=0, out=None, timeout=None, bint async_op=False):
        """As `allgather` on the root. Elsewhere it returns None."""
        return collective(self, Collective.Gather, x, out, timeout, async_op, None, root, dim)

    def scatter(self, x, root=0, *, dim=0, out=None, timeout=None, bint async_op=False):
        """Returns this rank's equal part, along `dim`, of the root's `x`. The others pass None."""
        return collective(self, Collective.Scatter, x, out, timeout, async_op, None, root, dim)

    def barrier(self, *, timeout=None, bint async_op=False):
        """Returns once every rank has called it."""
        return collective(self, Collective.Barrier, None, None, timeout, async_op)

    def send(self, x, dst, tag=0, *, timeout=None, bint async_op=False):
        """Sends `x` to rank `dst`, and returns once `x` may be reused."""
        return send_message(self, x, False, dst, to_tag(tag), async_op, to_timeout(timeout))

    def recv(self, out=None, src=None, tag=0, *, timeout=None, bint async_op=False):
        """Returns `Message(data, source, tag)`. None means: allocate, any source, any tag."""
        return receive_message(
            self, out, False, src, kAnyTag if tag is None else to_tag(tag), async_op,
            to_timeout(timeout, True)
        )

    def allgather_object(self, obj, *, timeout=None, bint async_op=False):
        """Returns a list of each rank's object. They are pickled: ranks must trust each other."""
        return gather_objects(self, Collective.AllGatherObject, obj, 0, timeout, async_op)

    def gather_object(self, obj, root=0, *, timeout=None, bint async_op=False):
        """As `allgather_object` on the root. Elsewhere it returns None."""
        return gather_objects(self, Collective.GatherObject, obj, root, timeout, async_op)

    def broadcast_object(self, obj, root=0, *, timeout=None, bint async_op=False):
        """Returns the root's object."""
        return gather_objects(self, Collective.BroadcastObject, obj, root, timeout, async_op)

    def send_object(self, obj, dst, tag=0, *, timeout=None, bint async_op=False):
        """Sends a pickled object to rank `dst`."""
        return send_object(self, obj, dst, to_tag(tag), async_op, to_timeout(timeout))

    def recv_object(self, src=None, tag=0, *, timeout=None, bint async_op=False):
        """Returns `Message(object, source, tag)`. None means any source, or any tag."""
        return receive_object(
            self, src, kAnyTag if tag is None else to_tag(tag), async_op, to_timeout(timeout, True)
        )

    def synchronize(self):
        """Waits for queued calls, sends and GPU work, and raises an error that no wait has."""
        cdef int device = dispatcher_of(self.native[0]).device()
        cdef void* stream = NULL
        if device != kHost and torch is not None:
            stream = current_stream(device)
        try:
            with nogil:
                self.native.synchronize(check_signals, stream)
        finally:
            settle_ended()

    def abort(self, reason):
        """Breaks the group on all ranks: their calls raise `PeerError`. Any thread may call it."""
        cdef string text = to_text(reason)
        with nogil:
            self.native.abort(text)

    def _call(
        self, str name, x, out=None, *, op="sum", root=0, sizes=None, send_sizes=None,
        double timeout=-1, bint async_op=False, Aside aside=None
    ):
        """Any collective on buffers, with a deadline of its own."""
        return collective(
            self, <Collective><int>collective_numbers[name], x, out,
            timeout if timeout >= 0 else None, async_op, op, root, None, sizes, send_sizes, None,
            True, aside
        )

    def _allreduce_tp(self, x, algorithm=None, int transfer=0, tuple fusion=None):
        """The sum as a new tensor; with `(bias, residual, weight, scale, eps)`, (normed, inter)."""
        return allreduce_tp(self, x, algorithm, transfer, fusion)

    def _refuse(self, str name, error, bint async_op=False):
        """Takes this rank's place in a collective whose arguments it has rejected."""
        cdef Call local
        cdef Work work = new_call_work(self) if async_op else None
        cdef Call* call = &work.queued.call if async_op else &local
        call.what = <Collective><int>collective_numbers[name]
        call.interrupt = check_signals
        refuse_call(self, call, work, error)

    def _explain(self, collective, x):
        return explain_call(self, collective, x)

    def _add_shared(self, SharedMemory mapping not None):
        self.native.add_shared(mapping.native)

    def _check(self):
        """Raises if the group is broken or closed, or belongs to a parent process."""
        with nogil:
            self.native.health().check()

    def _close(self, str exit_error):
        cdef string text = to_text(exit_error)
        try:
            with nogil:
                self.native.close(text, check_signals)
        finally:
            settle_ended()
