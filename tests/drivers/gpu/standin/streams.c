/* Streams and events. */
#include "standin.h"

typedef struct { bool is_done; double time; } Record; /* never freed: queued waits keep the one they saw */
typedef struct { int device; unsigned flags; Record *record; } Event;

const int stream_capacity = 1024, aborted_status = UNKNOWN;
static Stream *shared_queues[DEVICES];
static long launched[DEVICES], finished[DEVICES];

int capture_task(Stream *stream, Task task) { abort(); }

int check_stream(UserStream *stream) {
    REQUIRE(find(STREAM, stream) && stream->device == current_device, BAD_HANDLE);
    REQUIRE(!stream->has_late_work, INVALID_VALUE);
    return 0;
}

static void run_for_user(Stream *queue, Task *wrapper) {
    Task *task = wrapper->a;
    if (!device_error[queue->device]) task->run(queue, task);
    if (queue->error) queue->error = 0, fault("the ranks' calls do not match");
    ((UserStream *)wrapper->b)->unfinished--, finished[queue->device]++;
    free(task);
}

int launch(UserStream *stream, Task task) {
    Task wrapper = {.run = run_for_user, .a = memcpy(malloc(sizeof task), &task, sizeof task), .b = stream};
    int status = enqueue(stream->queue, wrapper);
    return status ?: (stream->unfinished++, launched[stream->device]++, 0);
}

void wait_for_device(int device) {
    while (finished[device] < launched[device] && !device_error[device]) block_until(-1);
}

static Stream *create_queue(void) {
    Stream *queue = create_stream();
    return untrack(STREAM, queue), queue;
}

int cuStreamCreate(UserStream **result, unsigned flags) {
    ENTER(true, status);
    REQUIRE(flags == 1, INVALID_VALUE); /* any other would be ordered with the null stream */
    Stream **shared = &shared_queues[current_device];
    *result = track(STREAM, malloc(sizeof(UserStream)), 0);
    **result = (UserStream){getenv("STANDIN_ONE_QUEUE") ? (*shared = *shared ?: create_queue()) : create_queue(), current_device};
    return 0;
}

int cuStreamDestroy_v2(UserStream *stream) {
    ENTER(true, status);
    REQUIRE_STREAM(stream);
    while (stream->unfinished) block_until(-1); /* as HIP does */
    stream->queue->is_closing = !getenv("STANDIN_ONE_QUEUE");
    return wake_all(), !untrack(STREAM, stream);
}

int cuStreamQuery(UserStream *stream) {
    ENTER(true, status);
    REQUIRE(find(STREAM, stream) && stream->device == current_device, BAD_HANDLE);
    return stream->unfinished ? NOT_READY : 0;
}

int cuEventCreate(Event **result, unsigned flags) {
    ENTER(true, status);
    *result = track(EVENT, malloc(sizeof(Event)), 0);
    return **result = (Event){current_device, flags}, 0;
}

int cuEventDestroy_v2(Event *event) { ENTER(true, status); REQUIRE(untrack(EVENT, event), BAD_HANDLE); return free(event), 0; }

static void complete(Stream *queue, Task *task) { *(Record *)task->a = (Record){true, now()}; }

int cuEventRecord(Event *event, UserStream *stream) {
    ENTER(true, status);
    REQUIRE_STREAM(stream);
    REQUIRE(find(EVENT, event) && event->device == stream->device, BAD_HANDLE);
    return launch(stream, (Task){.run = complete, .a = event->record = calloc(1, sizeof(Record))});
}

static void await(Stream *queue, Task *task) {
    while (!((Record *)task->a)->is_done && !device_error[queue->device]) pause_until(-1);
}

/* As with the vendors, an event that was never recorded counts as done. */
int cuStreamWaitEvent(UserStream *stream, Event *event, unsigned flags) {
    ENTER(true, status);
    REQUIRE_STREAM(stream);
    REQUIRE(find(EVENT, event) && !flags, BAD_HANDLE);
    return event->record ? launch(stream, (Task){.run = await, .a = event->record}) : 0;
}

int cuEventQuery(Event *event) {
    ENTER(true, status);
    REQUIRE(find(EVENT, event), BAD_HANDLE);
    return event->record && !event->record->is_done ? NOT_READY : 0;
}

int hipEventElapsedTime(float *ms, Event *start, Event *end) {
    ENTER(true, status);
    REQUIRE(find(EVENT, start) && find(EVENT, end) && start->record && end->record && !((start->flags | end->flags) & 2), BAD_HANDLE);
    REQUIRE(start->record->is_done && end->record->is_done, NOT_READY);
    return *ms = (end->record->time - start->record->time) * 1e3, 0;
}

ALIKE(StreamQuery) ALIKE(StreamWaitEvent) ALIKE(EventRecord) ALIKE(EventQuery)
ALSO(hipStreamCreateWithFlags, cuStreamCreate) ALSO(hipStreamDestroy, cuStreamDestroy_v2)
ALSO(hipEventCreateWithFlags, cuEventCreate) ALSO(hipEventDestroy, cuEventDestroy_v2)
ALSO(cuEventElapsedTime, hipEventElapsedTime) /* as before CUDA 12.8, which added _v2 */
