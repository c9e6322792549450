/* The thread pool. `run_job` runs every chunk of one kernel, and returns when all are done.
 *
 * The chunks are grouped into tickets, and each thread is dealt a contiguous share of them: the
 * same share for every kernel, so that it finds its data in its own cache. A thread takes tickets
 * from the front of its share, and then steals from the back of the others. The caller is thread 0.
 * It waits only for tickets that have been taken, so a worker without a core holds nobody up.
 *
 * A worker reads `job` only while it holds a ticket. Until it reports that ticket the job cannot
 * end, so a worker that arrives late either finds no ticket or joins the next job properly.
 *
 * This file is compiled after the ABI's ieee.c and stopping.c. Every thread runs kernels in
 * IEEE_MODE, or a result would depend on which thread ran a chunk.
 */

#include <sched.h>
#include <stdint.h>
#include <time.h>

enum {
    TICKETS_PER_THREAD = 64,     /* Even enough, and it bounds the atomic traffic. */
    WORKER_SPIN_NS = 1000000,    /* Bridges the Python between two steps. */
    CALLER_SPIN_NS = 100000,     /* Longer, and a worker has probably lost its core: free ours. */
    MOVE_PAUSE_NS = 2000000,     /* Between two moves to another core. It doubles if they fail, */
    MAX_MOVE_PAUSE_NS = 1 << 30, /* up to this, since then the other cores have work too. */
    SPINS_PER_CLOCK = 128,       /* A few microseconds. */
    STACK_BYTES = 8 << 20,       /* As much as a main thread has. */
};

typedef void (*Kernel)(void *const *arguments, char *scratch, long long chunk);

typedef struct {
    Kernel kernel;
    void *const *arguments;
    char *scratch;
    long long scratch_stride, chunks, stoppable, tickets;
} Job;

/* A share is one word, so that one compare-and-swap takes a ticket: the first ticket, the end, and
 * a tag. The tag is how many threads the job may use, and the low bits of the job's number. */
enum { FIELD_BITS = 17, FIELD_MASK = (1 << FIELD_BITS) - 1 };
static int share_first(uint64_t share) { return share & FIELD_MASK; }
static int share_end(uint64_t share) { return share >> FIELD_BITS & FIELD_MASK; }
static int share_tag(uint64_t share) { return share >> 2 * FIELD_BITS; }

typedef struct {
    _Alignas(APART) _Atomic uint64_t share;
    _Alignas(APART) atomic_int asleep, core;
    pthread_mutex_t mutex;
    pthread_cond_t woken;
} Thread;

static Thread threads[MAX_THREADS];
static struct { _Alignas(APART) Job job; } current;
static struct { _Alignas(APART) atomic_int unfinished; } progress;
static struct { _Alignas(APART) atomic_int taken; int size; uint64_t jobs; } pool;

static long long now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static int has_tickets(Thread *thread) {
    uint64_t share = thread->share;
    return share_first(share) < share_end(share);
}

static int job_is_done(Thread *thread) {
    (void)thread;
    return progress.unfinished == 0;
}

static void wake(Thread *thread) {
    if (!thread->asleep || !atomic_exchange(&thread->asleep, 0)) return;
    pthread_mutex_lock(&thread->mutex);
    pthread_mutex_unlock(&thread->mutex);
    pthread_cond_signal(&thread->woken);
}

/* Spins until `ready`, or else sleeps until `wake`. It can return early, so call it in a loop. */
static void await(Thread *thread, int (*ready)(Thread *), long long spin_ns) {
    long long deadline = 0;
    for (;;) {
        for (int spin = 0; spin < SPINS_PER_CLOCK; spin++) {
            if (ready(thread)) return;
            relax();
        }
        if (!deadline) deadline = now_ns() + spin_ns;
        if (now_ns() > deadline) break;
        /* An idle worker gives way to whoever wants its core, the caller above all. */
        if (thread != threads) sched_yield();
    }
    pthread_mutex_lock(&thread->mutex);
    thread->asleep = 1;
    while (thread->asleep && !ready(thread)) pthread_cond_wait(&thread->woken, &thread->mutex);
    thread->asleep = 0;
    pthread_mutex_unlock(&thread->mutex);
}

static void run_chunks(const Job *job, int self, long long first, long long end) {
    for (long long chunk = first; chunk < end; chunk++)
        job->kernel(job->arguments, job->scratch + self * job->scratch_stride, chunk);
}

/* Chunks that Ctrl-C cuts short or skips count as done, so a stopped job ends like any other. */
static void run_chunks_until_stopped(const Job *job, int self, long long first, long long end) {
    Exit *way = &exits[self];
    if (sigsetjmp(way->jump, 0)) return;
    atomic_store_explicit(&way->thread, pthread_self(), memory_order_relaxed);
    way->open = 1;
    if (!stopping.asked) run_chunks(job, self, first, end);
    atomic_store_explicit(&way->open, 0, memory_order_release);
}

/* Thread `self` runs tickets of thread `owner` until the job with this tag has none left. */
static void drain(int self, int owner, int tag) {
    const Job *job = &current.job;
    _Atomic uint64_t *word = &threads[owner].share;
    uint64_t share = *word;
    int finished = 0;
    while (share_first(share) < share_end(share) && share_tag(share) == tag) {
        uint64_t rest = self == owner ? share + 1 : share - (1 << FIELD_BITS);
        if (!atomic_compare_exchange_weak(word, &share, rest)) continue;
        long long ticket = self == owner ? share_first(share) : share_end(rest);
        long long end = (ticket + 1) * job->chunks / job->tickets;
        long long first = ticket * job->chunks / job->tickets;
        (job->stoppable ? run_chunks_until_stopped : run_chunks)(job, self, first, end);
        finished++;
        share = rest;
    }
    if (finished && atomic_fetch_sub(&progress.unfinished, finished) == finished) wake(threads);
}

/* The tag keeps a thread from stealing in the next job before it has begun its own share there,
 * which would leave that share waiting and its victim idle. */
static void work(int self) {
    int tag = share_tag(threads[self].share), width = tag & FIELD_MASK;
    drain(self, self, tag);
    for (int step = 1; step < width && progress.unfinished; step++)
        drain(self, (self + step) % width, tag);
}

#ifdef __linux__
static cpu_set_t worker_cores; /* If empty, a new worker has the cores of the thread that made it. */

void uopc_set_cores(const int *numbers, int count) {
    cpu_set_t cores;
    CPU_ZERO(&cores);
    for (int index = 0; index < count; index++) CPU_SET(numbers[index], &cores);
    worker_cores = cores;
}

static void give_cores(pthread_t id) {
    if (CPU_COUNT(&worker_cores)) pthread_setaffinity_np(id, sizeof worker_cores, &worker_cores);
}

static void note_core(Thread *thread) {
    int core = sched_getcpu();
    if (thread->core != core) thread->core = core;
}

/* In a virtual machine, Linux can wake a worker on its waker's core and leave both there for
 * seconds while other cores idle. Such a worker moves to a core with none of ours, and is then free
 * again. Returns whether it had to. */
static int leave_shared_core(Thread *thread) {
    int width = share_tag(thread->share) & FIELD_MASK, shared = 0;
    note_core(thread);
    for (Thread *other = threads; other < thread; other++) shared |= other->core == thread->core;
    cpu_set_t allowed, unused;
    if (!shared || sched_getaffinity(0, sizeof allowed, &allowed)) return 0;
    unused = allowed;
    for (int index = 0; index < width; index++) CPU_CLR(threads[index].core, &unused);
    if (!sched_setaffinity(0, sizeof unused, &unused))
        sched_setaffinity(0, sizeof allowed, &allowed);
    note_core(thread);
    return 1;
}
#else
void uopc_set_cores(const int *numbers, int count) { (void)numbers, (void)count; }
static void give_cores(pthread_t id) { (void)id; }
static void note_core(Thread *thread) { (void)thread; }
static int leave_shared_core(Thread *thread) { return (void)thread, 0; }
#endif

static void *worker(void *thread) {
    long long next_look = 0, pause = MOVE_PAUSE_NS;
    swap_float_mode(IEEE_MODE);
    for (;;) {
        await(thread, has_tickets, WORKER_SPIN_NS);
        if (now_ns() >= next_look) {
            if (leave_shared_core(thread)) pause += pause < MAX_MOVE_PAUSE_NS ? pause : 0;
            else pause -= pause > MOVE_PAUSE_NS ? pause / 2 : 0;
            next_look = now_ns() + pause;
        }
        work((Thread *)thread - threads);
    }
    return 0;
}

/* A forked child has none of the workers, and perhaps the remains of another thread's job. */
static void forget_workers(void) {
    for (int index = 0; index < pool.size; index++) threads[index].share = 0;
    pool.size = 0;
    pool.taken = 0;
    forget_watch();
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(0, 0, forget_workers); }

/* Starts workers until the pool has `size` threads, or the system refuses. */
static void grow(int size) {
    /* Workers inherit a mask that leaves Ctrl-C and the like to Python's threads. */
    sigset_t blocked, previous;
    sigfillset(&blocked);
    static const int heeded[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, STOP_SIGNAL};
    for (int index = 0; index < 5; index++) sigdelset(&blocked, heeded[index]);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    for (; pool.size < size; pool.size++) {
        Thread *thread = &threads[pool.size];
        thread->asleep = 0;
        pthread_mutex_init(&thread->mutex, 0);
        pthread_cond_init(&thread->woken, 0);
        pthread_t id;
        if (!pool.size) continue; /* That is the caller. */
        if (pthread_create(&id, &attributes, worker, thread)) break;
        give_cores(id);
    }
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &previous, 0);
}

static void run_job(Job job, long long width) {
    if (width > job.chunks) width = job.chunks;
    if (width > MAX_THREADS) width = MAX_THREADS;
    /* While another caller has the pool, the cores are busy anyway. */
    if (width <= 1 || atomic_exchange(&pool.taken, 1)) {
        (job.stoppable ? run_chunks_until_stopped : run_chunks)(&job, 0, 0, job.chunks);
        return;
    }
    if (width > pool.size) grow(width);
    if (width > pool.size) width = pool.size;
    job.tickets = job.chunks < width * TICKETS_PER_THREAD ? job.chunks : width * TICKETS_PER_THREAD;
    current.job = job;
    note_core(threads);
    atomic_store_explicit(&progress.unfinished, job.tickets, memory_order_relaxed);
    uint64_t tag = width | pool.jobs++ << FIELD_BITS;
    for (int index = 0; index < width; index++) {
        uint64_t first = index * job.tickets / width, end = (index + 1) * job.tickets / width;
        uint64_t share = first | end << FIELD_BITS | tag << 2 * FIELD_BITS;
        atomic_store_explicit(&threads[index].share, share, memory_order_release);
    }
    /* Either a worker sees its share before it sleeps, or we see that it sleeps. */
    atomic_thread_fence(memory_order_seq_cst);
    for (int index = 1; index < width; index++) wake(&threads[index]);
    work(0);
    while (!job_is_done(threads)) await(threads, job_is_done, CALLER_SPIN_NS);
    atomic_store_explicit(&pool.taken, 0, memory_order_release);
}
