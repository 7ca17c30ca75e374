# One collective, from its Python arguments to its Python result.

cdef tuple place_on_device(Group group, Call* call, object source, object target):
    """Gives a CUDA call contiguous tensors, and an `out` if its shape is known.

    Returns the input, the output, and the strided tensor that the output stands in for.
    """
    cdef View shape
    cdef const Topology* topology = &group.native.topology()
    strided = None
    call.stream = current_stream(call.input.device if call.input.on_device() else call.out.device)
    if (
        call.out.present() and call.out.contiguous()
        and (not call.input.present() or call.input.contiguous())
    ):
        return source, target, strided
    check_call(call[0], topology[0])
    if not call.input.contiguous():
        same = target is source
        source = source.detach().contiguous()
        describe_tensor(source, &call.input)
        if same and call.out.present():
            call.out.alias(call.input)
            return source, source, target
    if call.out.on_device() and not call.out.contiguous():
        strided, target = target, target.new_empty(target.shape)
        describe_tensor(target, &call.out)
    elif not call.out.present() and has_result(call[0], topology.rank):
        if not learns_shape(call[0]):
            result_shape(call[0], topology[0], shape)
            target = source.new_empty(shape_of(&shape))
            describe_tensor(target, &call.out)
    return source, target, strided


cdef object conclude(Group group, Call* call, object x, object target):
    """The result of a call that has run. `target` is the output that Python already has."""
    if not has_result(call[0], group.rank):
        return None
    if call.result.data() != NULL:
        target = adopt(&call.out, &call.result, call.input.present())
    elif call.input.kind == Kind.Value and call.out.kind == Kind.Value:
        return target[()] if isinstance(x, numpy.generic) else target.tolist()
    if is_ragged(call.what):
        return gathered(call, target)
    return target


cdef int refuse_call(Group group, Call* call, Work work, object error) except -1:
    """Shows the peers that this rank rejects the call, so that they raise too."""
    refuse(call[0], to_text(error))
    if work is None:
        run_blocking(group.native[0], call[0])
    else:
        work.submit()
    return 0


cdef object collective(
    Group group, Collective what, object x, object out, object timeout, bint async_op,
    object op=None, object root=None, object dim=None, object sizes=None, object send_sizes=None,
    object algorithm=None, bint allow_zero=False, Aside aside=None
):
    cdef Call local
    cdef Work work = new_call_work(group) if async_op else None
    cdef Call* call = &work.queued.call if async_op else &local
    cdef bint may_find_gpu
    call.what = what
    call.interrupt = check_signals
    source = target = owner = strided = made = None
    try:
        if timeout is not None:
            call.timeout = to_timeout(timeout, allow_zero)
        if op is not SUM and reduces(what):
            call.op = to_op(op)
        if root is not ZERO and has_root(what):
            call.root = to_integer(root, "root")
        if dim is not None and dim is not ZERO:
            call.dim = to_integer(dim, "dim")
        if algorithm is not None:
            call.algorithm = to_algorithm(algorithm)
        if sizes is not None:
            to_sizes(sizes, &call.sizes, "sizes" if what != Collective.AllToAllV else "recv_sizes")
        if what == Collective.AllToAllV:
            to_sizes(send_sizes, &call.send_sizes, "send_sizes")
        source = describe(x, &call.input)
        if out is not None:
            owner = describe_output(out, &call.out)
            target = out
        elif works_in_place(what):
            call.out.alias(call.input)
            owner = source
            target = x
            if call.input.kind == Kind.Value:
                target = source
                if call.input.ndim > 1:
                    _arguments.warn_of_buffers_in(x, name(what).decode())
        if call.on_device():
            source, owner, strided = place_on_device(group, call, source, owner)
            if aside is not None:
                call.aside, call.stream = True, <void*>aside.stream
            if target is None:
                target = owner
        # A queued call cannot use the caller's stream, so only a blocking one may find a GPU later.
        may_find_gpu = what == Collective.Scatter and x is None and not async_op
        if target is None and (call.on_device() or may_find_gpu):
            made = []
            keep_made_in(call[0], <void*>made)
    except Exception as error:
        refuse_call(group, call, work, error)
        raise
    _event = profile(name(what), &call.input if call.input.present() else &call.out, source, work)
    if async_op:
        work.hold(x, target, source, owner)
        if strided is not None:
            work.stand_in_for(strided)
        work.submit()
        if made:
            work.target = made[0]
        return work
    local.keeper.offered = True
    run_blocking(group.native[0], local, source, owner)
    if made:
        target = made[0]
    settle_ended()
    if strided is not None:
        strided.detach().copy_(owner)
    return conclude(group, call, x, target)


cdef str explain_call(Group group, object collective, object x):
    cdef Call call
    cdef string text
    cdef object number = collective_numbers.get(_arguments.collective_name(collective))
    if number is None or is_internal(<Collective><int>number):
        known = ", ".join(COLLECTIVES)
        raise ValueError(f"collective={collective!r} is not known: use one of {known}")
    call.what = <Collective><int>number
    if takes_buffer(call.what):
        if x is None and call.what != Collective.Scatter:
            raise TypeError(f"the route of {collective} depends on its buffer: pass one, not None")
        describe(x, &call.input)
    with nogil:
        text = group.native.explain(call)
    return text.decode(errors="replace")
