/* Stops a kernel in its midst on Ctrl-C, on every thread, at no cost to the kernel's loops.
 *
 * Python acts on a signal only between calls. So while the main thread runs a plan, a handler here
 * stands in front of Python's. It passes SIGINT on, and sends STOP_SIGNAL to each thread that is in
 * one of the plan's kernels. The thread's handler then jumps out. A kernel holds no lock and owns
 * no memory, so it leaves only unfinished results behind.
 */

#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>

enum {
    MAX_THREADS = 1024,
    APART = 128,          /* Some processors fetch cache lines in pairs. */
    STOP_SIGNAL = SIGURG, /* It is ignored by default, so one that arrives late does no harm. */
};

/* A thread's way out of a kernel. It is not thread-local, which a handler could not safely read. */
typedef struct {
    _Alignas(APART) atomic_int open;
    _Atomic pthread_t thread;
    sigjmp_buf jump;
} Exit;

static Exit exits[MAX_THREADS];
static struct {
    _Alignas(APART) atomic_int asked;
    atomic_int holds_interrupt, holds_stop; /* Whether each of the actions below is to go back. */
    struct sigaction interrupt, stop;
    sigset_t mask; /* The caller's. A jump out of another signal's handler leaves that blocked. */
} stopping;

static void leave_kernel(int number) {
    (void)number;
    for (Exit *way = exits; stopping.asked && way < exits + MAX_THREADS; way++)
        if (way->open && pthread_equal(way->thread, pthread_self())) {
            way->open = 0;
            siglongjmp(way->jump, 1);
        }
}

/* Neither handler blocks its signal, since the jump would leave it blocked. */
static void on_interrupt(int number, siginfo_t *information, void *context) {
    int error = errno;
    if (stopping.interrupt.sa_flags & SA_SIGINFO)
        stopping.interrupt.sa_sigaction(number, information, context);
    else
        stopping.interrupt.sa_handler(number);
    struct sigaction action = {.sa_handler = leave_kernel, .sa_flags = SA_NODEFER | SA_RESTART};
    if (!atomic_exchange(&stopping.holds_stop, 1)) sigaction(STOP_SIGNAL, &action, &stopping.stop);
    /* A thread opens its exit and then reads `asked`, so either it sees that or we see the exit. */
    stopping.asked = 1;
    for (Exit *way = exits; way < exits + MAX_THREADS; way++)
        if (way->open && !pthread_equal(way->thread, pthread_self()))
            pthread_kill(way->thread, STOP_SIGNAL);
    errno = error;
    leave_kernel(number);
}

/* Returns whether Ctrl-C will set `stopping.asked`. It will not if it is ignored, or is fatal. */
static int watch_for_interrupt(void) {
    struct sigaction action = {.sa_sigaction = on_interrupt, .sa_flags = SA_SIGINFO | SA_NODEFER};
    struct sigaction found;
    if (sigaction(SIGINT, 0, &found) || found.sa_handler == SIG_IGN || found.sa_handler == SIG_DFL)
        return 0;
    /* Another thread may save our handler and put it back after the run, as `system` does. */
    if (found.sa_sigaction != on_interrupt) stopping.interrupt = found;
    pthread_sigmask(SIG_SETMASK, 0, &stopping.mask);
    action.sa_flags |= stopping.interrupt.sa_flags & (SA_RESTART | SA_ONSTACK);
    stopping.asked = 0;
    stopping.holds_interrupt = 1;
    return !sigaction(SIGINT, &action, 0);
}

static void end_watch(void) {
    if (stopping.holds_interrupt) sigaction(SIGINT, &stopping.interrupt, 0);
    stopping.holds_interrupt = 0;
    if (atomic_exchange(&stopping.holds_stop, 0)) sigaction(STOP_SIGNAL, &stopping.stop, 0);
}

/* Another thread may fork during a run, of which the child has no part. */
static void forget_watch(void) {
    if (!stopping.holds_interrupt) return;
    end_watch();
    for (Exit *way = exits; way < exits + MAX_THREADS; way++) way->open = 0;
}
