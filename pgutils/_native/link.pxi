# Handing the core a transport to other hosts, and looking at its link.

cdef extern from "transports/mpi.h" namespace "pgcore":
    cdef struct MpiAbi:
        string module
        size_t handle_bytes, status_bytes, source_offset, eager
        int any_source
        uintptr_t byte

    shared_ptr[NativeTransport] native_mpi_transport "pgcore::mpi_transport"(
        const MpiAbi&, uintptr_t comm
    ) except +set_python_error

cdef extern from "transports/gloo.h" namespace "pgcore":
    cdef enum class Channel:
        pass

    int native_gloo_tag "pgcore::gloo_tag"(Channel, int rank, int peer, int interfaces)
    shared_ptr[NativeTransport] native_gloo_transport "pgcore::gloo_transport"(
        object backend, int rank, int interfaces
    ) except +set_python_error

cdef extern from "transports/relay.h" namespace "pgcore" nogil:
    cdef cppclass Order "pgcore::Relay::Order":
        uintptr_t number
        int peer, channel
        size_t room
        string data

    cdef cppclass NativeRelay "pgcore::Relay"(NativeTransport):
        NativeRelay(bint any_peer, size_t eager)
        vector[Order] take(double seconds)
        void wake()
        void finish(uintptr_t number, int peer, const char* data, size_t bytes, string failure)

cdef extern from "sync/waiter.h":
    double native_nap "pgcore::Waiter::nap"(double idle)


cdef class Transport:
    """Private connections among a group's ranks, as the core uses them."""

    cdef shared_ptr[NativeTransport] native


cdef object transport_or_none(shared_ptr[NativeTransport] native):
    if native.get() == NULL:
        return None
    cdef Transport transport = Transport()
    transport.native = native
    return transport


def mpi_transport(dict abi, uintptr_t comm):
    """None if the core cannot call this MPI. `abi` has the fields of `MpiAbi`."""
    return transport_or_none(native_mpi_transport(<MpiAbi>abi, comm))


def gloo_transport(backend, int rank, int interfaces):
    """None if the core cannot call this torch's gloo."""
    return transport_or_none(native_gloo_transport(backend, rank, interfaces))


def gloo_tag(int channel, int rank, int peer, int interfaces):
    return native_gloo_tag(<Channel>channel, rank, peer, interfaces)


def nap_seconds(double idle):
    """How long to sleep between polls, after that long with nothing to show."""
    return native_nap(idle)


@cython.final
cdef class Relay(Transport):
    """A transport whose requests a Python thread carries out."""

    cdef shared_ptr[NativeRelay] relay

    def __cinit__(self, bint any_peer, size_t eager):
        self.relay.reset(new NativeRelay(any_peer, eager))
        self.native = static_pointer_cast[NativeTransport, NativeRelay](self.relay)

    def take(self, double seconds):
        """(number, peer, channel, receives, memory) for each new request. Any peer is -1."""
        cdef vector[Order] orders
        with nogil:
            orders = self.relay.get().take(seconds)
        return [
            (order.number, order.peer, order.channel, order.room != 0,
             numpy.empty(order.room, "u1") if order.room
             else numpy.frombuffer(bytearray(order.data), "u1"))
            for order in orders
        ]

    def wake(self):
        """Ends a wait in `take`."""
        self.relay.get().wake()

    def finish(self, uintptr_t number, int peer, const unsigned char[::1] data, str failure=""):
        """`data` is what a receive got."""
        cdef const char* start = <const char*>&data[0] if data.shape[0] else NULL
        self.relay.get().finish(number, peer, start, data.shape[0], to_text(failure))


@cython.final
cdef class Link:
    """A group's link to other hosts."""

    cdef Group group

    def __cinit__(self, Group group not None):
        self.group = group

    @property
    def drained(self):
        """Whether the group has closed, with nothing on its way to or from this rank."""
        return self.group.native.link().drained()

    @property
    def traffic(self):
        """The transfers that this rank has sent for collectives, and their bytes."""
        return self.group.native.link().traffic()

    def send_raw(self, int rank, string frame):
        with nogil:
            self.group.native.link().send_raw(rank, frame)
