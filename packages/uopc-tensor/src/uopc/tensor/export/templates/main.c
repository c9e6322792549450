/* $mark
 *
 * An example of calling $name.c. Once you have edited it, export leaves it alone.
 *
 *     ./a.out $usage
 *
 * Each file holds the raw elements of an input, for one call after another. Without files, there is
 * one call on zeros. Each output of each call is printed on a line.
 */

#include "$name.h"

#include <stdio.h>
#include <stdlib.h>

enum { INPUTS = $inputs };

static void require(bool ok, const char *subject, const char *problem) {
    if (ok) return;
    fprintf(stderr, "%s: %s\n", subject, problem);
    exit(1);
}

static void check(int code) { require(code == ${NAME}_OK, "$name", ${name}_message(code)); }

$arrays

static struct { void *array; size_t nbytes; FILE *file; } inputs[] = {
$listed    {NULL, 0, NULL},
};

int main(int argc, char **argv) {
    require(argc == 1 || argc == 1 + INPUTS, "usage", "./a.out $usage");
    for (int at = 1; at < argc; at++) {
        inputs[at - 1].file = fopen(argv[at], "rb");
        require(inputs[at - 1].file != NULL, argv[at], "cannot be opened");
    }

    ${name}_instance *instance;
    check(${name}_open(&instance, "$name.safetensors", 0));
    for (bool more = true; more;) {
        more = false;
        for (int at = 1; at < argc; at++) {
            FILE *file = inputs[at - 1].file;
            size_t nbytes = inputs[at - 1].nbytes;
            size_t found = fread(inputs[at - 1].array, 1, nbytes, file);
            require(found == nbytes, argv[at], "is too short, or another file is too long");
            if (nbytes && ungetc(getc(file), file) != EOF) more = true;
        }
        check(${name}_run($arguments));
$printing
    }
$saving    ${name}_close(instance);
    return 0;
}
