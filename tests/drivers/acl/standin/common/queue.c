/* Streams, each of which runs its tasks later on a thread of its own. */
#include "common.h"

static void *work(void *argument) {
    Stream *stream = argument;
    pthread_mutex_lock(&lock);
    current_device = stream->device;
    while (stream->head || !stream->is_closing) {
        Task *task = stream->head;
        if (!task) {
            pause_until(-1);
            continue;
        }
        if (!stream->is_aborting) task->run(stream, task);
        stream->head = task->next;
        free(task);
        wake_all();
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

void enqueue(Stream *stream, Task task) {
    Task *copy = memcpy(malloc(sizeof task), &task, sizeof task);
    *(stream->head ? &stream->tail->next : &stream->head) = copy;
    stream->tail = copy;
    wake_all();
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
