/* A strict stand-in for CANN's libraries, written from their documented behaviour and from how their source blocks,
 * times out and fails. It runs on the CPU. Device addresses are tagged, so a host that touches one crashes.
 *
 * RELEASE is 81 or 85. The environment may set:
 *   STANDIN_SOC             the chip's name
 *   STANDIN_FAIL_AT         fail the nth call
 *   STANDIN_STUB            the status of every call, as link-time stubs have
 *   STANDIN_REPORT          a file that gets the number of live handles and of misuses at exit
 *   STANDIN_SECOND          how long a second of HCCL's own timeouts lasts
 *   STANDIN_NO_ABORT        refuse to abort a stream, as chips before A2 do
 *   STANDIN_NO_PEERS        let no device reach another's memory
 *   STANDIN_LINK_DOWN       report a link error
 *   STANDIN_ALLTOALL_SYNCS  synchronize the stream in every all-to-all, as A2 does outside one mesh
 *   STANDIN_DESTROY_HANGS   never return from HcclCommDestroy on rank 0
 */
#pragma once
#include "../../standin/common.h"

enum { BAD_ARGUMENT = 107000, NO_CONTEXT = 107002, WRONG_CONTEXT = 107003, BAD_HANDLE = 107017, BROKEN = 507899 };

#define BRANCHES 16
typedef struct Graph Graph;

/* One recording of an event. It is never freed: queued waits keep the one they saw. */
typedef struct {
    bool is_done;
    double time;
    Graph *graph;        /* if it was captured */
    int clock[BRANCHES]; /* then: how many tasks of each branch come before it */
} Record;

void complete_record(Stream *stream, Task *task);
void capture_record(Stream *stream, Record *record);
int capture_wait(Stream *stream, Record *record);
int invalidate(Graph *graph, int code);
bool is_captured(Record *record);
int check_blocking_copy(void);
int check_stream(Stream *stream);
bool is_device_range(const void *address, size_t nbytes);
const char *aclrtGetSocName(void);
bool is_before_a2(void);
bool is_live_tensor(Tensor *tensor);
int64_t offset_of(const Tensor *tensor, int64_t position);

#define REQUIRE_HEALTHY(device) \
    if (device_error[device]) return explain(device_error[device], "the device has failed")
#define REQUIRE_NOT_CAPTURING(stream) \
    if ((stream)->capture) return misuse(invalidate((stream)->capture, 107027), "the stream is capturing")
#define REQUIRE_NOT_CAPTURED(event) \
    if (is_captured((event)->record)) return misuse(invalidate((event)->record->graph, 107028), "the event is in a graph")
#define REQUIRE_STREAM(stream) \
    if ((status = check_stream(stream))) return status
