# The object calls: an envelope, then its parts. See shipments.pxi.
#
# A call that fails between the two breaks the group, like any other that is left halfway.

cdef extern from "blocking.h" namespace "pgcore::python":
    int run_with_sequel(NativeGroup&, Call&, const Sequel&) except -1

# Below these sizes, the copies through the pickle cost less than a call for the part.
cdef size_t APART = 16 << 10
cdef size_t APART_ACROSS_HOSTS = 128 << 10  # in a broadcast, whose steps wait for every host


cdef int abandon(Group group, object error) except -1:
    group.abort(f"{type(error).__name__} while it moved the tensors of an object: {error}")
    return 0


cdef object caller_stream():
    """The current CUDA stream, unless finding it would start CUDA."""
    if torch is not None and torch.cuda.is_initialized():
        return torch.cuda.current_stream()
    return None


cdef object on_stream(object stream):
    """A context that gives this thread the device and the stream of a call's own thread."""
    context = contextlib.ExitStack()
    if stream is not None:
        context.enter_context(torch.cuda.device(stream.device))
        context.enter_context(torch.cuda.stream(stream))
    return context


cdef list send_parts(Group group, Shipment shipment, object dst, bint async_op, double timeout):
    return [
        send_message(group, part, False, dst, shipment.tag, async_op, timeout)
        for part in shipment.parts if len(part)
    ]


cdef list receive_parts(Group group, Delivery delivery, int src, bint async_op, double timeout):
    timeout = max(timeout, group.native.timeout())  # a short one was to poll for the envelope
    delivery.make_room()
    return [
        receive_message(group, part, False, src, delivery.tag, async_op, timeout, delivery.on_host)
        for part in delivery.parts if len(part)
    ]


cdef object send_object(
    Group group, object obj, object dst, int64_t tag, bint async_op, double timeout=-1
):
    cdef Shipment shipment = new_shipment(obj, APART, async_op)
    cdef Work work = send_message(group, shipment.envelope, True, dst, tag, async_op, timeout)
    if not shipment.parts:
        return work
    try:
        sent = send_parts(group, shipment, dst, async_op, timeout)
    except BaseException as error:
        abandon(group, error)
        raise
    if async_op:
        work.parts = sent
    return work


cdef object received_object(Group group, NativeMessage* message, Delivery delivery):
    """`delivery` is None unless the parts have come already."""
    cdef int64_t size = message.buffer.shape[0]
    if not has_parts(message.buffer.data, size):
        return from_pickle(message.buffer.data, size)
    if delivery is None:
        delivery = take_delivery(group, message, None)
    return delivery.unpack()


cdef Delivery take_delivery(Group group, NativeMessage* message, Work work):
    """Receives the parts of this envelope; or posts their receives, and gives `work` those."""
    cdef Delivery delivery
    try:
        delivery = new_delivery(message.buffer.data, message.buffer.shape[0])
        posted = receive_parts(group, delivery, message.peer, work is not None, message.timeout)
    except BaseException as error:
        abandon(group, error)
        raise
    if work is not None:
        work.parts = posted
    return delivery


cdef object receive_object(Group group, object src, int64_t tag, bint async_op, double timeout):
    if not async_op:
        return receive_message(group, None, True, src, tag, False, timeout)
    cdef Work work = receive_message(group, None, True, src, tag, True, timeout)
    work.stream = caller_stream()
    # Somebody must post the receives of the parts while the caller is away, or their sender stalls.
    listeners.call_when_ended(work, id)
    return work


@cython.final
@cython.internal
cdef class Exchange:
    """An object collective. Its parts move by further calls, before the group's next."""

    cdef Group group
    cdef Call* call
    cdef Shipment shipment  # None on a rank that only receives
    cdef bint sends_parts
    cdef dict deliveries  # by rank
    cdef object obj, stream, error

    cdef int move_parts(self) except -1:
        cdef Call* call = self.call
        cdef const byte* envelope = call.out.data
        cdef Delivery delivery
        self.deliveries = {}
        if not has_result(call[0], self.group.rank):
            send_parts(self.group, self.shipment, call.root, False, call.timeout)
            return 0
        for rank in range(self.group.size):
            if has_parts(envelope, call.sizes.of[rank]):
                self.deliveries[rank] = new_delivery(envelope, call.sizes.of[rank])
            envelope += call.sizes.of[rank]
        on_device = call.what != Collective.GatherObject and self.stays_on_device()
        for rank, delivery in self.deliveries.items():
            if rank == self.group.rank:
                self.share(delivery, on_device)
            elif call.what == Collective.GatherObject:
                receive_parts(self.group, delivery, rank, False, call.timeout)
            else:
                delivery.make_room()
                for part, (_, _, from_gpu) in zip(delivery.parts, delivery.manifest):
                    self.fill(part, rank, from_gpu and not on_device)
        return 0

    cdef bint stays_on_device(self) except -1:
        """Whether there are CUDA parts, and on every rank the group works on the current GPU.

        An object does not choose the group's GPU: a rank may have none, or not have picked its own.
        """
        cdef Delivery delivery
        cdef int device = dispatcher_of(self.group.native[0]).device()
        for delivery in self.deliveries.values():
            if any([on_device for _, _, on_device in delivery.manifest]):
                ready = numpy.array([device != kHost and device == torch.cuda.current_device()])
                self.follow(Collective.AllReduce, ready, 0)
                return ready[0]
        return False

    cdef int share(self, Delivery delivery, bint on_device) except -1:
        """This rank's parts: to the others, and as a copy into its own result."""
        cdef View source, copy
        if self.call.what != Collective.GatherObject:
            for part, (_, _, from_gpu) in zip(self.shipment.parts, delivery.manifest):
                if from_gpu:
                    part = part.cuda() if on_device else part.cpu()
                self.follow(Collective.Broadcast, part, self.group.rank)
        if self.call.what != Collective.BroadcastObject:
            delivery.make_room()
            for part, own in zip(self.shipment.parts, delivery.parts):
                describe(part, &source)
                describe(own, &copy)
                if source.on_device():
                    own.copy_(part)
                else:
                    pack(source, copy.data)
        return 0

    cdef int fill(self, object part, int root, bint through_host) except -1:
        if not (through_host and part.is_cuda):
            return self.follow(Collective.Broadcast, part, root)
        staged = torch.empty_like(part, device="cpu")
        self.follow(Collective.Broadcast, staged, root)
        part.copy_(staged)
        return 0

    cdef int follow(self, Collective what, object x, int root) except -1:
        """A broadcast, or the minimum, in place, as a further step of this call."""
        cdef Call step
        step.what, step.root, step.follows = what, root, True
        if reduces(what):
            step.op = to_op("min")
        step.timeout, step.interrupt = self.call.timeout, check_signals
        describe(x, &step.input)
        step.out.alias(step.input)
        if step.on_device():
            step.stream = current_stream(step.input.device)
        return run_blocking(self.group.native[0], step, x, x) if len(x) else 0

    cdef object result(self):
        cdef Call* call = self.call
        cdef const byte* envelope = call.out.data
        cdef int64_t size
        cdef int rank
        self.shipment = None
        if self.error is not None:
            raise self.error
        if not has_result(call[0], self.group.rank):
            return None
        if call.what == Collective.BroadcastObject:
            if call.root == self.group.rank:
                return self.obj
            return self.unpack(call.root, envelope, call.out.shape[0])
        objects = []
        for rank in range(self.group.size):
            size = call.sizes.of[rank]
            objects.append(self.unpack(rank, envelope, size))
            envelope += size
        return objects

    cdef object unpack(self, int rank, const byte* envelope, int64_t size):
        if has_parts(envelope, size):
            return (<Delivery>self.deliveries[rank]).unpack()
        return from_pickle(envelope, size)


cdef void after_envelopes(void* exchange) noexcept nogil:
    """Runs on the thread that ran the call. It takes the GIL only if there are parts."""
    cdef const Call* call = (<Exchange>exchange).call
    cdef const byte* envelope = call.out.data
    cdef bint any_parts = (<Exchange>exchange).sends_parts
    cdef size_t rank
    for rank in range(call.sizes.of.size() if envelope != NULL else 0):
        any_parts |= has_parts(envelope, call.sizes.of[rank])
        envelope += call.sizes.of[rank]
    if any_parts:
        move_parts(exchange)


cdef void move_parts(void* pointer) noexcept with gil:
    cdef Exchange exchange = <Exchange>pointer
    try:
        with on_stream(exchange.stream):
            exchange.move_parts()
    except BaseException as error:
        exchange.error = error
        abandon(exchange.group, error)
    exchange.shipment = None


cdef object gather_objects(
    Group group, Collective what, object obj, object root, object timeout=None, bint async_op=False
):
    """Each rank's object; for a broadcast, only the root's."""
    cdef Call local
    cdef Work work = new_call_work(group) if async_op else None
    cdef Call* call = &work.queued.call if async_op else &local
    cdef Exchange exchange = Exchange.__new__(Exchange)
    cdef Sequel sequel = Sequel(after_envelopes, <void*>exchange)
    cdef bytes envelope = b""
    exchange.group, exchange.call = group, call
    call.what = what
    call.interrupt = check_signals
    try:
        call.timeout = to_timeout(timeout)
        call.root = to_integer(root, "root")
        if what != Collective.BroadcastObject or call.root == group.rank:
            exchange.shipment = new_shipment(obj, least_apart(what, group), async_op)
            exchange.sends_parts = len(exchange.shipment.parts) > 0
            envelope = exchange.shipment.envelope
            if what == Collective.BroadcastObject:
                exchange.obj = obj
        describe_pickle(envelope, &call.input)
    except Exception as error:
        refuse_call(group, call, work, error)
        raise
    _event = profile(name(what), &call.input, None, work)
    if async_op:
        exchange.stream = caller_stream()
        work.exchange, work.source, work.queued.sequel = exchange, envelope, sequel
        work.submit()
        return work
    run_with_sequel(group.native[0], local, sequel)
    settle_ended()
    return exchange.result()


cdef inline size_t least_apart(Collective what, Group group) noexcept:
    if what == Collective.GatherObject or group.native.topology().host_count() == 1:
        return APART
    # The envelopes of an all-gather move at once, but each rank's parts in turn.
    return APART_ACROSS_HOSTS * (1 if what == Collective.BroadcastObject else group.size)
