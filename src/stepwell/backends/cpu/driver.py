"""The driver: the native function that takes a whole table of jobs through a step.

It cuts each phase into tasks, runs them on a team of threads, and adds up their sums. It does not
depend on the rule: each job's record holds the address of its kernel.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from stepwell.backends.cpu.table import COMMIT, IDLE, MEASURE, JobWord, Launch, Mode
from stepwell.backends.llvm.ir import Function, Module, Val, Variable
from stepwell.formats.dtypes import FLOAT32_STEPS, MAX_COUNT
from stepwell.graph.nodes import GRAD
from stepwell.jobs.words import ABSENT

MERGE = -4  # The phase that sorts sparse gradients' row numbers, before any kernel runs.
_EARLY = -1  # The launch's WAVE while REDUCE runs an early pass.
MEASURE_CHUNK = 1024  # Entries per task when a sparse gradient is measured.
_MERGE_PART = 8192  # Entries for each sorting thread. With fewer, another thread is no faster.
_MOST_MERGE_PARTS = 8  # More would not help, since each part reads the whole list.
_ENVIRONMENT_WORDS = 16  # Room for any platform's fenv_t.


def write_driver(optimized: bool = True) -> Module:
    """Write ``run(launch, mode)``, which takes the address of a ``Launch`` and a ``Mode``.

    Threads claim tasks from a shared counter, so it works with any number of them. It restores the
    floating-point environment, including the exception flags, before it returns.
    """
    module = Module(optimized=optimized)
    phase = _write_phase(module, _write_worker(module))
    f = module.function("run", 2)
    launch, mode = f.args
    launch[Launch.ENVIRONMENT] = environment = f.buffer(_ENVIRONMENT_WORDS)
    f.call("i32", "fegetenv", environment)

    with f.when(mode.eq(Mode.PREPARE)):
        with _each_job(launch) as job:
            _check(launch, job)
            with f.loop(0, job[JobWord.SUM_COUNT]) as index:
                job[JobWord.SUMS][index] = 0
        launch[Launch.FAILED] = 0
        f.call("i64", phase, launch, f.word(MERGE))
        with f.when(launch[Launch.FAILED].ne(0)):
            f.finish(1)

    with f.when(mode.eq(Mode.MEASURE)):
        f.call("i64", phase, launch, f.word(MEASURE))
        total = Variable(f.constant("double", 0))
        with _each_job(launch) as job, f.when(_has_gradient(job)):
            total.value += job[JobWord.SUMS].load("double") * job.at(JobWord.NORM_WEIGHT).load(
                "double"
            )
        launch[Launch.TOTAL] = total.value

    with f.when(mode.eq(Mode.REDUCE)):
        launch[Launch.WAVE] = _EARLY
        with _each_job(launch) as job:
            _set_facts(launch, job)
        f.call("i64", phase, launch, launch[Launch.ROUND])

    with f.when(mode.eq(Mode.UPDATE)), f.loop(0, launch[Launch.LAST_WAVE] + 1) as wave:
        launch[Launch.WAVE], passes = wave, Variable(f.word(0))
        with _each_job(launch) as job, f.when(job[JobWord.WAVE].eq(wave)):
            _set_facts(launch, job)
            passes.value = passes.value.at_least(job[JobWord.PASSES])
        with f.loop(0, passes.value) as index:
            f.call("i64", phase, launch, index)
        with _each_job(launch) as job, f.when(job[JobWord.WAVE].eq(wave)):
            _commit(job)
    f.call("i32", "fesetenv", environment)
    return module


@contextmanager
def _each_job(launch: Val) -> Iterator[Val]:
    """Write a loop over the launch's jobs, and yield the address of each one's record."""
    first, end, step = launch[Launch.JOBS], launch[Launch.JOBS_END], launch[Launch.JOB_BYTES]
    with launch.function.loop(first, end, step) as job:
        yield job


def _has_gradient(job: Val) -> Val:
    return job[JobWord.ADDRESSES + GRAD].ne(ABSENT)


def _load_count(job: Val) -> Val:
    """Load a job's step count, which is a float32 or a float64, as a float64."""
    f, address = job.function, job[JobWord.COUNT]
    count = Variable(address.load("float").cast("fpext", "double"))
    with f.when(job[JobWord.COUNT_BYTES].eq(8)):
        count.value = address.load("double")
    return count.value


def _set_facts(launch: Val, job: Val) -> None:
    """Put the clipping factor and this step's number in a job's record, for its prologue."""
    job[JobWord.SCALE] = launch[Launch.SCALE]
    with job.function.when(job[JobWord.COUNT].ne(0)):
        job[JobWord.STEP] = _load_count(job) + 1


def _check(launch: Val, job: Val) -> None:
    """Fetch the gradient's address, and make the driver return 1 if the job is not safe to run.

    It is unsafe if the gradient is null or overlaps memory that the step writes, or if the step
    count is not a whole number in range.
    """
    f = job.function
    job[JobWord.ADDRESSES + GRAD] = address = job[JobWord.SOURCE].load()
    low, high = address + job[JobWord.LOW], address + job[JobWord.HIGH]
    with f.when(address.ne(ABSENT) & address.ne(job[JobWord.CHECKED_ADDRESS]) & (low < high)):
        spans, count = launch[Launch.SPANS], launch[Launch.SPAN_COUNT]
        after = f.bisect(count, lambda span: spans[span * 2 + 1] <= low)
        with f.when(address.eq(0)):
            f.finish(1)
        with f.when(after < count), f.when(spans[after * 2] < high):
            f.finish(1)
    with f.when(job[JobWord.COUNT].ne(0)):
        value = _load_count(job)
        limit = job[JobWord.COUNT_BYTES].eq(8).select(value.like(MAX_COUNT), FLOAT32_STEPS)
        with f.when(~((value >= 0) & (value < limit) & value.eq(value.intrinsic("floor")))):
            f.finish(1)


def _commit(job: Val) -> None:
    """Store a job's scalar slots and advance its step count, after all of its passes."""
    f = job.function
    with f.when(_has_gradient(job)):
        with f.when(job[JobWord.COMMITS].ne(0)):
            f.call("i64", job[JobWord.KERNEL], job, f.word(COMMIT), *[f.word(0)] * 4)
        job[JobWord.NEW] = 0
    with f.when(~_has_gradient(job) & job[JobWord.IDLES].ne(0)):
        f.call("i64", job[JobWord.KERNEL], job, f.word(IDLE), *[f.word(0)] * 4)
    with f.when((_has_gradient(job) | job[JobWord.COUNTS_IDLE].ne(0)) & job[JobWord.COUNT].ne(0)):
        step, wide = job.at(JobWord.STEP).load("double"), job[JobWord.COUNT_BYTES].eq(8)
        with f.when(wide):
            job[JobWord.COUNT].store(step)
        with f.when(~wide):
            job[JobWord.COUNT].store(step.cast("fptrunc", "float"))


def _extent(job: Val, phase: Val) -> tuple[Val, Val]:
    """Return how much work a job has in a phase, and how much of it makes one task.

    ``job`` is the address of its record. Both numbers count elements, rows or entries of a sparse
    gradient, whichever the job's kernel loops over in that phase.
    """
    entries = phase.eq(MEASURE) & job[JobWord.KEYS].ne(0)
    return (
        entries.select(job[JobWord.ENTRIES], job[JobWord.UNITS]),
        entries.select(MEASURE_CHUNK, job[JobWord.CHUNK]),
    )


def _write_worker(module: Module) -> Function:
    """Write ``work(launch)``, which each thread runs: it claims tasks until none are left."""
    f = module.function("work", 1)
    launch = f.args[0]
    # Use the caller's floating-point environment, or results would depend on which thread ran.
    own = f.buffer(_ENVIRONMENT_WORDS)
    f.call("i32", "fegetenv", own)
    f.call("i32", "fesetenv", launch[Launch.ENVIRONMENT])
    thread = launch.at(Launch.NEXT_THREAD).fetch_add()
    scratch = launch[Launch.SCRATCH] + thread * launch[Launch.SCRATCH_BYTES]
    phase, tasks, step = launch[Launch.PHASE], launch[Launch.TASKS], launch[Launch.JOB_BYTES]
    current, first_task = Variable(launch[Launch.JOBS]), Variable(f.word(0))
    with f.repeat() as more_tasks:
        task = launch.at(Launch.NEXT_TASK).fetch_add()
        more_tasks(task < tasks)
        with f.repeat() as only_while:
            only_while(current.value[JobWord.TASKS_END] <= task)
            first_task.value = current.value[JobWord.TASKS_END]
            current.value += step
        job = current.value
        part, parts = task - first_task.value, job[JobWord.TASKS_END] - first_task.value
        with f.when(phase.eq(MERGE)):
            failed = f.call("i64", launch[Launch.MERGE], job, part, parts)
            with f.when(failed.ne(0)):
                launch[Launch.FAILED] = 1
        with f.when(phase.ne(MERGE)):
            units, chunk = _extent(job, phase)
            start = part * chunk
            sums = launch[Launch.PARTIALS].at(task * launch[Launch.PARTIAL_COUNT])
            with f.loop(0, job[JobWord.SUM_COUNT]) as index:
                sums[index] = 0
            end = (start + chunk).at_most(units)
            f.call("i64", job[JobWord.KERNEL], job, phase, start, end, sums, scratch)
    f.call("i32", "fesetenv", own)
    return f


def _write_phase(module: Module, worker: Function) -> Function:
    """Write ``phase(launch, phase)``: number the tasks, run them, and add up their sums."""
    f = module.function("phase", 2)
    launch, phase = f.args
    tasks = Variable(f.word(0))
    with _each_job(launch) as job:
        wave = (phase < job[JobWord.EARLY]).select(_EARLY, job[JobWord.WAVE])
        due = (phase < 0) | (wave.eq(launch[Launch.WAVE]) & (phase < job[JobWord.PASSES]))
        with f.when(_has_gradient(job) & due):
            units, chunk = _extent(job, phase)
            most = launch[Launch.THREADS].at_most(_MOST_MERGE_PARTS)
            merges = ((job[JobWord.ENTRIES] + (_MERGE_PART - 1)) // _MERGE_PART).at_most(most)
            tasks.value += phase.eq(MERGE).select(merges, (units + chunk - 1) // chunk)
        job[JobWord.TASKS_END] = tasks.value
    launch[Launch.PHASE], launch[Launch.TASKS] = phase, tasks.value
    launch[Launch.NEXT_TASK] = launch[Launch.NEXT_THREAD] = 0

    threads, openmp = launch[Launch.THREADS], launch[Launch.OPENMP]
    team = (threads > 1) & (tasks.value > 1)
    with f.when(~team & (tasks.value > 0)):
        f.call("i64", worker, launch)
    with f.when(team & openmp.ne(0)):
        # Always ask for every thread, since libgomp ends those that a smaller team leaves out.
        size, flags = threads.cast("trunc", "i32"), f.constant("i32", 0)
        f.call("void", openmp, f.address_of(worker), launch, size, flags)
    with f.when(team & openmp.eq(0)):
        size = threads.at_most(tasks.value)
        f.call(
            "i64", launch[Launch.IN_POOL], launch[Launch.POOL], f.address_of(worker), launch, size
        )

    with f.when(phase.ne(MERGE) & (launch[Launch.PARTIAL_COUNT] > 0)):
        _add_partials(launch)
    return f


def _add_partials(launch: Val) -> None:
    """Add each task's sums to its job's, in task order, so that threads do not affect the bits."""
    f = launch.function
    first_task = Variable(f.word(0))
    with _each_job(launch) as job:
        with f.loop(0, job[JobWord.SUM_COUNT]) as index:
            address = job[JobWord.SUMS].at(index)
            total = Variable(address.load("double"))
            with f.loop(first_task.value, job[JobWord.TASKS_END]) as task:
                partials = launch[Launch.PARTIALS].at(task * launch[Launch.PARTIAL_COUNT])
                total.value += partials.at(index).load("double")
            address.store(total.value)
        first_task.value = job[JobWord.TASKS_END]
