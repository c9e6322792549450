int ${name}_save(${name}_instance *instance, const char *path) {
    if (!instance || !path) return ${NAME}_NULL_ARGUMENT;
    if (SWAP(instance->busy, 1)) return ${NAME}_BUSY;
    bool saved = replace_file(path, instance->weights);
    SWAP(instance->busy, 0);
    return saved ? ${NAME}_OK : ${NAME}_FILE_ERROR;
}

void ${name}_close(${name}_instance *instance) {
    if (instance) stop_pool(&instance->pool);$more_closing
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
        "the kernels need IEEE arithmetic; build them with plain -O2 -fwrapv -fno-strict-aliasing";$more_messages
    default: return "unknown error code";
    }
}
