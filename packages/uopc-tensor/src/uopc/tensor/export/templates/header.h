/* $mark
 *
 * The interface of $name.c. Each function but the last two returns ${NAME}_OK or an error code.
 * There is no global state, so any number of models may be open, in any threads.
 */
#ifndef ${NAME}_H_FROM_UOPC
#define ${NAME}_H_FROM_UOPC

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
    ${NAME}_OK = 0,
    ${NAME}_NULL_ARGUMENT = 1,
    ${NAME}_NO_MEMORY = 2,
    ${NAME}_FILE_ERROR = 3,
    ${NAME}_WRONG_WEIGHTS = 4,
    ${NAME}_WRONG_CPU = 5,
    ${NAME}_BUSY = 6,
    ${NAME}_INDEX_ERROR = 7,
    ${NAME}_DIVISION_ERROR = 8,
    ${NAME}_VALUE_ERROR = 9,
    ${NAME}_UNSAFE_MATH = 10,
    ${NAME}_WRONG_LENGTH = 11
};

$sizes

/* The weights and any other state, working memory, and threads. */
typedef struct ${name}_instance ${name}_instance;

/* Loads $name.safetensors, or any weights file or checkpoint with the same names, dtypes and
 * shapes. On failure *instance is null.
 * `threads` counts the caller's too; 0 asks for $threads, which the kernels were planned for. */
int ${name}_open(${name}_instance **instance, const char *path, int threads);

/* The same, from the bytes of such a file. They are copied. */
int ${name}_open_memory(${name}_instance **instance, const void *bytes, size_t size, int threads);

/* Calls the function. Arrays need no special alignment, and may overlap. A call that fails changes
 * nothing. $sharing */
int ${name}_run($parameters);

/* Writes the weights and the state as they are now. An old file is replaced whole or not at all. */
int ${name}_save(${name}_instance *instance, const char *path);

/* Ends the instance's threads and frees it. Null is allowed. */
void ${name}_close(${name}_instance *instance);

/* What a code means, as a constant string. */
const char *${name}_message(int code);

#ifdef __cplusplus
}
#endif

#endif
