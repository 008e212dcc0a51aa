/* Streams, each of which runs its tasks later on a thread of its own. */
#include "common.h"

bool stops_on_failure[DEVICES];
int device_error[DEVICES];

static void *work(void *argument) {
    Stream *stream = argument;
    acquire();
    current_device = stream->device;
    while (stream->head || !stream->is_closing) {
        Task *task = stream->head;
        if (!task || (stream->error && device_error[stream->device] && !stream->is_aborting)) {
            pause_until(-1);
            continue;
        }
        if (!stream->is_aborting) task->run(stream, task);
        if (stops_on_failure[stream->device] && !device_error[stream->device]) device_error[stream->device] = stream->error;
        stream->head = task->next, stream->depth--;
        free(task);
        wake_all();
    }
    relinquish();
    return NULL;
}

void append(Stream *stream, Task task) {
    Task *copy = memcpy(malloc(sizeof task), &task, sizeof task);
    *(stream->head ? &stream->tail->next : &stream->head) = copy;
    stream->tail = copy, stream->depth++, copy->next = NULL;
    wake_all();
}

int enqueue(Stream *stream, Task task) {
    if (stream->capture) return capture_task(stream, task);
    while (stream->depth >= stream_capacity && !stream->is_aborting && !device_error[stream->device]) block_until(-1);
    if (device_error[stream->device]) return explain(device_error[stream->device], "the device has failed");
    if (stream->is_aborting) return explain(aborted_status, "the stream is being aborted");
    return append(stream, task), 0;
}

void drain(Stream *stream, bool kills) {
    stream->is_aborting = kills;
    wake_all();
    while (stream->head) pause_until(-1);
    stream->is_aborting = false;
}

Stream *create_stream(void) {
    Stream *stream = track(STREAM, calloc(1, sizeof *stream), 0);
    stream->device = current_device;
    pthread_create(&stream->worker, NULL, work, stream);
    pthread_detach(stream->worker);
    return stream;
}

void destroy_stream(Stream *stream, bool kills) {
    drain(stream, kills);
    stream->is_closing = untrack(STREAM, stream);
    wake_all();
}
