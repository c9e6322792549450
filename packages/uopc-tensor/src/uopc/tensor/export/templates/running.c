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

