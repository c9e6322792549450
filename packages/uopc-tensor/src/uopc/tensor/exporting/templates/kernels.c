/* $mark
 *
 * A function of tensors for $isa: its kernels, the order to call them in, and the code that does.
 *
 *     cc -O2 -fwrapv -fno-strict-aliasing -fno-math-errno $name.c main.c -lm -pthread
 *
 * It needs gcc or clang. Define UOPC_NO_THREADS to build without pthreads.
 */

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__
#error "these kernels need IEEE arithmetic; build this file without -ffast-math and -Ofast"
#endif
#if !($architecture)
#error "these kernels are for $isa; use a compiler for that, or export for another target"
#endif

/* An expression must round the same way in every kernel. */
#ifdef __clang__
#pragma clang fp contract(off)
#else
#pragma GCC optimize("fp-contract=off", "wrapv", "no-strict-aliasing")
#endif

#include "$name.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifndef UOPC_NO_THREADS
#include <pthread.h>
#include <sched.h>
#endif

/* ---- The kernels. Each call does one chunk of a kernel's work. ---- */

typedef void Kernel(void *const *arguments, char *scratch, long long chunk);

/* Style is no concern here, and a lane that is masked off may be unset or outside its array. */
#pragma GCC diagnostic push
#ifdef __clang__
#pragma clang diagnostic ignored "-Weverything"
#else
#pragma GCC diagnostic ignored "-Warray-bounds"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmisleading-indentation"
#pragma GCC diagnostic ignored "-Wparentheses"
#pragma GCC diagnostic ignored "-Wtype-limits"
#pragma GCC diagnostic ignored "-Wunused-function"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wunused-variable"
#endif
$enable
$kernels
$disable
#pragma GCC diagnostic pop

/* ---- The plan. ---- */

/* Memory is counted from a base. The arrays of a call are the bases from ARRAY on. */
enum { WEIGHTS, WORKSPACE, ARRAY };

typedef struct { int base; size_t offset; } Address;
typedef struct { int to; size_t to_offset; int from; size_t from_offset, nbytes; } Copy;
typedef struct { size_t offset, nbytes; } Stored;

/* Its `count` arguments start at `first`. If it has an `error`, it sets its first one to fail. */
typedef struct { Kernel *kernel; long long chunks; int first, count, error; } Launch;

$tables

static bool cpu_is_able(void) { return $able; }

