/* Collectives and transfers between ranks. */
#pragma once
#include "common.h"

#define LINKS 256

enum Name { BARRIER, ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, SCATTER, ALL_TO_ALL };
typedef struct Operation Operation;
typedef struct PostedSend PostedSend;

typedef struct {
    uint32_t size, joined, arrived, round;
    bool devices[DEVICES];
    uint32_t links[LINKS]; /* for each: a bit for each rank that has connected */
    uint32_t captured[DEVICES]; /* how many collectives each rank has captured */
    Operation *operations[DEVICES];
    PostedSend *sends[DEVICES][DEVICES];
} World;

typedef struct { World *world; uint32_t rank; int device, calls; bool is_stopping, is_aborted; double timeout; } Comm;

struct Operation {
    enum Name name;
    char *send, *recv;
    uint64_t count;
    int type, op;
    uint32_t root;
    const uint64_t *send_counts, *send_offsets, *recv_counts, *recv_offsets; /* read when the task runs */
    uint32_t capture; /* its number among the rank's captured collectives, or 0; it meets only the same */
};

typedef struct { int is_recv; char *buffer; uint64_t count; int type; uint32_t peer; } Item;
struct PostedSend { PostedSend *next; Item item; bool is_taken, is_captured; };

extern const int DTYPES[]; /* by the vendor's number for a type */

void run_collective(Stream *stream, Task *task); /* a: the Operation, b: the Comm */
void run_batch(Stream *stream, Task *task);      /* a: the Items, b: the Comm, nbytes: how many */
