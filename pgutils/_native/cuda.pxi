# The core's CUDA routes, for the package that sets them up.

CUDA_LIMITS = {
    "peers": kMaxPeers,
    "workers": kMaxWorkers,
    "workspace_bytes": kWorkspaceBytes,
    "staging_offset": kStagingOffset,
    "staging_bytes": kStagingBytes,
    "status_bytes": sizeof(Status),
    "mnnvl_stages": kMnnvlStages,
    "sentinel": kSentinel,
}


cdef MnnvlBuffer to_mnnvl(tuple described) except *:
    cdef MnnvlBuffer buffer
    cdef uintptr_t base, multicast, state
    base, buffer.peers.stride, multicast, state, buffer.half_bytes, buffer.number = described
    buffer.peers.base = <char*>base
    buffer.multicast = <char*>multicast
    buffer.state = <unsigned*>state
    return buffer


def gpu_becomes_idle(int device, double seconds):
    cdef bint idle
    with nogil:
        idle = becomes_idle(device, seconds)
    return idle


@cython.final
cdef class CudaDispatcher:
    """What set-up tells the core. Addresses are integers."""

    cdef Group group
    cdef NativeDispatcher* native

    def __cinit__(self, Group group not None):
        self.group = group
        self.native = dispatcher_of(group.native[0])

    def configure(
        self, int device, int multiprocessors, bint dependent_launch, uintptr_t base,
        size_t stride, uintptr_t status
    ):
        cdef Hardware hardware
        hardware.device = device
        hardware.multiprocessors = multiprocessors
        hardware.dependent_launch = dependent_launch
        hardware.workspace.base = <char*>base
        hardware.workspace.stride = stride
        hardware.status = <Status*>status
        with nogil:
            self.native.configure(hardware)

    def settle(
        self, str no_kernels, str no_nccl, str reach, bint local_kernels, bint reproducible,
        size_t oneshot_max, size_t fused_oneshot_max, size_t nccl_min
    ):
        cdef Settings settings
        settings.no_kernels = to_text(no_kernels)
        settings.no_nccl = to_text(no_nccl)
        settings.reach = to_text(reach)
        settings.local_kernels = local_kernels
        settings.reproducible = reproducible
        settings.oneshot_max = oneshot_max
        settings.fused_oneshot_max = fused_oneshot_max
        settings.nccl_min = nccl_min
        self.native.settle(settings)

    def load(self, dtype, op, bint fused, uintptr_t module):
        cdef Variant which
        if dtype is not None:
            which.reduces = True
            which.dtype = <DType><int>dtype_numbers[dtype]
            which.op = to_op(op)
        which.fused = fused
        with nogil:
            self.native.launcher().load(which, <CudaModule>module)

    def carry_by_kernels(self, uintptr_t module, outboxes):
        """Lets messages go from GPU to GPU, from `settle` on. The caller keeps `outboxes` alive."""
        carry_by_kernels(self.native[0], <CudaModule>module, <void*>outboxes, map_outbox)

    def carry_by_nccl(self):
        """The same, where peer memory does not reach."""
        with nogil:
            self.native.carry_by_nccl()

    def lines(self):
        cdef NcclLines left = NcclLines.__new__(NcclLines)
        left.lines = self.native.lines()
        return None if left.lines.empty() else left

    def parcels(self):
        """How many sends have stayed on the GPU, outside graphs."""
        return self.native.post().parcels()

    def allow_skipping(self):
        """Lets calls that are made aside skip their meeting. All ranks say so before any call."""
        self.native.allow_skipping()

    def watch_nccl(self, NcclCommunicator own):
        """Takes the communicator to abort if the group breaks; or None, for torch's."""
        cdef shared_ptr[Communicator] communicator
        if own is not None:
            communicator = own.native
        self.native.watch_nccl(communicator)

    def add_user_buffer(self, uintptr_t address, size_t nbytes, list address_at):
        cdef UserBuffer buffer
        buffer.data = <byte*>address
        buffer.bytes = nbytes
        buffer.address_at = address_at
        self.native.launcher().add_user_buffer(buffer)

    def remove_user_buffer(self, uintptr_t address):
        self.native.launcher().remove_user_buffer(<byte*>address)

    def set_mnnvl(self, tuple buffer):
        self.native.set_mnnvl(to_mnnvl(buffer))

    def graph_counter(self):
        """The address of an int that counts the live graphs with this group's calls, or 0."""
        return <uintptr_t>self.native.graphs()

    def mnnvl_allreduce(self, x, out, tuple buffer, bint dependent_launch, tuple fusion=None):
        """Without `out`, sums stay in the buffer. `fusion` is (residual, weight, eps, normed)."""
        cdef Call call
        cdef MnnvlBuffer mnnvl = to_mnnvl(buffer)
        call.what = Collective.AllReduce
        call.transfer = Transfer.Mnnvl
        call.interrupt = check_signals
        mnnvl.collect = out is not None
        mnnvl.dependent_launch = dependent_launch
        use_mnnvl(call, &mnnvl)
        if torch is None:
            load_torch()
        try:
            x = operand(x, "the input", NULL, &call.input)
            describe_tensor(x if out is None else out, &call.out)
            if fusion is not None:
                residual, weight, eps, normed = fusion
                _kept = describe_fusion(&call, x, None, residual, weight, None, eps, normed)
            call.stream = current_stream(call.input.device)
        except Exception as error:
            refuse_call(self.group, &call, None, error)
            raise
        _event = profile("allreduce", &call.input, x, None)
        run_blocking(self.group.native[0], call)
        settle_ended()


cdef int map_outbox(
    void* outboxes, int make, int peer, unsigned number, size_t nbytes, uintptr_t* address
) except -1:
    if make:
        address[0] = (<object>outboxes).make(peer, number, nbytes)
    else:
        address[0] = (<object>outboxes).open(peer, number)
    return 0


cdef object new_on_device(View* view, int device):
    """A tensor of the view's shape and dtype, which then describes it."""
    if torch is None:
        load_torch()
    dtype = getattr(torch, dtype_name(view.dtype).decode())
    tensor = torch.empty(shape_of(view), dtype=dtype, device=torch.device("cuda", device))
    describe_tensor(tensor, view)
    return tensor


cdef object fetch_parcel(Group group, NativeMessage* message):
    """The data of a receive without `out`, which has waited on its sender's GPU."""
    cdef NativeDispatcher* gpu = dispatcher_of(group.native[0])
    message.buffer = arrived_in(message[0])
    tensor = new_on_device(&message.buffer, gpu.device())
    message.stream = current_stream(gpu.device())
    with nogil:
        deliver_parcel(gpu[0], message[0])
    return tensor.cuda()


cdef tuple describe_for_nccl(Group group, const Call* call):
    """The fields of `nccl.Call`."""
    cdef const View* view = &call.input if call.input.present() else &call.out
    cdef Traffic* traffic
    rows, sent, received = 1, [], []
    if not works_in_place(call.what):
        traffic = new Traffic(call[0], group.rank, group.size)
        try:
            rows = traffic.rows.count
            sent = [traffic.sent_to(rank) * traffic.rows.step for rank in range(group.size)]
            received = [
                traffic.received_from(rank) * traffic.rows.step for rank in range(group.size)
            ]
        finally:
            del traffic
    return (
        name(call.what).decode(), name(call.op).decode(), dtype_name(view.dtype).decode(),
        call.root, rows, sent, received,
        <uintptr_t>call.input.data, call.input.bytes() if call.input.present() else 0,
        <uintptr_t>call.out.data, call.out.bytes() if call.out.present() else 0,
        <uintptr_t>call.stream,
    )


cdef int serve_cuda(void* owner, Request request, const Call* call) except -1:
    """Answers a request of the core, on the thread of the call that needs it."""
    cdef Group group = <Group>owner
    cdef const Fusion* fusion = &call.fusion
    cdef Variant which = variant(call[0])
    if request == Request.Allocate:
        (<list>made_for(call[0])).append(new_on_device(<View*>&call.out, call.out.device))
        (<Call*>call).stream = current_stream(call.out.device)
        return 0
    state = group.make_cuda_state(group)
    dtype = dtype_name(which.dtype).decode() if which.reduces else None
    op = name(which.op).decode()
    if request == Request.SetUp:
        state.set_up(call.input.device if call.input.on_device() else call.out.device)
    elif request == Request.Load:
        state.load(dtype, op, which.fused)
    elif request == Request.Mnnvl:
        state.make_own_mnnvl()
    elif request == Request.StartNccl:
        state.start_nccl()
    elif request == Request.Nccl:
        state.run_nccl(describe_for_nccl(group, call), None)
    elif request == Request.Fold:
        state.run_nccl(describe_for_nccl(group, call), (dtype, op))
    else:
        state.run_epilogue(
            call.input.device, <uintptr_t>call.stream, dtype, call.input.count() // fusion.hidden,
            fusion.hidden, <uintptr_t>call.out.data, <uintptr_t>fusion.bias,
            <uintptr_t>fusion.residual, <uintptr_t>fusion.weight, <uintptr_t>fusion.scale,
            <uintptr_t>fusion.normed, fusion.eps,
        )
    return 0
