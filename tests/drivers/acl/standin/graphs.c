/* Graph capture and replay. Captured tasks are stored, and each replay runs them on streams of the graph's own. */
#include "standin.h"

enum { GLOBAL, THREAD_LOCAL, RELAXED };
enum { INVALIDATED = 507903 };

typedef struct {
    Stream *captured, *runner;
    Task *tasks;
    int count;
    int clock[BRANCHES]; /* how many tasks of each branch, apart from records, come before its end */
} Branch;

struct Graph { /* never freed: records point to it */
    int mode, device, width;
    pthread_t thread;
    bool is_capturing, is_invalid, is_running;
    Branch branches[BRANCHES];
};

static Branch *branch_of(Stream *stream) {
    Branch *branch = stream->capture->branches;
    while (branch->captured != stream) branch++;
    return branch;
}

static void join(Graph *graph, Stream *stream) { graph->branches[graph->width++].captured = stream, stream->capture = graph; }

int invalidate(Graph *graph, int code) { return graph->is_invalid |= graph->is_capturing, code; }
bool is_captured(Record *record) { return record && record->graph && find(GRAPH, record->graph); }

int capture_task(Stream *stream, Task task) {
    if (stream->capture->is_invalid) return explain(INVALIDATED, "an earlier error has invalidated the capture");
    Branch *branch = branch_of(stream);
    branch->tasks = realloc(branch->tasks, ++branch->count * sizeof task);
    task.is_captured = true, branch->tasks[branch->count - 1] = task;
    return branch->clock[branch - stream->capture->branches] += task.run != complete_record, 0;
}

void capture_record(Stream *stream, Record *record) {
    record->graph = stream->capture;
    memcpy(record->clock, branch_of(stream)->clock, sizeof record->clock);
}

int capture_wait(Stream *stream, Record *record) {
    Graph *graph = record->graph;
    if (!graph) return stream->capture ? misuse(invalidate(stream->capture, 107024), "the event is outside the capture") : 0;
    REQUIRE(graph->is_capturing, 107028);
    REQUIRE(stream->capture || graph->width < BRANCHES, 207008);
    if (!stream->capture) join(graph, stream);
    REQUIRE(stream->capture == graph, invalidate(stream->capture, 107032));
    int *clock = branch_of(stream)->clock;
    for (int index = 0; index < BRANCHES; index++) clock[index] = fmax(clock[index], record->clock[index]);
    return 0;
}

int check_blocking_copy(void) {
    for (Handle *handle = standin_handles(); handle; handle = handle->next) {
        Graph *graph = handle->address;
        if (handle->kind == GRAPH && graph->is_capturing && graph->mode != RELAXED)
            REQUIRE(graph->mode == THREAD_LOCAL && graph->thread != pthread_self(), invalidate(graph, 107030));
    }
    return 0;
}

int aclmdlRICaptureBegin(Stream *stream, int mode) {
    ENTER(true, status);
    REQUIRE_STREAM(stream);
    if (!strcmp(aclrtGetSocName(), "Ascend910B")) return explain(207000, "this chip has no capture");
    REQUIRE(!stream->capture, 107027);
    REQUIRE(mode >= GLOBAL && mode <= RELAXED, BAD_ARGUMENT);
    Graph *graph = track(GRAPH, malloc(sizeof *graph), 0);
    *graph = (Graph){mode, current_device, .thread = pthread_self(), .is_capturing = true};
    return join(graph, stream), 0;
}

int aclmdlRICaptureGetInfo(Stream *stream, int *state, Graph **graph) {
    ENTER(true, status);
    REQUIRE_STREAM(stream);
    return *graph = stream->capture, *state = *graph ? 1 + (*graph)->is_invalid : 0, 0;
}

int aclmdlRICaptureEnd(Stream *stream, Graph **result) {
    ENTER(true, status);
    REQUIRE_STREAM(stream);
    Graph *graph = stream->capture;
    REQUIRE(graph, 107029);
    REQUIRE(graph->branches->captured == stream, 107036);
    REQUIRE(graph->mode == RELAXED || graph->thread == pthread_self(), 107038);
    graph->is_capturing = false, *result = NULL;
    for (int index = 0; index < graph->width; index++) {
        graph->branches[index].captured->capture = NULL;
        if (graph->branches->clock[index] < graph->branches[index].clock[index]) status = 107025;
    }
    if (graph->is_invalid || status) return untrack(GRAPH, graph), explain(graph->is_invalid ? INVALIDATED : status, "no graph");
    for (Branch *branch = graph->branches; branch < graph->branches + graph->width; branch++)
        (branch->runner = create_stream())->subscription = branch->captured->subscription;
    return *result = graph, 0;
}

static bool is_busy(Graph *graph) {
    for (int index = 0; index < graph->width; index++)
        if (graph->branches[index].runner->head) return true;
    return false;
}

static void replay(Stream *stream, Task *task) {
    Graph *graph = task->a;
    Branch *end = graph->branches + graph->width;
    if (!find(GRAPH, graph) || graph->is_running) {
        stream->error = misuse(507011, "the graph was destroyed, or is running on another stream");
        return;
    }
    graph->is_running = true;
    for (Branch *branch = graph->branches; branch < end; branch++)
        for (Task *next = branch->tasks; next < branch->tasks + branch->count; next++) {
            if (next->run == complete_record) ((Record *)next->a)->is_done = false;
            append(branch->runner, *next);
        }
    while (is_busy(graph) && !stream->is_aborting && !device_error[stream->device]) pause_until(-1);
    for (Branch *branch = graph->branches; branch < end; branch++) branch->runner->is_aborting = true;
    for (Branch *branch = graph->branches; branch < end; branch++) {
        drain(branch->runner, true);
        stream->error = stream->error ?: branch->runner->error, branch->runner->error = 0;
    }
    graph->is_running = false;
}

int aclmdlRIExecuteAsync(Graph *graph, Stream *stream) {
    ENTER(true, status);
    REQUIRE_STREAM(stream);
    REQUIRE_NOT_CAPTURING(stream);
    REQUIRE(find(GRAPH, graph) && graph->device == stream->device, BAD_HANDLE);
    REQUIRE(!graph->is_capturing, 107026);
    for (Branch *branch = graph->branches; branch < graph->branches + graph->width; branch++)
        REQUIRE(!branch->runner->subscription || branch->runner->subscription == branch->captured->subscription, 107015);
    return enqueue(stream, (Task){.run = replay, .a = graph});
}

int aclmdlRIDestroy(Graph *graph) {
    ENTER(true, status);
    REQUIRE(find(GRAPH, graph), BAD_HANDLE);
    REQUIRE(!graph->is_capturing, 107026);
    REQUIRE(!graph->is_running, 107037);
    for (int index = 0; index < graph->width; index++) destroy_stream(graph->branches[index].runner, false);
    return !untrack(GRAPH, graph);
}
