# One send or receive, from its Python arguments to its Python result.

cdef extern from "blocking.h" namespace "pgcore::python":
    int run_message(NativeGroup&, NativeMessage&, bint receives, object owner) except -1


cdef inline int64_t to_tag(object tag) except -1:
    if tag is ZERO:
        return 0
    cdef int64_t number = to_integer(tag, "tag")
    if number < 0:
        raise ValueError(f"tag={number} is negative: use 0 to 2**63 - 1, or None to receive any")
    return number


cdef inline int64_t to_source(object src) except? -1:
    if src is None:
        return kAnySource
    cdef int64_t number = to_integer(src, "src")
    if number < 0:
        raise ValueError(f"src={number} is not a rank: use None to receive from any")
    return number


cdef object send_message(
    Group group, object x, bint is_envelope, object dst, int64_t tag, bint async_op,
    double timeout=-1
):
    cdef NativeMessage local
    cdef Work work = new_message_work(group, False) if async_op else None
    cdef NativeMessage* message = work.message if async_op else &local
    message.peer = to_integer(dst, "dst")
    message.tag = tag
    message.timeout = timeout
    message.interrupt = check_signals
    if is_envelope:
        source = x
        describe_pickle(source, &message.buffer)
    else:
        source = describe(x, &message.buffer)
        if message.buffer.on_device():
            source = source.detach().contiguous()
            describe_tensor(source, &message.buffer)
            message.stream = current_stream(message.buffer.device)
    _event = profile("send", &message.buffer, source, work)
    if async_op:
        work.hold(None, None, source, None)
        work.post()
    else:
        local.keeper.offered = True
        run_message(group.native[0], local, False, source)
        settle_ended()
    return work


cdef object received(Group group, NativeMessage* message, object out, Delivery delivery):
    if message.wants_object:
        out = received_object(group, message, delivery)
    elif message.parcel:
        out = fetch_parcel(group, message)
    elif out is None:
        out = adopt(&message.buffer, &message.heap, False)
    return named_tuple(Message, (out, message.peer, message.tag))


cdef object receive_message(
    Group group, object out, bint pickled, object src, int64_t tag, bint async_op,
    double timeout=-1, size_t batch_bytes=0
):
    cdef NativeMessage local
    cdef Work work = new_message_work(group, True) if async_op else None
    cdef NativeMessage* message = work.message if async_op else &local
    message.peer = to_source(src)
    message.tag = tag
    message.wants_object = pickled
    message.batch_bytes = batch_bytes
    message.keeps_parcel = True
    message.timeout = timeout
    message.interrupt = check_signals
    strided = None
    owner = describe_output(out, &message.buffer)
    if message.buffer.on_device():
        message.stream = current_stream(message.buffer.device)
        if not message.buffer.contiguous():
            check_writable(message.buffer)
            strided, owner = owner, owner.new_empty(owner.shape)
            describe_tensor(owner, &message.buffer)
    _event = profile("recv", &message.buffer, owner, work)
    if async_op:
        work.hold(None, out, None, owner)
        if strided is not None:
            work.stand_in_for(strided)
        work.post()
        return work
    run_message(group.native[0], local, True, owner)
    settle_ended()
    if strided is not None:
        strided.detach().copy_(owner)
    return received(group, message, out, None)
