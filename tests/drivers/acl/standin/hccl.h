/* HCCL between the threads of one process. */
#pragma once
#include "standin.h"

enum { E_PARA = 1, E_PTR = 2, E_INTERNAL = 4, E_NOT_SUPPORT = 5 };
typedef struct Operation Operation;
typedef struct PostedSend PostedSend;

typedef struct {
    uint32_t size, joined, connected, arrived, round;
    bool devices[DEVICES];
    Operation *operations[DEVICES];
    PostedSend *sends[DEVICES][DEVICES];
} World;

typedef struct { World *world; uint32_t rank; int device; bool is_connected; } Comm;

int check_comm(Comm *comm, Stream *stream);
