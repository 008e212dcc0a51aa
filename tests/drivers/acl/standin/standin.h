/* A strict stand-in for CANN's libraries, written from their documented behaviour. It runs on the CPU.
 *
 * RELEASE is 81 or 85. The environment may set STANDIN_SOC (the chip's name), STANDIN_FAIL_AT (fail the nth call),
 * STANDIN_STUB (the status of every call, as link-time stubs have) and STANDIN_REPORT (a file that gets the number
 * of live handles and of misuses at exit). Device addresses are tagged, so a host that touches one crashes.
 */
#pragma once
#include "common/common.h"

enum { BAD_ARGUMENT = 107000, NO_CONTEXT = 107002, WRONG_CONTEXT = 107003, BAD_HANDLE = 107017, BROKEN = 507899 };

int check_stream(Stream *stream);
bool is_device_range(const void *address, size_t nbytes);

#define REQUIRE_STREAM(stream) \
    if ((status = check_stream(stream))) return status
