/* A stand-in for the libraries of CUDA and HIP, as hostile as their manuals allow. One library has both vendors' names.
 * It runs on the CPU. Device addresses are tagged, so a host that touches one crashes.
 *
 * Freeing memory and loading a module wait for the whole device. A launch blocks while its stream is full. A fault
 * sticks. NCCL answers "in progress", and queues its work late. The environment may set:
 *   STANDIN_ONE_QUEUE     all streams of a device share one hardware queue
 *   STANDIN_SHARED        a file through which ranks in several processes meet
 *   STANDIN_VERSION       the runtime's version, and STANDIN_NCCL_VERSION that of NCCL
 *   STANDIN_DEVICES       how many there are
 *   STANDIN_NO_PEERS      let no device reach another's memory
 *   STANDIN_OLD_COMPILER  refuse the architecture
 *   STANDIN_LINK_DOWN     report a remote error
 *   STANDIN_REPORT        a file that gets the number of live handles and of misuses at exit
 */
#pragma once
#include "../../standin/common.h"

enum { INVALID_VALUE = 1, OUT_OF_MEMORY, NOT_INITIALIZED, NO_DEVICE = 100, NO_CONTEXT = 201, BAD_HANDLE = 400, NOT_READY = 600,
       ILLEGAL_ADDRESS = 700, PEER_ALREADY_ENABLED = 704, UNKNOWN = 999 };

/* What the user knows as a stream. The tasks of several may go to one queue. */
typedef struct { Stream *queue; int device, unfinished; bool has_late_work; } UserStream;

int check_stream(UserStream *stream);
int launch(UserStream *stream, Task task);
void wait_for_device(int device);
bool is_device_range(const void *address, size_t nbytes);
bool is_pinned(const void *address, size_t nbytes);
bool is_mapped(const void *address, size_t nbytes); /* for a kernel on the current device */
void fault(const char *text);

#define ALSO(alias_name, name) extern __typeof__(name) alias_name __attribute__((alias(#name)));
#define ALIKE(name) ALSO(hip##name, cu##name)
#define REQUIRE_STREAM(stream) \
    if ((status = check_stream(stream))) return status
