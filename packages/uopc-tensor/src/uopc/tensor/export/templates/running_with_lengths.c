
/* ---- Lengths. Each call works out its `sizes` from them. ---- */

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

int ${name}_run($parameters) {
    if (!instance) return ${NAME}_NULL_ARGUMENT;
    int64_t values[] = {$length_values};
    long long sizes[SIZES];
    if (!work_out(values, sizes)) return ${NAME}_WRONG_LENGTH;
    char *bases[] = {$bases, (char *)values};
    for (int at = 0; at < ELEMENTS; at++)
        if (!bases[ARRAY + at] && sizes[elements[at].at]) return ${NAME}_NULL_ARGUMENT;
    if ((unsigned long long)sizes[ALL_WORKSPACE] > SIZE_MAX / 2) return ${NAME}_NO_MEMORY;
    return call(instance, bases, sizes, sizes[ALL_WORKSPACE]);
}
