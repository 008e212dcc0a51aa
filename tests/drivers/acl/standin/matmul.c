/* aclnnMatmul: in libopapi_nn from CANN 8.5 on. Only operands of two or more dimensions are modelled. */
#include "standin.h"

#define WORKSPACE 4096
typedef struct { Tensor *a, *b, *out; } Plan;

static bool is_sound(Plan *plan) { return is_live_tensor(plan->a) && is_live_tensor(plan->b) && is_live_tensor(plan->out); }

/* Axes are counted from the last, which is 1. Missing ones have length 1. */
static int64_t length(Tensor *tensor, int axis) { return axis > tensor->ndim ? 1 : tensor->shape[tensor->ndim - axis]; }

static float element(Tensor *tensor, Tensor *out, int64_t batch, int64_t row, int64_t column) {
    int64_t *strides = tensor->strides + tensor->ndim, offset = row * strides[-2] + column * strides[-1];
    for (int axis = 3; axis <= tensor->ndim; batch /= length(out, axis++))
        offset += batch % length(out, axis) % length(tensor, axis) * strides[-axis];
    return creall(load(tensor->dtype, REAL(tensor->address), offset));
}

static void multiply(Stream *stream, Task *task) {
    Plan *plan = task->a;
    Tensor *out = plan->out;
    if (!is_sound(plan) || !is_device_range(task->b, WORKSPACE)) {
        stream->error = misuse(507015, "something was released before its operator ran");
        return;
    }
    int64_t rows = length(out, 2), columns = length(out, 1);
    for (int64_t index = 0; index < out->size; index++) {
        int64_t batch = index / columns / rows;
        float sum = 0;
        for (int64_t k = 0; k < length(plan->a, 1); k++)
            sum += element(plan->a, out, batch, index / columns % rows, k) * element(plan->b, out, batch, k, index % columns);
        store(out->dtype, REAL(out->address), offset_of(out, index), sum);
    }
    if (!task->is_captured) free(plan);
}

int aclnnMatmulGetWorkspaceSize(Tensor *a, Tensor *b, Tensor *out, int8_t math_type, uint64_t *nbytes, Plan **result) {
    ENTER(true, status);
    Plan plan = {a, b, out};
    REQUIRE(is_sound(&plan), 161001);
    REQUIRE(math_type == 0, 161002); /* the others lose precision, which is not modelled */
    REQUIRE(a->dtype == out->dtype && b->dtype == out->dtype && (a->dtype == F32 || a->dtype == F16 || a->dtype == BF16), 161002);
    REQUIRE(a->ndim >= 2 && b->ndim >= 2 && out->ndim <= 6 && out->ndim == fmax(a->ndim, b->ndim), 161002);
    REQUIRE(length(a, 1) == length(b, 2) && length(out, 2) == length(a, 2) && length(out, 1) == length(b, 1), 161002);
    for (int axis = 3; axis <= out->ndim; axis++) {
        int64_t left = length(a, axis), right = length(b, axis);
        REQUIRE((left == right || left == 1 || right == 1) && length(out, axis) == fmax(left, right), 161002);
    }
    *result = track(PLAN, memcpy(malloc(sizeof plan), &plan, sizeof plan), 0);
    return *nbytes = WORKSPACE, 0;
}

int aclnnMatmul(void *workspace, uint64_t nbytes, Plan *plan, Stream *stream) {
    ENTER(true, (untrack(PLAN, plan), status));
    REQUIRE(untrack(PLAN, plan) && workspace && nbytes >= WORKSPACE, 161001);
    REQUIRE_STREAM(stream);
    return enqueue(stream, (Task){.run = multiply, .a = plan, .b = workspace});
}
