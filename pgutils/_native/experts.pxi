# The calls of pgutils.ep, which has checked their tensors and made them contiguous.

cdef extern from "cuda/expert_launch.h" namespace "pgkernel" nogil:
    const size_t kMaxKernelExperts, kMaxKernelIds, kMaxLaunchTensors
    const size_t kSerial, kMostTokens, kAlign, kPlanWords
    const int64_t kBadId "pgkernel::ExpertFault::kBadId"
    const int64_t kTooManyTokens "pgkernel::ExpertFault::kTooManyTokens"
    const int64_t kTooManyRows "pgkernel::ExpertFault::kTooManyRows"
    const int64_t kOtherRoute "pgkernel::ExpertFault::kOtherRoute"

    cdef struct ExpertFault:
        long long rank, value, limit, kind

    cdef cppclass ExpertSplit:
        unsigned experts, ranks
        unsigned first(unsigned rank)

    cdef struct ExpertPlan:
        int* head
        int* places
        unsigned local, slots, tokens

    cdef struct RowTensor:
        char* source "in"
        char* out
        size_t row_bytes

cdef extern from "cuda/expert_launch.h" namespace "pgcore" nogil:
    const int64_t kUnbounded, kMostExperts, kMostRows

    cdef cppclass ExpertCall:
        string text
        ExpertPlan plan
        const long long* ids
        long long* counts
        long long* offsets
        int64_t experts, max_tokens, capacity, align
        vector[RowTensor] tensors
        DType dtype
        const void* weights

    void use_experts(Call&, ExpertCall&) except +set_python_error

    cdef cppclass ExpertLaunch "pgcore::cuda::ExpertLaunch":
        void prepare(Call&, CudaFunction, unsigned max_blocks, unsigned ranks)

cdef extern from "experts.h" namespace "pgcore::python" nogil:
    const Collective kRoute "pgcore::Collective::Route"
    const Collective kDispatch "pgcore::Collective::Dispatch"
    const Collective kCombine "pgcore::Collective::Combine"

    ExpertFault* watch_for_faults(NativeGroup&, Status* spare) except +set_python_error
    void raise_fault(NativeGroup&, const ExpertFault&) except +set_python_error

cdef extern from "experts.h" namespace "pgcore::python":
    int run_holding(NativeGroup&, Call&, list inputs) except -1

EXPERT_LIMITS = {
    "experts": kMostExperts,
    "rows": kMostRows,
    "kernel_experts": kMaxKernelExperts,
    "kernel_ids": kMaxKernelIds,
    "launch_tensors": kMaxLaunchTensors,
    # The head of a plan.
    "serial": kSerial,
    "most_tokens": kMostTokens,
    "align": kAlign,
    "plan_words": kPlanWords,
    # The kinds of fault.
    "bad_id": kBadId,
    "too_many_rows": kTooManyRows,
    "other_route": kOtherRoute,
}


cdef void* address_of(object tensor) except? NULL:
    cdef View view
    describe(tensor, &view)
    return view.data


cdef int describe_plan(ExpertCall* asked, object head, object places) except -1:
    cdef View view
    describe(head, &view)
    asked.plan.head = <int*>view.data
    asked.plan.local = (view.shape[0] - kPlanWords) // 2
    if places is not None:
        describe(places, &view)
        asked.plan.places = <int*>view.data
        asked.max_tokens, asked.plan.slots = view.shape[0], view.shape[2]
    return 0


cdef int run_experts(
    Group group, Call* call, ExpertCall* asked, str text, list inputs, uintptr_t kernel
) except -1:
    """`kernel` is a CUDA function, or 0 on the host."""
    cdef ExpertLaunch launch
    cdef unsigned blocks
    asked.text = to_text(text)
    call.interrupt = check_signals
    use_experts(call[0], asked[0])
    if kernel:
        blocks = dispatcher_of(group.native[0]).launcher().max_blocks()
        launch.prepare(call[0], <CudaFunction>kernel, blocks, group.size)
        call.stream = current_stream(call.input.device)
    _event = profile(name(call.what), &call.input, inputs[0], None)
    run_holding(group.native[0], call[0], inputs)
    return settle_ended()


def expert_route(
    Group group not None, str text, ids, head, places, counts, offsets, tuple options,
    uintptr_t kernel=0
):
    """Fills the plan, and returns its places: on the host, those are made here.

    `options` are the number of experts, max_tokens, the capacity and align.
    """
    cdef Call call
    cdef ExpertCall asked
    call.what = kRoute
    describe(ids, &call.input)
    describe_plan(&asked, head, places)
    asked.ids = <long long*>call.input.data
    asked.plan.tokens, asked.plan.slots = call.input.shape[0], call.input.shape[1]
    asked.counts = <long long*>address_of(counts)
    asked.offsets = <long long*>address_of(offsets)
    asked.experts, max_tokens, capacity, asked.align = options
    if max_tokens is not None:
        asked.max_tokens, asked.capacity = max_tokens, capacity
    run_experts(group, &call, &asked, text, [ids], kernel)
    return adopt_tensor(&call.out, &call.result) if places is None else places


def expert_move(
    Group group not None, str text, bint combines, head, places, size_t tokens, list pairs,
    weights, uintptr_t kernel=0
):
    """Dispatches or combines each pair's first tensor into its second.

    With no pairs, the ranks only agree on the text and on the route.
    """
    cdef Call call
    cdef ExpertCall asked
    cdef RowTensor tensor
    cdef View view
    cdef int d
    call.what = kCombine if combines else kDispatch
    describe_plan(&asked, head, places)
    asked.plan.tokens = tokens
    for source, target in pairs:
        describe(source, &view)
        if asked.tensors.empty():
            call.input.alias(view)
            asked.dtype = view.dtype
        tensor.source, tensor.out = <char*>view.data, <char*>address_of(target)
        tensor.row_bytes = itemsize(view.dtype)
        for d in range(1, view.ndim):
            tensor.row_bytes *= view.shape[d]
        asked.tensors.push_back(tensor)
    asked.weights = address_of(weights)
    run_experts(group, &call, &asked, text, [*[pair[0] for pair in pairs], weights], kernel)


def expert_range(unsigned experts, unsigned size, unsigned rank):
    """The experts of that rank."""
    cdef ExpertSplit split
    split.experts, split.ranks = experts, size
    return range(split.first(rank), split.first(rank + 1))


def expert_fault_address(Group group not None, uintptr_t spare_status):
    """Where a GPU writes an ExpertFault. Call it once, after the group's CUDA set-up."""
    return <uintptr_t>watch_for_faults(group.native[0], <Status*>spare_status)


def fail_with_too_many_tokens(Group group not None, long long tokens, long long max_tokens):
    """Breaks the group, as a kernel's fault does, and raises the error."""
    cdef ExpertFault fault = ExpertFault(group.rank, tokens, max_tokens, kTooManyTokens)
    with nogil:
        raise_fault(group.native[0], fault)
