// The work of a C++ caller's collective, and how one starts.
#pragma once

#include "call/rules.h"
#include "capi/arguments.h"
#include "capi/work.h"

namespace pgcore::capi {

struct CallWork : api::Work {
  Operation& operation() final { return queued; }
  void wait(double timeout, Interrupt interrupt) final { group->wait(queued, timeout, interrupt); }
  bool cancel() final { return false; }
  void finish(Interrupt interrupt) final { group->await(queued, -1, interrupt); }
  void describe(api::Result& into) override {
    describe_values(queued.call.out, queued.call.result, into);
    into.sizes = queued.call.sizes.of.data();
    into.size_count = queued.call.sizes.of.size();
  }

  void start(Interrupt interrupt) {
    try {
      group->submit(queued);
    } catch (const std::exception&) {
      // It may have stayed in the queue, as a refusal.
      if (!queued.done()) finish(interrupt);
      throw;
    }
  }

  QueuedCall queued;
};

// `Kind` is a CallWork, whose read(arguments...) describes the buffers.
template <class Kind, class... Arguments>
void start_collective(Handle* handle, Collective what, const api::Call& theirs, api::Work** started,
                      const Arguments&... arguments) {
  const WithoutGil nogil;
  std::unique_ptr<Kind> work(new Kind);  // not value-initialised: see View
  work->join(*handle);
  work->queued.finished_by_close = false;
  Call& call = work->queued.call;
  call.what = what;
  call.timeout = theirs.timeout > 0 ? theirs.timeout : -1;
  call.interrupt = nogil.interrupt;
  try {
    read_options(theirs, call);
    work->read(arguments...);
  } catch (const std::exception&) {
    refuse(call, current_error().what());
    work->group->run(call);
    throw;
  }
  work->start(nogil.interrupt);
  *started = work.release();
}

}  // namespace pgcore::capi
