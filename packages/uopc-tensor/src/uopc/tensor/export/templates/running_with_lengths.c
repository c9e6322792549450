/* ---- Calls. Each offset, count of bytes and count of chunks in the plan is a position in `sizes`,
 * which a call works out from its lengths. ---- */

typedef struct { int at; } Position;

$length_tables

/* Returns whether the lengths are allowed. No formula overflows within the capacities. */
static bool work_out(const int64_t *lengths, long long *sizes) {
    for (int at = 0; at < CAPACITIES; at++)
        if (lengths[at] < 0 || lengths[at] > capacities[at].most) return false;
$formulas
    for (int at = 0; at < CONDITIONS; at++)
        if (sizes[conditions[at].at] < 0) return false;
    return true;
}

int ${name}_measure(${name}_lengths lengths, ${name}_sizes *measured) {
    if (!measured) return ${NAME}_NULL_ARGUMENT;
    int64_t values[] = {$length_values};
    long long sizes[SIZES];
    if (!work_out(values, sizes)) return ${NAME}_WRONG_LENGTH;
    if ((unsigned long long)sizes[ALL_WORKSPACE] > SIZE_MAX / 2) return ${NAME}_NO_MEMORY;
$measuring
    return ${NAME}_OK;
}

static void copy_all(const Copy *copies, int count, char *const *bases, const long long *sizes) {
    for (const Copy *copy = copies; copy < copies + count; copy++)
        if (sizes[copy->nbytes])
            memcpy(bases[copy->to] + sizes[copy->to_offset],
                   bases[copy->from] + sizes[copy->from_offset], sizes[copy->nbytes]);
}

/* No state changes before the last check has passed. Without a pool, this thread does it all. */
static int run_plan(char *const *bases, const long long *sizes, Pool *pool, char *scratch) {
    void *arguments[MAX_ARGUMENTS] = {NULL};
    copy_all(copies_before, COPIES_BEFORE, bases, sizes);
    unsigned long mode = swap_float_mode(IEEE_MODE);
    int code = ${NAME}_OK;
    for (int at = 0; at < LAUNCHES && !code; at++) {
        Launch launch = launches[at];
        launch.chunks = sizes[launch.chunks];
        for (int slot = 0; slot < launch.count; slot++) {
            Address address = addresses[launch.first + slot];
            arguments[slot] = bases[address.base] + sizes[address.offset];
        }
        if (pool && sizes[operations[at].at] >= SHARED_OPERATIONS) share(pool, &launch, arguments);
        else run_alone(&launch, arguments, scratch);
        if (launch.error && *(char *)arguments[0]) code = launch.error;
    }
    swap_float_mode(mode);
    if (code == ${NAME}_OK) copy_all(copies_after, COPIES_AFTER, bases, sizes);
    return code;
}

/* An instance keeps the workspace of its largest call so far. */
static bool make_room(${name}_instance *instance, size_t nbytes) {
    if (nbytes <= instance->room) return true;
    free(instance->memory);
    instance->memory = malloc(nbytes);
    instance->room = instance->memory ? nbytes : 0;
    return instance->memory != NULL;
}

int ${name}_run($parameters) {
    if (!instance) return ${NAME}_NULL_ARGUMENT;
    int64_t values[] = {$length_values};
    long long sizes[SIZES];
    if (!work_out(values, sizes)) return ${NAME}_WRONG_LENGTH;
    char *bases[] = {$bases, (char *)values};
    for (int at = 0; at < ELEMENTS; at++)
        if (!bases[ARRAY + at] && sizes[elements[at].at]) return ${NAME}_NULL_ARGUMENT;
    if ((unsigned long long)sizes[ALL_WORKSPACE] > SIZE_MAX / 2) return ${NAME}_NO_MEMORY;
    size_t nbytes = ALIGNMENT + sizes[ALL_WORKSPACE];
    int code = ${NAME}_NO_MEMORY;
    if (!SWAP(instance->busy, 1)) {
        if (make_room(instance, nbytes)) {
            bases[WORKSPACE] = aligned(instance->memory);
            code = run_plan(bases, sizes, &instance->pool, instance->pool.scratch);
        }
        SWAP(instance->busy, 0);
        return code;
    }
    if (CHANGES_STATE) return ${NAME}_BUSY;
    char *memory = malloc(nbytes + scratch_bytes);
    if (memory) {
        bases[WORKSPACE] = aligned(memory);
        code = run_plan(bases, sizes, NULL, bases[WORKSPACE] + sizes[ALL_WORKSPACE]);
    }
    free(memory);
    return code;
}

