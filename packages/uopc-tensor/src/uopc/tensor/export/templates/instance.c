/* ---- Instances. ---- */

enum { ALIGNMENT = $alignment };

struct ${name}_instance {
    char *weights, *workspace;
    int busy;
    Pool pool;
};

static char *aligned(char *memory) { return memory + (-(uintptr_t)memory & (ALIGNMENT - 1)); }

static int open_from(${name}_instance **opened, Source *source, int threads) {
    if (!cpu_is_able()) return ${NAME}_WRONG_CPU;
    unsigned long mode = swap_float_mode(IEEE_MODE);
    bool is_unsafe = unsafe_math() || lacks_flags();
    swap_float_mode(mode);
    if (is_unsafe) return ${NAME}_UNSAFE_MATH;
    if (threads < 1) threads = $threads;
    if (threads > MAX_THREADS) threads = MAX_THREADS;
    size_t nbytes = ALIGNMENT + weights_bytes + workspace_bytes + threads * scratch_bytes;
    ${name}_instance *instance = calloc(1, sizeof *instance + nbytes);
    if (!instance) return ${NAME}_NO_MEMORY;
    instance->weights = aligned((char *)(instance + 1));
    instance->workspace = instance->weights + weights_bytes;
    instance->pool.scratch = instance->workspace + workspace_bytes;
    int code = take_weights(source, instance->weights);
    if (code != ${NAME}_OK) {
        free(instance);
        return code;
    }
    start_pool(&instance->pool, threads);
    *opened = instance;
    return ${NAME}_OK;
}

int ${name}_open(${name}_instance **instance, const char *path, int threads) {
    if (instance) *instance = NULL;
    if (!instance || !path) return ${NAME}_NULL_ARGUMENT;
    Source source = {fopen(path, "rb"), NULL, 0};
    if (!source.file) return ${NAME}_FILE_ERROR;
    int code = open_from(instance, &source, threads);
    fclose(source.file);
    return code;
}

int ${name}_open_memory(${name}_instance **instance, const void *bytes, size_t size, int threads) {
    if (instance) *instance = NULL;
    if (!instance || !bytes) return ${NAME}_NULL_ARGUMENT;
    Source source = {NULL, bytes, size};
    return open_from(instance, &source, threads);
}

static void copy_all(const Copy *copies, int count, char *const *bases) {
    for (const Copy *copy = copies; copy < copies + count; copy++)
        memcpy(bases[copy->to] + copy->to_offset, bases[copy->from] + copy->from_offset,
               copy->nbytes);
}

/* No state changes before the last check has passed. Without a pool, this thread does it all. */
static int run_plan(char *const *bases, Pool *pool) {
    void *arguments[MAX_ARGUMENTS] = {NULL};
    copy_all(copies_before, COPIES_BEFORE, bases);
    unsigned long mode = swap_float_mode(IEEE_MODE);
    int code = ${NAME}_OK;
    for (const Launch *launch = launches; launch < launches + LAUNCHES && !code; launch++) {
        for (int slot = 0; slot < launch->count; slot++) {
            Address address = addresses[launch->first + slot];
            arguments[slot] = bases[address.base] + address.offset;
        }
        if (pool) share(pool, launch, arguments);
        else run_alone(launch, arguments, bases[WORKSPACE] + workspace_bytes);
        if (launch->error && *(char *)arguments[0]) code = launch->error;
    }
    swap_float_mode(mode);
    if (code == ${NAME}_OK) copy_all(copies_after, COPIES_AFTER, bases);
    return code;
}

int ${name}_run($parameters) {
    if ($missing) return ${NAME}_NULL_ARGUMENT;
    char *bases[] = {$bases};
    if (!SWAP(instance->busy, 1)) {
        int code = run_plan(bases, &instance->pool);
        SWAP(instance->busy, 0);
        return code;
    }
    if (CHANGES_STATE) return ${NAME}_BUSY;
    char *memory = malloc(ALIGNMENT + workspace_bytes + scratch_bytes);
    if (!memory) return ${NAME}_NO_MEMORY;
    bases[WORKSPACE] = aligned(memory);
    int code = run_plan(bases, NULL);
    free(memory);
    return code;
}

int ${name}_save(${name}_instance *instance, const char *path) {
    if (!instance || !path) return ${NAME}_NULL_ARGUMENT;
    if (SWAP(instance->busy, 1)) return ${NAME}_BUSY;
    bool saved = replace_file(path, instance->weights);
    SWAP(instance->busy, 0);
    return saved ? ${NAME}_OK : ${NAME}_FILE_ERROR;
}

void ${name}_close(${name}_instance *instance) {
    if (instance) stop_pool(&instance->pool);
    free(instance);
}

const char *${name}_message(int code) {
    switch (code) {
    case ${NAME}_OK: return "no error";
    case ${NAME}_NULL_ARGUMENT: return "an argument is null";
    case ${NAME}_NO_MEMORY: return "out of memory";
    case ${NAME}_FILE_ERROR: return "the weights file cannot be read or written";
    case ${NAME}_WRONG_WEIGHTS: return "the weights are damaged, out of date or another function's";
    case ${NAME}_WRONG_CPU: return "this CPU lacks $isa; export for another target";
    case ${NAME}_BUSY: return "another thread is using this instance";
    case ${NAME}_INDEX_ERROR: return "an index or a label is out of range";
    case ${NAME}_DIVISION_ERROR: return "integer division by zero";
    case ${NAME}_VALUE_ERROR: return "a value is outside what an operation accepts";
    case ${NAME}_UNSAFE_MATH: return
        "the kernels need IEEE arithmetic; build them with plain -O2 -fwrapv -fno-strict-aliasing";
    default: return "unknown error code";
    }
}
