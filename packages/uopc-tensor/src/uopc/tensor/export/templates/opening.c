/* ---- Instances. ---- */

enum { ALIGNMENT = $alignment };

struct ${name}_instance {
    char *weights, *workspace;
    int busy;
    Pool pool;$more_fields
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

