/* The handle ledger, error texts, injected failures and the report at exit. */
#include "common.h"

__thread int current_device = -1;
static __thread char message[512], handed_out[512];
static __thread const char *current_call;
static Handle *handles;
static int misuses, blocked;
static long calls, until_failure;
static char failing_call[64], failed_call[64], call_log[1 << 16];
static size_t logged;
static bool is_logging;
static struct { const char *name; long count; } counts[256];

/* For the vendor's own timeouts, which STANDIN_SECOND speeds up. Zero seconds mean no limit. */
double deadline_after(double seconds) { return seconds ? now() + seconds * atof(getenv("STANDIN_SECOND") ?: "1") : -1; }

/* As `pause_until`, for a call that blocks its caller. Tests can wait until one does. */
void block_until(double deadline) { blocked++, pause_until(deadline), blocked--; }

int explain(int code, const char *text) {
    snprintf(message, sizeof message, "EE0001: %s: %s \xff", current_call, text);
    return code;
}

static void log_call(const char *name) {
    int index = 0;
    while (counts[index].name && counts[index].name != name) index++;
    counts[index].name = name, counts[index].count++;
    if (is_logging && logged + strlen(name) + 2 < sizeof call_log) logged += sprintf(call_log + logged, "%s ", name);
}

const char *take_message(void) {
    acquire();
    log_call("take_message");
    relinquish();
    strcpy(handed_out, message);
    message[0] = 0;
    return handed_out[0] ? handed_out : NULL;
}

int misuse(int code, const char *text) {
    misuses++;
    return explain(code, text);
}

int begin_call(const char *name, int injected_status) {
    acquire();
    log_call(current_call = name);
    const char *stub = getenv("STANDIN_STUB"), *first = getenv("STANDIN_FAIL_AT");
    if (stub) return atoi(stub) ? atoi(stub) : -1;
    if (first ? ++calls == atol(first) : !strcmp(name, failing_call) && --until_failure == 0) {
        snprintf(failed_call, sizeof failed_call, "%s", name);
        return explain(injected_status, "injected failure");
    }
    return 0;
}

void leave(int *unused) { relinquish(); }

void *track(enum Kind kind, void *address, size_t nbytes) {
    Handle *handle = malloc(sizeof *handle);
    *handle = (Handle){handles, kind, current_device, address, nbytes};
    handles = handle;
    return address;
}

/* Finds the handle that begins at, or whose memory holds, an address. */
Handle *find(enum Kind kind, const void *address) {
    for (Handle *handle = handles; handle; handle = handle->next)
        if (handle->kind == kind && (uintptr_t)address - (uintptr_t)handle->address < (handle->nbytes ?: 1))
            return handle;
    return NULL;
}

bool untrack(enum Kind kind, const void *address) {
    for (Handle **link = &handles; *link; link = &(*link)->next)
        if ((*link)->kind == kind && (*link)->address == address) {
            Handle *handle = *link;
            *link = handle->next;
            free(handle);
            return true;
        }
    return false;
}

Handle *standin_handles(void) { return handles; }
int standin_blocked(void) { return blocked; }
void standin_start_log(void) { is_logging = true, call_log[logged = 0] = 0; }
const char *standin_end_log(void) { return is_logging = false, call_log; }
int standin_misuses(void) { return misuses; }
const char *standin_failed_call(void) { return failed_call; }

/* Have the nth call of a function from now on fail. */
void standin_fail(const char *name, int nth) {
    snprintf(failing_call, sizeof failing_call, "%s", name);
    until_failure = nth, failed_call[0] = 0;
}

int standin_count(const char *name) {
    for (int index = 0; counts[index].name; index++)
        if (!strcmp(counts[index].name, name)) return counts[index].count;
    return 0;
}

int standin_live(void) {
    int count = 0;
    for (Handle *handle = handles; handle; handle = handle->next) count++;
    return count;
}

__attribute__((destructor)) static void report(void) {
    FILE *file = getenv("STANDIN_REPORT") ? fopen(getenv("STANDIN_REPORT"), "a") : NULL;
    if (file) fprintf(file, "%d live, %d misuses\n", standin_live() + count_references(), misuses), fclose(file);
}
