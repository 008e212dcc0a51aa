/* Descriptors for aclnn. Only contiguous tensors of one dimension are modelled. */
#include "standin.h"

Tensor *aclCreateTensor(const int64_t *shape, uint64_t ndim, int dtype, const int64_t *strides, int64_t offset,
                        int format, const int64_t *storage, uint64_t storage_ndim, char *address) {
    ENTER(false, NULL);
    if (ndim != 1 || storage_ndim != 1 || strides[0] != 1 || format != 2 || offset < 0 || !item_size(dtype) ||
        storage[0] < offset + shape[0] || (uintptr_t)address % 32)
        return misuse(0, "bad tensor"), NULL;
    Tensor *tensor = track(TENSOR, malloc(sizeof *tensor), 0);
    return *tensor = (Tensor){dtype, shape[0], address + offset * item_size(dtype)}, tensor;
}

Scalar *aclCreateScalar(void *value, int dtype) {
    ENTER(false, NULL);
    if (!item_size(dtype)) return misuse(0, "bad scalar"), NULL;
    Scalar *scalar = track(SCALAR, malloc(sizeof *scalar), 0);
    return *scalar = (Scalar){dtype, load(dtype, value, 0)}, scalar;
}

int aclDestroyTensor(Tensor *tensor) { ENTER(false, status); REQUIRE(untrack(TENSOR, tensor), 161001); return 0; }
int aclDestroyScalar(Scalar *scalar) { ENTER(false, status); REQUIRE(untrack(SCALAR, scalar), 161001); return 0; }
