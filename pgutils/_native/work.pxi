# Asynchronous calls.
#
# The core uses a Work's buffers until it is done, whether or not the caller keeps the Work. So each
# is referenced from its start until `settle_ended` finds it among those that have ended, which
# every call does on its way out.

cdef extern from "ended.h" namespace "pgcore::python":
    cdef cppclass Completions "pgcore::Completions":
        bint any()
        bint watch(Operation&) except +set_python_error
        int bell() except +set_python_error

    Completions ended "pgcore::python::g_ended"
    void list_when_ended(Operation&, object work)
    object take_ended()


cdef inline int settle_ended() except -1:
    return settle_each_ended() if ended.any() else 0


cdef int settle_each_ended() except -1:
    while ended.any():
        work = take_ended()
        if work is not None:
            (<Work>work).settle()
    return 0


# Those that failed while a send that cannot be cancelled read their input, as it still may.
cdef set kept_works = set()
cdef object listeners = _waiting.Listeners(lambda: ended.bell(), lambda: settle_ended())


@cython.final
cdef class Work:
    """An asynchronous call. It completes even if this object is dropped, and can be awaited."""

    cdef Group group
    cdef Operation* operation
    cdef QueuedCall* queued  # one of these two is the operation
    cdef NativeMessage* message
    cdef bint receives, concluded
    cdef object x, target, result
    cdef object error  # of what Python had to add to the call
    cdef list watchers
    # Of an object call: the Works of a message's parts, and how many are known to have ended.
    cdef list parts
    cdef Py_ssize_t parts_ended
    cdef Delivery delivery
    cdef Exchange exchange
    # Until it is settled:
    cdef object source, owner  # of the input's memory, and of the output's
    cdef Hold source_hold, owner_hold
    cdef object strided, stream  # the CUDA tensor that `owner` stands in for, and the call's stream

    def __init__(self):
        raise TypeError("a Work comes from a call with async_op=True")

    def __dealloc__(self):
        del self.operation

    cdef int hold(self, object x, object target, object source, object owner) except -1:
        self.x, self.target, self.source, self.owner = x, target, source, owner
        self.owner_hold.take(owner)
        if source is not owner:
            self.source_hold.take(source)
        self.keeper().offered = True
        return 0

    cdef Keeper* keeper(self) noexcept:
        return &self.queued.call.keeper if self.queued != NULL else &self.message.keeper

    cdef int stand_in_for(self, object strided) except -1:
        self.strided, self.stream = strided, torch.cuda.current_stream(strided.device)
        return 0

    cdef int submit(self) except -1:
        list_when_ended(self.operation[0], self)
        with nogil:
            self.group.native.submit(self.queued[0])
        return settle_ended()

    cdef int post(self) except -1:
        list_when_ended(self.operation[0], self)
        try:
            with nogil:
                if self.receives:
                    self.group.native.receive(self.message[0])
                else:
                    self.group.native.send(self.message[0])
        except BaseException:
            if not self.operation.done():  # it never started, so it will never be listed
                Py_DECREF(self)
            raise
        return settle_ended()

    cdef int settle(self) except -1:
        """Once the core is done: finishes what only torch can do, and lets go of the buffers."""
        try:
            if self.strided is not None or self.owner_hold.is_last_user():
                with self.group.concluding:  # another thread may be at it
                    self.deliver()
        except Exception as error:
            self.error = error
        finally:
            if self.keeper().needed:
                kept_works.add(self)
            else:
                self.source_hold.release()
                self.owner_hold.release()
                self.source = self.owner = self.strided = None
            if self.watchers is not None:
                watchers, self.watchers = self.watchers, None
                for watcher in watchers:
                    watcher()
        return 0

    cdef int deliver(self) except -1:
        """Moves a result that is not where the caller will look for it."""
        if self.operation.failed():
            return 0
        strided, self.strided = self.strided, None
        if strided is not None:
            with on_stream(self.stream):
                strided.detach().copy_(self.owner)
                if self.receives and not torch.cuda.is_current_stream_capturing():
                    self.stream.synchronize()  # its result is there for any stream
        elif self.owner_hold.is_last_user():
            self.rescue(&self.message.buffer if self.receives else &self.queued.call.out)
        return 0

    cdef int rescue(self, View* out) except -1:
        if out.present():
            self.target = copy_to_tensor(out)
            self.owner_hold.release()
            log.warning("a call's output was given other memory: only wait() has the result")
        return 0

    def is_completed(self):
        """Whether the call has ended, in success or failure. It never waits."""
        return self._pending() is None

    def wait(self, timeout=None):
        """Returns the call's result, or raises its error.

        If `timeout` seconds pass first it raises `TimeoutError`, and can be called again.
        """
        cdef double seconds = to_timeout(timeout, True)
        cdef double start = 0 if seconds < 0 else time.monotonic()
        if self.receives and self.owner is not None and self.message.buffer.on_device():
            self.message.waiting_stream = current_stream(self.message.buffer.device)
        try:
            with nogil:
                if self.queued != NULL:
                    self.group.native.wait(self.queued[0], seconds, check_signals)
                else:
                    self.group.native.wait(self.message[0], seconds, check_signals)
        finally:
            self.has_ended()
        self.post_parts()
        if self.error is not None:
            raise self.error
        if self.parts is not None:
            for part in self.parts:
                part.wait(None if seconds < 0 else max(start + seconds - time.monotonic(), 0))
        if not self.concluded:
            with self.group.concluding:  # the result's memory can be adopted only once
                if not self.concluded:
                    self.result = self.conclude()
                    self.concluded = True
        return self.result

    def cancel(self):
        """Withdraws a receive that has matched nothing, and says whether this was one.

        Its `wait` then raises `Error`. Any other call goes on unchanged.
        """
        return self.withdraw(False)

    def add_done_callback(self, fn):
        """Calls `fn(work)` once the call has ended: at once, or later on pgutils' thread."""
        if not callable(fn):
            raise TypeError(f"the callback must be callable, not {type(fn).__name__}")
        listeners.call_when_ended(self, fn)

    def __await__(self):
        return listeners.result_of(self).__await__()

    def _pending(self):
        """The Work that this one waits for now, which may be itself; None once it has ended."""
        if not self.has_ended():
            return self
        self.post_parts()
        while self.parts is not None and self.parts_ended < len(self.parts):
            part = self.parts[self.parts_ended]
            if not (<Work>part).operation.done():
                return part
            self.parts_ended += 1
        return None

    def _watch(self, watcher):
        """Has `watcher()` called when the core is done, by any thread. False if it is done."""
        if self.group.native.health().forked():
            self.group._check()
        if self.watchers is None:
            self.watchers = []
        if not ended.watch(self.operation[0]):
            return False
        self.watchers.append(watcher)
        if self.queued != NULL:
            self.group.native.hurry()
        return True

    def _unwatch(self, watcher):
        if self.watchers is not None and watcher in self.watchers:
            self.watchers.remove(watcher)

    def _patience(self):
        """The seconds after which a wait for this receive gives up, or None."""
        return self.message.timeout if self.receives and self.message.timeout < 1e9 else None

    def _expire(self):
        """As `cancel`, but the receive ends with a `TimeoutError`."""
        return self.withdraw(True)

    cdef int post_parts(self) except -1:
        """Once the core is done with an envelope that was received."""
        if not (self.receives and self.message.wants_object) or self.operation.failed():
            return 0
        if has_parts(self.message.buffer.data, self.message.buffer.shape[0]):
            with self.group.concluding:
                if self.delivery is None and self.error is None:
                    try:
                        with on_stream(self.stream):
                            self.delivery = take_delivery(self.group, self.message, self)
                    except Exception as error:
                        self.error = error
        return 0

    cdef bint has_ended(self) except -1:
        if not self.operation.done():
            return False
        settle_ended()
        self.settle()  # in case another thread has taken it from the list, and is not through
        return True

    cdef bint withdraw(self, bint expired) except -1:
        cdef bint withdrawn = False
        if self.receives:
            with nogil:
                withdrawn = self.group.native.withdraw(self.message[0], expired)
            settle_ended()
        return withdrawn

    cdef object conclude(self):
        if self.exchange is not None:
            return self.exchange.result()
        if self.queued != NULL:
            return conclude(self.group, &self.queued.call, self.x, self.target)
        if self.receives:
            return received(self.group, self.message, self.target, self.delivery)
        return None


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
