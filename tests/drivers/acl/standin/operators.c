/* aclnn's element-wise operators. Descriptors and the workspace must last until the task runs. */
#include "standin.h"

#define WORKSPACE 1024
typedef struct { char op; Tensor *a, *b, *out; Scalar *scalar, *alpha; } Plan;

static int fault;

void standin_fault_next_operator(int code) { fault = code; }

static bool is_usable(Tensor *tensor, Tensor *out) {
    return !tensor || (is_live_tensor(tensor) && !memcmp(tensor->shape, out->shape, sizeof out->shape));
}

static bool is_sound(Plan *plan) {
    return find(TENSOR, plan->out) && is_usable(plan->out, plan->out) && is_usable(plan->a, plan->out) &&
           is_usable(plan->b, plan->out) && (!plan->scalar || find(SCALAR, plan->scalar));
}

static int make_plan(Plan plan, bool is_in_place, uint64_t *nbytes, Plan **result) {
    REQUIRE(is_sound(&plan), 161001);
    int dtype = plan.out->dtype;
    REQUIRE(plan.op == 'c' || (dtype != U16 && dtype != U32 && dtype != U64), 161002);
    REQUIRE(!plan.alpha || (find(SCALAR, plan.alpha) && plan.alpha->dtype == I64), 161002);
    REQUIRE(is_in_place || plan.out->address != plan.a->address, 161002);
    REQUIRE(is_in_place || !plan.b || plan.out->address != plan.b->address, 161002);
    *result = track(PLAN, memcpy(malloc(sizeof plan), &plan, sizeof plan), 0);
    return *nbytes = plan.op == '=' ? 0 : WORKSPACE, 0;
}

static void copy_elements(Tensor *out, Tensor *source) {
    size_t item = item_size(out->dtype);
    int last = out->ndim - 1;
    int64_t run = out->strides[last] == 1 && source->strides[last] == 1 ? out->shape[last] : 1;
    for (int64_t index = 0; index < out->size; index += run)
        memmove(REAL(out->address) + offset_of(out, index) * item, REAL(source->address) + offset_of(source, index) * item, run * item);
}

static void compute(Stream *stream, Task *task) {
    Plan *plan = task->a;
    Tensor *out = plan->out;
    if (fault)
        stream->error = fault, fault = 0;
    else if (!is_sound(plan) || (task->b && !is_device_range(task->b, WORKSPACE)))
        stream->error = misuse(507035, "something was released before its operator ran");
    else if (plan->op == '=' && plan->b)
        copy_elements(out, plan->b);
    else
        for (int64_t index = 0; index < out->size; index++) {
            Number a = plan->a ? load(plan->a->dtype, REAL(plan->a->address), offset_of(plan->a, index)) : 0;
            Number b = plan->b ? load(plan->b->dtype, REAL(plan->b->address), offset_of(plan->b, index)) : plan->scalar ? plan->scalar->value : 0;
            if (plan->alpha) b *= plan->alpha->value;
            char op = plan->op;
            store(out->dtype, REAL(out->address), offset_of(out, index),
                  op == '+' ? a + b : op == '-' ? a - b : op == '*' ? a * b : op == '/' ? a / b : op == 'c' ? a : b);
        }
    if (!task->is_captured) free(plan);
}

#define OPERATOR(name, is_in_place, parameters, ...)                                          \
    int aclnn##name##GetWorkspaceSize(UNPACK parameters, uint64_t *nbytes, Plan **result) {   \
        ENTER(true, status);                                                                  \
        return make_plan((Plan){__VA_ARGS__}, is_in_place, nbytes, result);                   \
    }                                                                                         \
    int aclnn##name(void *workspace, uint64_t nbytes, Plan *plan, Stream *stream) {           \
        ENTER(true, (untrack(PLAN, plan), status));                                           \
        REQUIRE(untrack(PLAN, plan), 161001);                                                 \
        REQUIRE_STREAM(stream);                                                               \
        REQUIRE(plan->op == '=' ? !workspace : nbytes >= WORKSPACE && workspace, 161001);     \
        return enqueue(stream, (Task){.run = compute, .a = plan, .b = workspace});            \
    }
#define UNPACK(...) __VA_ARGS__
#define FAMILY(name, op, alpha, ...)                                                                      \
    OPERATOR(name, false, (Tensor *a, Tensor *b, ##__VA_ARGS__, Tensor *out), op, a, b, out, NULL, alpha)    \
    OPERATOR(name##s, false, (Tensor *a, Scalar *b, ##__VA_ARGS__, Tensor *out), op, a, NULL, out, b, alpha) \
    OPERATOR(Inplace##name, true, (Tensor *a, Tensor *b, ##__VA_ARGS__), op, a, b, a, NULL, alpha)           \
    OPERATOR(Inplace##name##s, true, (Tensor *a, Scalar *b, ##__VA_ARGS__), op, a, NULL, a, b, alpha)

FAMILY(Add, '+', factor, Scalar *factor)
FAMILY(Sub, '-', factor, Scalar *factor)
FAMILY(Mul, '*', NULL)
FAMILY(Div, '/', NULL)
OPERATOR(InplaceFillScalar, true, (Tensor *self, Scalar *value), '=', NULL, NULL, self, value)
OPERATOR(InplaceCopy, true, (Tensor *self, Tensor *source), '=', NULL, source, self)
OPERATOR(Cast, false, (Tensor *a, int dtype, Tensor *out), 'c', a, NULL, dtype == out->dtype ? out : NULL)
