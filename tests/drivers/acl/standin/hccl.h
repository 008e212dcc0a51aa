/* HCCL between the threads of one process. */
#pragma once
#include "standin.h"
#include "common/exchange.h"

enum { E_PARA = 1, E_PTR = 2, E_INTERNAL = 4, E_NOT_SUPPORT = 5 };

int check_comm(Comm *comm, Stream *stream);
