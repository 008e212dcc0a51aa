/* Host callbacks. Each is three tasks: notify the host, wait for the subscription's one flag, and reset that flag. */
#include "standin.h"

typedef struct Subscription {
    uint64_t thread;
    Task *reports; /* the callbacks that the host has been notified of */
    bool has_returned, is_running;
} Subscription;

static void notify(Stream *stream, Task *task) {
    Task **link = &stream->subscription->reports;
    while (*link) link = &(*link)->next;
    *link = malloc(sizeof *task);
    **link = (Task){.a = task->a, .b = task->b};
}

static void await_return(Stream *stream, Task *task) {
    while (!stream->subscription->has_returned && !stream->is_aborting) pause_until(-1);
}

static void reset(Stream *stream, Task *task) { stream->subscription->has_returned = false; }

static bool has_callback_tasks(Stream *stream) {
    for (Task *task = stream->head; task; task = task->next)
        if (task->run == notify || task->run == await_return || task->run == reset) return true;
    return false;
}

int aclrtSubscribeReport(uint64_t thread, Stream *stream) {
    ENTER(true, status);
    REQUIRE_STREAM(stream);
    REQUIRE(!stream->subscription, 107011);
    stream->subscription = calloc(1, sizeof(Subscription));
    return stream->subscription->thread = thread, 0;
}

int aclrtUnSubscribeReport(uint64_t thread, Stream *stream) {
    ENTER(true, status);
    REQUIRE_STREAM(stream);
    REQUIRE(stream->subscription && stream->subscription->thread == thread, 107012);
    while (has_callback_tasks(stream)) block_until(-1);
    REQUIRE(!stream->subscription->is_running, 107012); /* its report is in the queue that this call frees */
    return stream->subscription = NULL, 0;
}

int aclrtLaunchCallback(void *function, void *argument, int blocks, Stream *stream) {
    ENTER(true, status);
    REQUIRE_STREAM(stream);
    REQUIRE(stream->subscription, 107015);
    REQUIRE(blocks == 1, BAD_ARGUMENT); /* the other kind is not modelled */
    return enqueue(stream, (Task){.run = notify, .a = function, .b = argument})
               ?: enqueue(stream, (Task){.run = await_return}) ?: enqueue(stream, (Task){.run = reset});
}

int aclrtProcessReport(int ms) {
    ENTER(true, status);
    REQUIRE(ms > 0 || ms == -1, BAD_ARGUMENT);
    double deadline = ms < 0 ? -1 : now() + ms / 1e3;
    do
        for (Handle *handle = standin_handles(); handle; handle = handle->next) {
            Subscription *own = handle->kind == STREAM ? ((Stream *)handle->address)->subscription : NULL;
            if (!own || own->thread != (uint64_t)pthread_self() || !own->reports) continue;
            Task *report = own->reports;
            own->reports = report->next, own->is_running = true;
            relinquish();
            ((void (*)(void *))report->a)(report->b);
            acquire();
            own->is_running = false, own->has_returned = true; /* even if an abort has dropped the wait and the reset */
            return free(report), wake_all(), 0;
        }
    while (pause_until(deadline));
    return 507012;
}
