/* Descriptors for aclnn. The storage must have one dimension, as torch_npu's has. */
#include "standin.h"

Tensor *aclCreateTensor(const int64_t *shape, uint64_t ndim, int dtype, const int64_t *strides, int64_t offset,
                        int format, const int64_t *storage, uint64_t storage_ndim, char *address) {
    ENTER(false, NULL);
    if (ndim < 1 || ndim > 8 || storage_ndim != 1 || format != 2 || offset < 0 || !item_size(dtype) || (uintptr_t)address % 32)
        return misuse(0, "bad tensor"), NULL;
    Tensor view = {dtype, 1, address + offset * item_size(dtype), ndim, 1};
    for (int axis = 0; axis < view.ndim; axis++) {
        if (shape[axis] < 1 || strides[axis] < 0) return misuse(0, "bad axis"), NULL;
        view.size *= view.shape[axis] = shape[axis];
        view.extent += (shape[axis] - 1) * (view.strides[axis] = strides[axis]);
    }
    if (storage[0] < offset + view.extent) return misuse(0, "the view is larger than its storage"), NULL;
    return track(TENSOR, memcpy(malloc(sizeof view), &view, sizeof view), 0);
}

bool is_live_tensor(Tensor *tensor) {
    return find(TENSOR, tensor) && is_device_range(tensor->address, tensor->extent * item_size(tensor->dtype));
}

/* The offset of an element, given its position in row-major order. */
int64_t offset_of(const Tensor *tensor, int64_t position) {
    int64_t offset = 0;
    for (int axis = tensor->ndim - 1; axis >= 0; position /= tensor->shape[axis--])
        offset += position % tensor->shape[axis] * tensor->strides[axis];
    return offset;
}

Scalar *aclCreateScalar(void *value, int dtype) {
    ENTER(false, NULL);
    if (!item_size(dtype)) return misuse(0, "bad scalar"), NULL;
    Scalar *scalar = track(SCALAR, malloc(sizeof *scalar), 0);
    return *scalar = (Scalar){dtype, load(dtype, value, 0)}, scalar;
}

int aclDestroyTensor(Tensor *tensor) { ENTER(false, status); REQUIRE(untrack(TENSOR, tensor), 161001); return 0; }
int aclDestroyScalar(Scalar *scalar) { ENTER(false, status); REQUIRE(untrack(SCALAR, scalar), 161001); return 0; }
