/* HCCL between the threads of one process. */
#pragma once
#include "standin.h"
#include "../../standin/exchange.h"

enum { E_PARA = 1, E_PTR = 2, E_INTERNAL = 4, E_NOT_SUPPORT = 5, E_TIMEOUT = 9, E_RUNTIME = 15, E_AGAIN = 20 };

int begin_operation(Comm *comm, Stream *stream);
void end_operation(Comm **comm);
int await_link(Comm *comm, int link, uint32_t ranks);
int await_capture(Comm *comm, uint32_t count);

/* Begins a call that queues an operation. The communicator and its device are in use until it returns. */
#define ENTER_OPERATION(comm, stream)                            \
    ENTER(true, E_INTERNAL);                                     \
    if ((status = begin_operation(comm, stream))) return status; \
    __attribute__((cleanup(end_operation))) Comm *in_use = comm
