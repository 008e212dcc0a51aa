/* The one lock, waiting for a change, and the memory that ranks share.
 *
 * STANDIN_SHARED names a file that the processes of a job all map at one address. They then share the lock too.
 */
#include "common.h"
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define ARENA ((char *)0x200000000000)
#define ARENA_BYTES ((size_t)16 << 30)
#define PAGE 4096

typedef struct { pthread_mutex_t lock; uint32_t changes; size_t used; } Shared;
static Shared own = {PTHREAD_MUTEX_INITIALIZER}, *shared = &own;

__attribute__((constructor)) static void map_arena(void) {
    if (!getenv("STANDIN_SHARED")) return;
    int file = open(getenv("STANDIN_SHARED"), O_RDWR | O_CREAT, 0600);
    if (flock(file, LOCK_EX) || ftruncate(file, ARENA_BYTES)) abort();
    shared = mmap(ARENA, ARENA_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED_NOREPLACE | MAP_NORESERVE, file, 0);
    if (!shared->used) {
        pthread_mutexattr_t attributes;
        pthread_mutexattr_init(&attributes);
        pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
        pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
        pthread_mutex_init(&shared->lock, &attributes);
        shared->used = PAGE;
    }
    flock(file, LOCK_UN), close(file);
}

void *allocate_shared(size_t nbytes) {
    if (shared == &own) return mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return ARENA + __atomic_fetch_add(&shared->used, (nbytes + PAGE - 1) / PAGE * PAGE, __ATOMIC_RELAXED);
}

void acquire(void) {
    if (pthread_mutex_lock(&shared->lock) == EOWNERDEAD) pthread_mutex_consistent(&shared->lock);
}

void relinquish(void) { pthread_mutex_unlock(&shared->lock); }

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

/* A condition variable would not survive a process that ends while it waits. */
void wake_all(void) { shared->changes++, syscall(SYS_futex, &shared->changes, FUTEX_WAKE, INT_MAX); }

bool pause_until(double deadline) {
    struct timespec time = {(time_t)deadline, (long)(fmod(deadline, 1) * 1e9)};
    uint32_t seen = shared->changes;
    relinquish();
    syscall(SYS_futex, &shared->changes, FUTEX_WAIT_BITSET | FUTEX_CLOCK_REALTIME, seen, deadline < 0 ? NULL : &time, NULL,
            FUTEX_BITSET_MATCH_ANY);
    acquire();
    return deadline < 0 || now() < deadline;
}
