/* Initialisation, devices and contexts. */
#include "standin.h"

static int init_count, references[DEVICES];
static bool was_finalized;

int enter(const char *name, bool needs_context) {
    int status = begin_call(name, BROKEN);
    if (status) return status;
    if (!init_count && strcmp(name, "aclInit")) return explain(100001, "not initialised");
    if (needs_context && (current_device < 0 || !references[current_device])) return misuse(NO_CONTEXT, "no context");
    return 0;
}

int count_references(void) {
    int count = init_count;
    for (int device = 0; device < DEVICES; device++) count += references[device];
    return count;
}

int standin_references(int device) { return references[device]; }
void standin_stop_on_failure(int device) { stops_on_failure[device] = true; } /* as torch_npu sets it */
const char *aclGetRecentErrMsg(void) { return take_message(); }

int aclInit(const char *config) {
    ENTER(false, status);
    REQUIRE(!was_finalized, 500000);
    if (!init_count) return init_count = 1, 0;
    init_count += RELEASE >= 85;
    return explain(100002, "already initialised");
}

int aclFinalize(void) {
    ENTER(false, status);
    return init_count = 0, was_finalized = true, 0;
}

#if RELEASE >= 85
int aclFinalizeReference(uint64_t *remaining) {
    ENTER(false, status);
    return *remaining = --init_count, was_finalized = !init_count, 0;
}
#endif

int aclrtGetDeviceCount(uint32_t *count) {
    ENTER(false, status);
    const char *visible = getenv("ASCEND_RT_VISIBLE_DEVICES");
    return visible && !*visible ? explain(207004, "no device") : (*count = DEVICES, 0);
}

const char *aclrtGetSocName(void) { return getenv("STANDIN_SOC") ?: "Ascend910B3"; }

bool is_before_a2(void) { return strstr(aclrtGetSocName(), "310P") || !strcmp(aclrtGetSocName(), "Ascend910B"); }

int aclrtSetDevice(int device) {
    ENTER(false, status);
    REQUIRE(device >= 0 && device < DEVICES, 107001);
    return references[current_device = device]++, 0;
}

int aclrtResetDevice(int device) {
    ENTER(false, status);
    REQUIRE(device >= 0 && device < DEVICES && references[device], 107001);
    return references[device]--, 0;
}

int aclrtGetCurrentContext(int **context) {
    ENTER(false, status);
    return current_device < 0 ? explain(NO_CONTEXT, "no context") : (*context = &references[current_device], 0);
}

int aclrtSetCurrentContext(int *context) {
    ENTER(false, status);
    REQUIRE(context >= references && context < references + DEVICES && *context, BAD_ARGUMENT);
    return current_device = context - references, 0;
}
