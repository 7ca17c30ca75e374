# The out-of-place sum of pgutils.tp, with its epilogue.


cdef object operand(object x, str argument, const View* main, View* view):
    """A contiguous tensor on the input's device."""
    if not PyObject_TypeCheck(x, <PyTypeObject*>tensor_type):
        raise TypeError(f"{argument} must be a torch tensor, not {type(x).__name__}")
    describe(x, view)
    if main != NULL and view.device != main.device:
        raise ValueError(f"{argument} is on {x.device}: move it to the input's device")
    if not view.contiguous():
        x = x.detach().contiguous()
        describe(x, view)
    return x


cdef object row_operand(object x, str argument, const View* main, const void** data):
    cdef View view
    if x is None:
        return None
    x = operand(x, argument, main, &view)
    if view.dtype != main.dtype:
        raise TypeError(f"{argument} is {x.dtype}: convert it to {dtype_names[<int>main.dtype]}")
    cdef int64_t hidden = main.shape[main.ndim - 1]
    if <int64_t>view.count() != hidden or (view.ndim and view.shape[view.ndim - 1] != hidden):
        raise ValueError(
            f"{argument} has shape {tuple(x.shape)}: it must have the input's last length, {hidden}"
        )
    data[0] = view.data
    return x


cdef tuple describe_fusion(Call* call, object x, bias, residual, weight, scale, eps, normed=None):
    """Fills call.fusion. Returns the normed output, then what must stay alive."""
    cdef View view
    cdef View* main = &call.input
    if not fuses(main.dtype):
        raise TypeError(f"the fused call takes float32, float16 or bfloat16, not {x.dtype}")
    if main.ndim == 0 or main.shape[main.ndim - 1] == 0:
        raise ValueError(f"an input of shape {tuple(x.shape)} has no last dim to normalise over")
    if residual is None:
        raise ValueError("RESIDUAL_RMS_NORM needs a residual: set AllReduceParams.residual")
    residual = operand(residual, "residual", main, &view)
    if view.dtype != main.dtype:
        raise TypeError(f"residual is {residual.dtype}: convert it to {x.dtype}")
    if view.ndim != main.ndim or memcmp(view.shape, main.shape, main.ndim * sizeof(int64_t)):
        raise ValueError(
            f"residual has shape {tuple(residual.shape)}: it must be the input's, {tuple(x.shape)}"
        )
    call.fusion.residual = view.data
    bias = row_operand(bias, "bias", main, &call.fusion.bias)
    weight = row_operand(weight, "norm_weight", main, &call.fusion.weight)
    call.fusion.eps = eps
    if not call.fusion.eps >= 0:
        raise ValueError(f"eps={eps} is not valid: use a small number from 0 up")
    if scale is not None:
        scale = operand(scale, "scale", main, &view)
        if view.dtype != DType.Float32 or view.count() != 1:
            raise ValueError(
                f"scale is {scale.dtype} of shape {tuple(scale.shape)}: pass one float32 element"
            )
        call.fusion.scale = <float*>view.data
        normed = new_like(x, main, DType.Float8E4M3, &call.fusion.normed)
    elif normed is None:
        normed = new_like(x, main, main.dtype, &call.fusion.normed)
    else:
        describe_tensor(normed, &view)
        call.fusion.normed = view.data
    call.fusion.hidden = main.shape[main.ndim - 1]
    return normed, bias, residual, weight, scale


cdef object allreduce_tp(Group group, object x, object algorithm, int transfer, tuple fusion):
    cdef Call call
    call.what = Collective.AllReduce
    call.transfer = <Transfer>transfer
    call.interrupt = check_signals
    if torch is None:
        load_torch()
    try:
        call.algorithm = to_algorithm(algorithm)
        x = operand(x, "the input", NULL, &call.input)
        if fusion is not None:
            bias, residual, weight, scale, eps = fusion
            kept = describe_fusion(&call, x, bias, residual, weight, scale, eps)
        call.out.alias(call.input)
        out = new_like(x, &call.input, call.input.dtype, <void**>&call.out.data)
        if call.on_device():
            call.stream = current_stream(call.input.device)
    except Exception as error:
        refuse_call(group, &call, None, error)
        raise
    _event = profile("allreduce", &call.input, x, None)
    run_blocking(group.native[0], call, x, None)
    settle_ended()
    return out if fusion is None else (kept[0], out)
