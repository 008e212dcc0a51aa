/* Streams and events. */
#include "standin.h"

typedef struct { int device; uint32_t flags; Record *record; } Event;

const int stream_capacity = 2013, aborted_status = 107023;
static int expiries; /* CANN logs each wait that expires as an error */

int standin_expiries(void) { return expiries; }

int check_stream(Stream *stream) {
    REQUIRE(find(STREAM, stream), BAD_HANDLE);
    REQUIRE(stream->device == current_device, WRONG_CONTEXT);
    return 0;
}

int aclrtCreateStream(Stream **result) {
    ENTER(true, status);
    return *result = create_stream(), 0;
}

static int destroy(Stream *stream, bool kills) {
    REQUIRE_NOT_CAPTURING(stream);
    REQUIRE(!stream->subscription, 107011);
    return destroy_stream(stream, kills), 0;
}

int aclrtDestroyStream(Stream *stream) { ENTER(true, status); REQUIRE_STREAM(stream); return destroy(stream, false); }
int aclrtDestroyStreamForce(Stream *stream) { ENTER(true, status); REQUIRE_STREAM(stream); return destroy(stream, true); }
int aclrtStreamAbort(Stream *stream) { ENTER(true, status); REQUIRE_STREAM(stream); return getenv("STANDIN_NO_ABORT") ? 207000 : (drain(stream, true), 0); }

int aclrtStreamQuery(Stream *stream, int *is_busy) {
    ENTER(true, status);
    REQUIRE_STREAM(stream);
    REQUIRE_NOT_CAPTURING(stream);
    REQUIRE_HEALTHY(stream->device);
    return *is_busy = stream->head != NULL, 0;
}

int aclrtSynchronizeStreamWithTimeout(Stream *stream, int ms) {
    ENTER(true, status);
    REQUIRE(find(STREAM, stream), BAD_HANDLE);
    REQUIRE_NOT_CAPTURING(stream);
    REQUIRE(ms > 0 || ms == -1, BAD_ARGUMENT);
    for (double deadline = ms < 0 ? -1 : now() + ms / 1e3; stream->head && !device_error[stream->device];) {
        if (stream->is_aborting) return 107023;
        if (!pause_until(deadline) && stream->head) return expiries++, 507046;
    }
    REQUIRE_HEALTHY(stream->device);
    int error = stream->error;
    return stream->error = 0, error;
}

int aclrtCreateEventExWithFlag(Event **result, uint32_t flags) {
    ENTER(true, status);
    REQUIRE(flags && !(flags & ~0xb), BAD_ARGUMENT);
    *result = track(EVENT, malloc(sizeof(Event)), 0);
    return **result = (Event){current_device, flags, NULL}, 0;
}

int aclrtDestroyEvent(Event *event) {
    ENTER(true, status);
    REQUIRE(find(EVENT, event), BAD_HANDLE);
    REQUIRE_NOT_CAPTURED(event);
    return untrack(EVENT, event), free(event), 0;
}

void complete_record(Stream *stream, Task *task) { ((Record *)task->a)->is_done = true, ((Record *)task->a)->time = now(); }

int aclrtRecordEvent(Event *event, Stream *stream) {
    ENTER(true, status);
    REQUIRE_STREAM(stream);
    REQUIRE(find(EVENT, event) && event->device == stream->device, BAD_ARGUMENT);
    if (event->record && event->record->graph != stream->capture) REQUIRE_NOT_CAPTURED(event);
    event->record = calloc(1, sizeof(Record));
    if (stream->capture) capture_record(stream, event->record);
    return enqueue(stream, (Task){.run = complete_record, .a = event->record});
}

static void await(Stream *stream, Task *task) {
    while (!((Record *)task->a)->is_done && !stream->is_aborting) pause_until(-1);
}

int aclrtStreamWaitEvent(Stream *stream, Event *event) {
    ENTER(true, status);
    REQUIRE_STREAM(stream);
    REQUIRE(find(EVENT, event) && event->device == stream->device, BAD_ARGUMENT);
    REQUIRE(event->flags & 1, 207000);
    if (!event->record) return 0;
    return capture_wait(stream, event->record) ?: enqueue(stream, (Task){.run = await, .a = event->record});
}

int aclrtQueryEventStatus(Event *event, int *is_complete) {
    ENTER(true, status);
    REQUIRE(find(EVENT, event), BAD_HANDLE);
    REQUIRE_NOT_CAPTURED(event);
    REQUIRE_HEALTHY(event->device);
    return *is_complete = !event->record || event->record->is_done, 0;
}

int aclrtSynchronizeEventWithTimeout(Event *event, int ms) {
    ENTER(true, status);
    REQUIRE(find(EVENT, event), BAD_HANDLE);
    REQUIRE(ms > 0 || ms == -1, BAD_ARGUMENT);
    REQUIRE_NOT_CAPTURED(event);
    Record *record = event->record;
    for (double deadline = ms < 0 ? -1 : now() + ms / 1e3; record && !record->is_done && !device_error[event->device];)
        if (!pause_until(deadline) && !record->is_done) return expiries++, 507047;
    REQUIRE_HEALTHY(event->device);
    return 0;
}

int aclrtEventElapsedTime(float *ms, Event *start, Event *end) {
    ENTER(true, status);
    REQUIRE(find(EVENT, start) && find(EVENT, end) && start->record && end->record, 507000);
    REQUIRE_NOT_CAPTURED(start);
    REQUIRE_NOT_CAPTURED(end);
    REQUIRE(start->flags & end->flags & 8 && start->record->is_done && end->record->is_done, 107006);
    return *ms = (end->record->time - start->record->time) * 1e3, 0;
}
