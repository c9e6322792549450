/* ---- Threads. They claim chunks from a counter, so one without a core holds nobody up. ---- */

#define LOAD(x) __atomic_load_n(&(x), __ATOMIC_SEQ_CST)
#define SWAP(x, value) __atomic_exchange_n(&(x), value, __ATOMIC_SEQ_CST)
#define ADD(x, value) __atomic_add_fetch(&(x), value, __ATOMIC_SEQ_CST)

/* A worker reads the job only while it holds a chunk, and until then the job cannot end. */
typedef struct {
    const Launch *launch;
    void *const *arguments;
    char *scratch;
    long long unclaimed, unfinished;
    int workers;
#ifndef UOPC_NO_THREADS
    int started, asleep, stopping;
    pthread_mutex_t mutex;
    pthread_cond_t woken;
    pthread_t ids[MAX_THREADS];
#endif
} Pool;

static void run_alone(const Launch *launch, void *const *arguments, char *scratch) {
    for (long long chunk = 0; chunk < launch->chunks; chunk++)
        launch->kernel(arguments, scratch, chunk);
}

#ifdef UOPC_NO_THREADS

static void start_pool(Pool *pool, int threads) { (void)pool, (void)threads; }
static void stop_pool(Pool *pool) { (void)pool; }
static void share(Pool *pool, const Launch *launch, void *const *arguments) {
    run_alone(launch, arguments, pool->scratch);
}

#else

enum { YIELDS_BEFORE_SLEEP = 2000 }; /* About a millisecond, which bridges two calls. */

static void claim_chunks(Pool *pool, int thread) {
    long long left = LOAD(pool->unclaimed);
    while (left > 0) {
        if (!__atomic_compare_exchange_n(
                &pool->unclaimed, &left, left - 1, true, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
            continue;
        char *scratch = pool->scratch + thread * scratch_bytes;
        pool->launch->kernel(pool->arguments, scratch, pool->launch->chunks - left--);
        ADD(pool->unfinished, -1);
    }
}

static bool is_wanted(Pool *pool) { return LOAD(pool->unclaimed) > 0 || LOAD(pool->stopping); }

static void *work(void *argument) {
    Pool *pool = argument;
    int thread = ADD(pool->started, 1);
    swap_float_mode(IEEE_MODE);
    while (!LOAD(pool->stopping)) {
        claim_chunks(pool, thread);
        for (int turn = 0; turn < YIELDS_BEFORE_SLEEP && !is_wanted(pool); turn++) sched_yield();
        if (is_wanted(pool)) continue;
        pthread_mutex_lock(&pool->mutex);
        ADD(pool->asleep, 1);
        if (!is_wanted(pool)) pthread_cond_wait(&pool->woken, &pool->mutex);
        ADD(pool->asleep, -1);
        pthread_mutex_unlock(&pool->mutex);
    }
    return NULL;
}

static void wake(Pool *pool) {
    if (!LOAD(pool->asleep)) return;
    pthread_mutex_lock(&pool->mutex);
    pthread_cond_broadcast(&pool->woken);
    pthread_mutex_unlock(&pool->mutex);
}

/* If the system refuses a thread, the others do its share. */
static void start_pool(Pool *pool, int threads) {
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->woken, NULL);
    for (int thread = 1; thread < threads; thread++)
        pool->workers += !pthread_create(&pool->ids[pool->workers], NULL, work, pool);
}

static void stop_pool(Pool *pool) {
    SWAP(pool->stopping, 1);
    wake(pool);
    for (int worker = 0; worker < pool->workers; worker++) pthread_join(pool->ids[worker], NULL);
    pthread_cond_destroy(&pool->woken);
    pthread_mutex_destroy(&pool->mutex);
}

static void share(Pool *pool, const Launch *launch, void *const *arguments) {
    if (launch->chunks < 2 || !pool->workers) {
        run_alone(launch, arguments, pool->scratch);
        return;
    }
    pool->launch = launch;
    pool->arguments = arguments;
    SWAP(pool->unfinished, launch->chunks);
    SWAP(pool->unclaimed, launch->chunks);
    wake(pool);
    claim_chunks(pool, 0);
    while (LOAD(pool->unfinished)) sched_yield();
}

#endif

