// Touching a mapped page of a file that was truncated, or whose disk fails, raises SIGBUS. This makes it a result.
#include <setjmp.h>
#include <signal.h>

#include "kernel.h"

static _Thread_local sigjmp_buf *volatile escape;
static _Thread_local volatile bool passing_on;
static struct sigaction displaced;

static void pass_on(int number, siginfo_t *info, void *context) {
    bool is_default = displaced.sa_handler == SIG_DFL;
    // The displaced handler may have displaced us in its turn, and then sends the signal back.
    bool came_back = passing_on;
    if (!is_default && displaced.sa_handler != SIG_IGN && !came_back) {
        passing_on = true;
        if (displaced.sa_flags & SA_SIGINFO) displaced.sa_sigaction(number, info, context);
        else displaced.sa_handler(number);
        passing_on = false;
    }
    bool is_fault = info->si_code == BUS_ADRALN || info->si_code == BUS_ADRERR || info->si_code == BUS_OBJERR;
    if (is_default || came_back || is_fault) {  // returning from a fault would only repeat it
        signal(number, SIG_DFL);
        raise(number);
    }
}

static void on_bus_error(int number, siginfo_t *info, void *context) {
    if (escape) siglongjmp(*escape, 1);
    pass_on(number, info, context);
}

void claim_bus_errors(void) {
    // Asked before every plan, since trainers install handlers (faulthandler's, absl's) whenever they like.
    struct sigaction current;
    sigaction(SIGBUS, NULL, &current);
    if (current.sa_sigaction == on_bus_error && (current.sa_flags & SA_SIGINFO)) return;
    displaced = current;
    struct sigaction ours = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK};
    sigemptyset(&ours.sa_mask);
    sigaction(SIGBUS, &ours, NULL);
}

bool survives_bus_errors(void (*work)(void *), void *argument) {
    sigset_t bus, blocked;
    sigemptyset(&bus);
    sigaddset(&bus, SIGBUS);
    pthread_sigmask(SIG_UNBLOCK, &bus, &blocked);  // a fault that is blocked kills the process
    sigjmp_buf here;
    volatile bool finished = false;
    if (!sigsetjmp(here, 0)) {
        escape = &here;
        work(argument);
        finished = true;
    }
    escape = NULL;
    if (!finished || sigismember(&blocked, SIGBUS)) pthread_sigmask(SIG_SETMASK, &blocked, NULL);
    return finished;
}
