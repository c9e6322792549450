/* ---- Instances. ---- */

/* The weights file starts with `prefix`, then has the CRC-32 of all the rest in hexadecimal. */
enum { ALIGNMENT = $alignment, PREFIX_BYTES = sizeof prefix - 1, DIGITS = 8 };

struct ${name}_instance {
    char *weights, *workspace;
    int busy;
    Pool pool;
    char header[HEADER_BYTES];
};

static char *aligned(char *memory) { return memory + (-(uintptr_t)memory & (ALIGNMENT - 1)); }

static uint32_t add_to_crc(uint32_t crc, const uint32_t *table, const char *bytes, size_t size) {
    while (size--) crc = table[(crc ^ (unsigned char)*bytes++) & 255] ^ crc >> 8;
    return crc;
}

static void checksum(const ${name}_instance *instance, char digits[DIGITS + 1]) {
    uint32_t table[256], crc = 0xFFFFFFFF;
    for (uint32_t byte = 0; byte < 256; byte++) {
        table[byte] = byte;
        for (int bit = 0; bit < 8; bit++)
            table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0xEDB88320 : 0);
    }
    size_t skipped = PREFIX_BYTES + DIGITS;
    crc = add_to_crc(crc, table, instance->header + skipped, HEADER_BYTES - skipped);
    for (int at = 0; at < STORED; at++)
        crc = add_to_crc(crc, table, instance->weights + stored[at].offset, stored[at].nbytes);
    snprintf(digits, DIGITS + 1, "%08x", (unsigned)~crc);
}

/* A file, or else bytes in memory. */
typedef struct { FILE *file; const char *bytes; size_t size; } Source;

static bool take(Source *source, char *into, size_t nbytes) {
    if (source->file) return fread(into, 1, nbytes, source->file) == nbytes;
    if (nbytes > source->size) return false;
    memcpy(into, source->bytes, nbytes);
    source->bytes += nbytes;
    source->size -= nbytes;
    return true;
}

static bool take_weights(Source *source, ${name}_instance *instance) {
    char *header = instance->header, digits[DIGITS + 1], surplus;
    if (!take(source, header, HEADER_BYTES) || memcmp(header, prefix, PREFIX_BYTES)) return false;
    for (int at = 0; at < STORED; at++)
        if (!take(source, instance->weights + stored[at].offset, stored[at].nbytes)) return false;
    checksum(instance, digits);
    return !take(source, &surplus, 1) && !memcmp(header + PREFIX_BYTES, digits, DIGITS);
}

static int open_from(${name}_instance **opened, Source *source, int threads) {
    if (!cpu_is_able()) return ${NAME}_WRONG_CPU;
    if (threads < 1) threads = $threads;
    if (threads > MAX_THREADS) threads = MAX_THREADS;
    size_t nbytes = ALIGNMENT + weights_bytes + workspace_bytes + threads * scratch_bytes;
    ${name}_instance *instance = calloc(1, sizeof *instance + nbytes);
    if (!instance) return ${NAME}_NO_MEMORY;
    instance->weights = aligned((char *)(instance + 1));
    instance->workspace = instance->weights + weights_bytes;
    instance->pool.scratch = instance->workspace + workspace_bytes;
    if (!take_weights(source, instance)) {
        free(instance);
        return source->file && ferror(source->file) ? ${NAME}_FILE_ERROR : ${NAME}_WRONG_WEIGHTS;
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
    for (const Launch *launch = launches; launch < launches + LAUNCHES; launch++) {
        for (int slot = 0; slot < launch->count; slot++) {
            Address address = addresses[launch->first + slot];
            arguments[slot] = bases[address.base] + address.offset;
        }
        if (pool) share(pool, launch, arguments);
        else run_alone(launch, arguments, bases[WORKSPACE] + workspace_bytes);
        if (launch->error && *(char *)arguments[0]) return launch->error;
    }
    copy_all(copies_after, COPIES_AFTER, bases);
    return ${NAME}_OK;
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

static bool put_weights(${name}_instance *instance, const char *path) {
    FILE *file = fopen(path, "wb");
    if (!file) return false;
    char digits[DIGITS + 1];
    instance->header[SAVED_AT] = '1'; /* So that a later export does not replace the file. */
    checksum(instance, digits);
    memcpy(instance->header + PREFIX_BYTES, digits, DIGITS);
    fwrite(instance->header, 1, HEADER_BYTES, file);
    for (int at = 0; at < STORED; at++)
        fwrite(instance->weights + stored[at].offset, 1, stored[at].nbytes, file);
    bool written = !ferror(file);
    return !fclose(file) && written;
}

int ${name}_save(${name}_instance *instance, const char *path) {
    if (!instance || !path) return ${NAME}_NULL_ARGUMENT;
    size_t size = strlen(path) + sizeof ".partial";
    char *partial = malloc(size);
    if (!partial) return ${NAME}_NO_MEMORY;
    snprintf(partial, size, "%s.partial", path);
    int code = ${NAME}_BUSY;
    if (!SWAP(instance->busy, 1)) {
        bool saved = put_weights(instance, partial) && !rename(partial, path);
        if (!saved) remove(partial);
        code = saved ? ${NAME}_OK : ${NAME}_FILE_ERROR;
        SWAP(instance->busy, 0);
    }
    free(partial);
    return code;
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
    case ${NAME}_WRONG_WEIGHTS: return "the weights are damaged, or are another function's";
    case ${NAME}_WRONG_CPU: return "this CPU lacks $isa; export for another target";
    case ${NAME}_BUSY: return "another thread is using this instance";
    case ${NAME}_INDEX_ERROR: return "an index or a label is out of range";
    case ${NAME}_DIVISION_ERROR: return "integer division by zero";
    case ${NAME}_VALUE_ERROR: return "a value is outside what an operation accepts";
    default: return "unknown error code";
    }
}
