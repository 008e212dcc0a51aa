/* The parts of a stand-in that are the same for any vendor. Nothing in this folder includes a file outside it. */
#pragma once
#define _GNU_SOURCE
#include <complex.h>
#include <math.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DEVICES 8
#define TAG ((uintptr_t)1 << 56)
#define REAL(address) ((char *)((uintptr_t)(address) & ~TAG))

enum Kind { STREAM, EVENT, DEVICE_MEMORY, PINNED, RESERVATION, PHYSICAL, MAPPING, TENSOR, SCALAR, PLAN, COMM, GRAPH, MODULE };
enum { F32, F16, I8, I32, U8, I16 = 6, U16, U32, I64, U64, F64, BOOL, C64 = 16, C128, BF16 = 27 };

typedef struct Handle {
    struct Handle *next;
    enum Kind kind;
    int device;
    void *address;
    size_t nbytes;
} Handle;

typedef struct Task Task;
typedef struct Stream {
    int device;
    Task *head, *tail;
    int depth;
    bool is_aborting, is_closing;
    int error;
    pthread_t worker;
    struct Subscription *subscription; /* for the vendor's host functions */
    struct Graph *capture;             /* the vendor's graph that gets its tasks, if it is capturing */
} Stream;

struct Task {
    Task *next;
    void (*run)(Stream *, Task *); /* called with the lock held */
    void *a, *b;
    size_t nbytes;
    bool is_captured;
};

typedef long double complex Number;
typedef struct { int dtype; int64_t size; char *address; int ndim; int64_t extent, shape[8], strides[8]; } Tensor;
typedef struct { int dtype; Number value; } Scalar;

extern __thread int current_device;
extern bool stops_on_failure[DEVICES];
extern int device_error[DEVICES]; /* the first error of a device that stops on failure; it never clears */

void acquire(void); /* the one lock */
void relinquish(void);
void *allocate_shared(size_t nbytes); /* zeroed pages, which with STANDIN_SHARED other processes can reach too */
int begin_call(const char *name, int injected_status);
void leave(int *unused);
int explain(int code, const char *text);
const char *take_message(void);
int misuse(int code, const char *text);
bool pause_until(double deadline);
void wake_all(void);
double now(void);
double deadline_after(double seconds);
void block_until(double deadline);
void *track(enum Kind kind, void *address, size_t nbytes);
Handle *find(enum Kind kind, const void *address);
bool untrack(enum Kind kind, const void *address);
Handle *standin_handles(void);
Stream *create_stream(void);
void drain(Stream *stream, bool kills);
void destroy_stream(Stream *stream, bool kills);
void append(Stream *stream, Task task);
int enqueue(Stream *stream, Task task); /* blocks while the stream is full */
size_t item_size(int dtype);
Number load(int dtype, const void *base, size_t index);
void store(int dtype, void *base, size_t index, Number value);

/* What each vendor's part defines. */
int enter(const char *name, bool needs_context);
int capture_task(Stream *stream, Task task);
int count_references(void); /* to the library and to devices; at exit they count as live handles */
extern const int stream_capacity, aborted_status, mismatch_status, overdue_status;

/* Every entry point holds the one lock until it returns. */
#define ENTER(needs_context, on_error)                                          \
    __attribute__((cleanup(leave))) int status = enter(__func__, needs_context); \
    if (status) return status < 0 ? 0 : (on_error)
#define REQUIRE(condition, code) \
    if (!(condition)) return misuse(code, #condition)
