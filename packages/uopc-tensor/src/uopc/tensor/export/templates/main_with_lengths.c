/* $mark
 *
 * An example of calling $name.c. Once you have edited it, export leaves it alone.
 *
 *     ./a.out $usage
 *
 * Each file holds the raw elements of an input at those lengths. Without files, the inputs are zeros,
 * and without lengths, they have those of an example. Each output is printed on a line.
 */

#include "$name.h"

#include <stdio.h>
#include <stdlib.h>

enum { LENGTHS = $length_count, INPUTS = $inputs };

static void require(bool ok, const char *subject, const char *problem) {
    if (ok) return;
    fprintf(stderr, "%s: %s\n", subject, problem);
    exit(1);
}

static void check(int code) { require(code == ${NAME}_OK, "$name", ${name}_message(code)); }

static int64_t number(const char *text) {
    char *end;
    long long value = strtoll(text, &end, 10);
    require(*text && !*end, text, "is not a length");
    return value;
}

/* Zeros, or the contents of a file if there is a path. */
static void *array(size_t count, size_t itemsize, const char *path) {
    void *elements = calloc(count + 1, itemsize);
    require(elements != NULL, "$name", "out of memory");
    if (!path) return elements;
    FILE *file = fopen(path, "rb");
    require(file != NULL, path, "cannot be opened");
    require(fread(elements, itemsize, count + 1, file) == count, path, "does not fit the lengths");
    fclose(file);
    return elements;
}

int main(int argc, char **argv) {
    bool has_files = argc == 1 + LENGTHS + INPUTS;
    require(argc == 1 || argc == 1 + LENGTHS || has_files, "usage", "./a.out $usage");
    ${name}_lengths lengths = {$example_lengths};
    if (argc > 1) lengths = (${name}_lengths){$given_lengths};
    ${name}_sizes sizes;
    check(${name}_measure(lengths, &sizes));
$arrays

    ${name}_instance *instance;
    check(${name}_open(&instance, "$name.safetensors", 0));
    check(${name}_run($arguments));
$printing
$saving    ${name}_close(instance);
$freeing
    return 0;
}
