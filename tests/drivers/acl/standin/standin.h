/* A strict stand-in for CANN's libraries, written from their documented behaviour. It runs on the CPU.
 *
 * RELEASE is 81 or 85. The environment may set STANDIN_SOC (the chip's name), STANDIN_FAIL_AT (fail the nth call),
 * STANDIN_STUB (the status of every call, as link-time stubs have) and STANDIN_REPORT (a file that gets the number
 * of live handles and of misuses at exit). Device addresses are tagged, so a host that touches one crashes.
 */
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

enum { BAD_ARGUMENT = 107000, NO_CONTEXT = 107002, WRONG_CONTEXT = 107003, BAD_HANDLE = 107017, BROKEN = 507899 };
enum Kind { STREAM, EVENT, DEVICE_MEMORY, PINNED, RESERVATION, PHYSICAL, MAPPING, TENSOR, SCALAR, PLAN, COMM };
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
    bool is_aborting, is_closing;
    int error;
    pthread_t worker;
    uint64_t subscriber;
    Task *callback;
    int callback_state;
} Stream;

struct Task {
    Task *next;
    void (*run)(Stream *, Task *); /* called with the lock held */
    void *a, *b;
    size_t nbytes;
};

typedef long double complex Number;
typedef struct { int dtype; int64_t size; char *address; } Tensor;
typedef struct { int dtype; Number value; } Scalar;

extern pthread_mutex_t lock;
extern __thread int current_device;

int enter(const char *name, bool needs_context);
void leave(int *unused);
int misuse(int code, const char *text);
bool pause_until(double deadline);
void wake_all(void);
double now(void);
void *track(enum Kind kind, void *address, size_t nbytes);
Handle *find(enum Kind kind, const void *address);
bool untrack(enum Kind kind, const void *address);
bool is_device_range(const void *address, size_t nbytes);
int check_stream(Stream *stream);
void enqueue(Stream *stream, Task task);
size_t item_size(int dtype);
Number load(int dtype, const void *base, size_t index);
void store(int dtype, void *base, size_t index, Number value);

/* Every entry point holds the one lock until it returns. */
#define ENTER(needs_context, on_error)                                          \
    __attribute__((cleanup(leave))) int status = enter(__func__, needs_context); \
    if (status) return status < 0 ? 0 : (on_error)
#define REQUIRE(condition, code) \
    if (!(condition)) return misuse(code, #condition)
#define REQUIRE_STREAM(stream) \
    if ((status = check_stream(stream))) return status
