/* The compiler, modules and launches. The kernels are compiled in, so a program only has to be their source. */
#include "standin.h"
#include "kernels.h"

typedef struct { bool is_copy; int device; } Function;
typedef struct { bool is_copy; unsigned grid, block; union { ElementwiseArguments elementwise; CopyArguments copy; }; } Launch;
static const char IMAGE[] = "an image\0with a NUL", LOG[] = "unknown architecture";
void run_grid(bool is_copy, const void *arguments, unsigned grid, unsigned block);

int nvrtcCreateProgram(void **result, const char *source, const char *name, int headers, void *texts, void *names) {
    ENTER(false, status);
    REQUIRE(strstr(source, "npurt_elementwise") && strstr(source, "} CopyArguments;") && !strstr(source, "#include"), 3);
    return *result = track(PLAN, malloc(1), 0), 0;
}

static int compile(void *program, int count, const char **options, const char *expected) {
    REQUIRE(find(PLAN, program) && count && !strcmp(options[count - 1], expected), 5);
    return getenv("STANDIN_OLD_COMPILER") ? 5 : 0;
}

int nvrtcCompileProgram(void *program, int count, const char **options) { ENTER(false, status); return compile(program, count, options, "--gpu-architecture=sm_90"); }
int hiprtcCompileProgram(void *program, int count, const char **options) { ENTER(true, status); return compile(program, count, options, "-ffp-contract=off"); }
int nvrtcGetProgramLogSize(void *program, size_t *size) { return *size = sizeof LOG, 0; }
int nvrtcGetProgramLog(void *program, char *log) { return !memcpy(log, LOG, sizeof LOG); }
int nvrtcGetCUBINSize(void *program, size_t *size) { ENTER(false, status); return *size = sizeof IMAGE, 0; }
int nvrtcGetCUBIN(void *program, char *image) { ENTER(false, status); return !memcpy(image, IMAGE, sizeof IMAGE); }
int nvrtcDestroyProgram(void **program) { ENTER(false, status); return !untrack(PLAN, *program); }
ALSO(hiprtcCreateProgram, nvrtcCreateProgram) ALSO(hiprtcDestroyProgram, nvrtcDestroyProgram)
ALSO(hiprtcGetProgramLogSize, nvrtcGetProgramLogSize) ALSO(hiprtcGetProgramLog, nvrtcGetProgramLog)
ALSO(hiprtcGetCodeSize, nvrtcGetCUBINSize) ALSO(hiprtcGetCode, nvrtcGetCUBIN)

int cuModuleLoadData(Function **module, const char *image) {
    ENTER(true, status);
    REQUIRE(!memcmp(image, IMAGE, sizeof IMAGE), 200);
    wait_for_device(current_device);
    *module = track(MODULE, malloc(2 * sizeof(Function)), 2 * sizeof(Function));
    return (*module)[0] = (Function){false, current_device}, (*module)[1] = (Function){true, current_device}, 0;
}

int cuModuleUnload(Function *module) { ENTER(true, status); wait_for_device(current_device); return !untrack(MODULE, module); }

int cuModuleGetFunction(Function **result, Function *module, const char *name) {
    ENTER(true, status);
    REQUIRE(find(MODULE, module) && (!strcmp(name, "npurt_copy") || !strcmp(name, "npurt_elementwise")), 500);
    return *result = module + !strcmp(name, "npurt_copy"), 0;
}

/* Checks the first and the last element of an operand, and makes its address one that the CPU can use. */
static bool resolve(u64 *address, int size, int axes, const u64 *shape, const u64 *strides) {
    u64 last = *address;
    for (int axis = 0; axis < axes; axis++) last += (shape[axis] - 1) * strides[axis];
    bool is_sound = !*address || (is_mapped((void *)*address, size) && is_mapped((void *)last, size) && !((*address | last) % size));
    return *address &= ~TAG, is_sound;
}

static void run(Stream *queue, Task *task) {
    Launch *launch = task->a;
    bool is_sound = true;
    if (launch->is_copy) {
        CopyArguments *c = &launch->copy;
        for (int block = 0; block < MAX_BLOCKS; block++)
            is_sound &= resolve(&c->targets[block], c->unit, c->axes, c->shape, c->target_strides) &&
                        resolve(&c->sources[block], c->unit, c->axes, c->shape, c->source_strides);
    } else {
        ElementwiseArguments *e = &launch->elementwise;
        is_sound = resolve(&e->out, e->out_type.size, e->axes, e->shape, e->out_strides) &&
                   resolve(&e->a, e->type.size, e->axes, e->shape, e->a_strides) &&
                   resolve(&e->b, e->type.size, e->axes, e->shape, e->b_strides);
    }
    if (is_sound) run_grid(launch->is_copy, &launch->copy, launch->grid, launch->block);
    else fault("a kernel's operand is misaligned, or not in the device's memory");
    free(launch);
}

int cuLaunchKernel(Function *function, unsigned grid, unsigned grid_y, unsigned grid_z, unsigned block, unsigned block_y,
                   unsigned block_z, unsigned shared_bytes, UserStream *stream, void **arguments, void *extra) {
    ENTER(true, status);
    REQUIRE_STREAM(stream);
    REQUIRE(find(MODULE, function) && function->device == current_device, BAD_HANDLE);
    REQUIRE(grid && block && block <= 1024 && grid_y * grid_z * block_y * block_z == 1 && !extra, INVALID_VALUE);
    _Static_assert(sizeof(CopyArguments) <= 4096 && sizeof(ElementwiseArguments) <= 4096, "too large for a launch");
    Launch *copy = malloc(sizeof *copy);
    *copy = (Launch){function->is_copy, grid, block};
    memcpy(&copy->copy, arguments[0], function->is_copy ? sizeof copy->copy : sizeof copy->elementwise);
    return launch(stream, (Task){.run = run, .a = copy});
}

ALIKE(ModuleLoadData) ALIKE(ModuleUnload) ALIKE(ModuleGetFunction) ALSO(hipModuleLaunchKernel, cuLaunchKernel)
