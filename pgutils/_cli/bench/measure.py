"""Timing one case for several contenders, which take turns batch by batch."""

import contextlib
import faulthandler
import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from . import clock
from .case import Case, Method, Unsupported
from .contender import Contender, Form
from .ours import Ours
from .report import Result
from .workload import torch_dtype

if TYPE_CHECKING:
    from ... import Group

T = TypeVar("T")

_LONG_CALL_SECONDS = 5e-3  # far above the ranks' skew: such a call needs no lead-in


class Failed(RuntimeError):
    """A contender raised on some rank. All ranks raise this, so they stay in step."""


def time_case(
    group: "Group",
    case: Case,
    method: Method = Method(),  # noqa: B008 (frozen)
    *,
    algorithm: str | None = None,
    buffers: str | None = None,
) -> Result:
    """Collective. Times pgutils on one case; all ranks get the same result.

    If the call fails or cannot be made, `time_us` is None and `error` or `skipped` says why.
    Call `placement.place` first, for steady figures and to choose a GPU.
    """
    return compare(group, case, [Ours(group, buffers=buffers, algorithm=algorithm)], method)[0]


def compare(
    control: "Group", case: Case, contenders: Sequence[Contender], method: Method
) -> list[Result]:
    """Collective. One result for each contender. `control` keeps the ranks in step."""
    dtype = torch_dtype(case)
    count = case.count(dtype.itemsize, control.size)
    results = [Result.of(case, c.name, control.size, count, dtype.itemsize) for c in contenders]
    measurements: list[tuple[Result, _Measurement]] = []
    for contender, result in zip(contenders, results, strict=True):
        with _noted(result):
            forms = together(control, functools.partial(contender.forms, case), method.kill_after)
            measurements += [(result, _Measurement(control, form, method)) for form in forms]

    def each(step: Callable[[_Measurement], None], first: int = 0) -> None:
        first %= len(measurements) or 1
        for result, measurement in measurements[first:] + measurements[:first]:
            with _noted(result):
                try:
                    step(measurement)
                except (Failed, Unsupported):
                    measurements.remove((result, measurement))
                    raise

    each(_Measurement.calibrate)
    for batch in range(method.batches):
        each(
            functools.partial(_Measurement.time_batch, last=batch == method.batches - 1),
            first=batch,
        )
    each(_Measurement.check)
    for result in results:
        if finished := [measurement for owner, measurement in measurements if owner is result]:
            _summarise(result, finished)
    return results


def together(control: "Group", step: Callable[[], T], kill_after: float | None = None) -> T:
    """Runs `step` on every rank. If it raises on any, all raise `Failed` or `Unsupported`."""
    problem: tuple[type[Exception], str] | None = None
    # A spinning kernel or an MPI call cannot be interrupted.
    if kill_after is not None:
        faulthandler.dump_traceback_later(kill_after, exit=True)
    try:
        value = step()
    except Unsupported as reason:
        problem = Unsupported, str(reason)
    except Failed as error:
        problem = Failed, str(error)
    except Exception as error:
        problem = Failed, f"{type(error).__name__} on rank {control.rank}: {error}"
    finally:
        if kill_after is not None:
            faulthandler.cancel_dump_traceback_later()
    for found in control.allgather_object(problem):
        if found is not None:
            raise found[0](found[1])
    return value


@contextlib.contextmanager
def _noted(result: Result) -> Iterator[None]:
    try:
        yield
    except Unsupported as reason:
        result.skipped = str(reason)
    except Failed as error:
        result.error = str(error)


class _Measurement:
    """The measurement of one form."""

    def __init__(self, control: "Group", form: Form, method: Method) -> None:
        self._control, self._method, self.form = control, method, form
        case = form.work.case
        cuda = case.device != "cpu" and case.kind.sized
        self.graph = (
            bool(method.graph_launches) and cuda and case.kind.capturable and form.capturable
        )
        self._clock = clock.CudaClock(form) if cuda else clock.HostClock(form)
        if not cuda and (method.rewrite or method.matmul):
            self._clock = clock.InterleavedClock(form, method, control.barrier)
        self._checked = method.checks > 0 and case.collective != "barrier"
        self._lead_in = False
        self.iterations = method.iterations or 1
        self.batches_us: list[float] = []
        self.wrong: int | None = None

    def calibrate(self) -> None:
        """Warms up, and fits a batch to its share of the time."""
        method = self._method
        if warmup := max(method.warmup, self.graph):
            self._run(warmup)
        if self.graph:
            self._clock = clock.GraphClock(self.form, method.graph_launches)
        # Noise only ever adds time, so the fastest run so far is the best guide.
        fastest = self._run(1)
        if method.iterations is None and fastest < method.seconds:
            fastest = min(fastest, self._run(1))
        self._lead_in = fastest < _LONG_CALL_SECONDS
        if method.iterations is not None:
            return
        target, tried = method.seconds / method.batches, 1
        most = self._clock.most_iterations
        while tried * fastest < target / 8 and tried * 8 <= most and not self.graph:
            tried *= 8
            fastest = min(fastest, self._run(tried) / tried)
        self.iterations = min(most, max(1, round(target / max(fastest, 1e-9))))

    def time_batch(self, last: bool) -> None:
        calls = self.iterations * self._clock.calls_per_iteration
        self.batches_us.append(self._run(self.iterations) / calls * 1e6)
        # In place, each call feeds the next, so only a call on its own has a known result.
        if last and self._checked and not self.form.work.in_place:
            self._count_wrong()

    def check(self) -> None:
        for _ in range(self._method.checks if self._checked else 0):
            self._prepare(1, poison=True)
            self._together(self._clock.once)
            self._count_wrong()

    def _run(self, iterations: int) -> float:
        """The slowest rank's seconds for one batch, on a new input."""
        self._prepare(iterations)

        def timed() -> float:
            before = clock.other_threads_seconds()
            self._control.barrier()
            seconds = self._clock.time(iterations, self._lead_in)
            clock.wait_for_quiet(before)
            return seconds

        return max(self._control.allgather_object(self._together(timed)))

    def _prepare(self, iterations: int, poison: bool = False) -> None:
        def prepare() -> None:
            self.form.work.renew(poison)
            self._clock.prepare(iterations)

        self._together(prepare)

    def _count_wrong(self) -> None:
        counts = self._control.allgather_object(self._together(self.form.work.wrong))
        self.wrong = max(self.wrong or 0, sum(counts))

    def _together(self, step: Callable[[], Any]) -> Any:
        return together(self._control, step, self._method.kill_after)


def _summarise(result: Result, measurements: Sequence[_Measurement]) -> None:
    best = min(measurements, key=lambda measurement: statistics.median(measurement.batches_us))
    result.set_batches(best.batches_us)
    result.iterations, result.graph = best.iterations, best.graph
    result.form, result.in_place = best.form.name or None, best.form.work.in_place
    result.buffer_bytes = sum(measurement.form.work.nbytes for measurement in measurements)
    result.details = best.form.details()
    if len(measurements) > 1:
        result.details["forms_us"] = {
            t.form.name: statistics.median(t.batches_us) for t in measurements
        }
    if best.wrong is not None:
        result.wrong = max(measurement.wrong or 0 for measurement in measurements)
