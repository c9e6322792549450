
int ${name}_run($parameters) {
    if ($missing) return ${NAME}_NULL_ARGUMENT;
    char *bases[] = {$bases};
    return call(instance, bases, NULL, workspace_bytes);
}
