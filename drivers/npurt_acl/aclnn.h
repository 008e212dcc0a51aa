/* The aclnn operators that npurt uses, for cffi. Tensors, scalars and executors are opaque pointers. */

#define ACL_FLOAT 0
#define ACL_FLOAT16 1
#define ACL_INT8 2
#define ACL_INT32 3
#define ACL_UINT8 4
#define ACL_INT16 6
#define ACL_UINT16 7
#define ACL_UINT32 8
#define ACL_INT64 9
#define ACL_UINT64 10
#define ACL_DOUBLE 11
#define ACL_BOOL 12
#define ACL_COMPLEX64 16
#define ACL_COMPLEX128 17
#define ACL_BF16 27
#define ACL_FORMAT_ND 2

void *aclCreateTensor(const int64_t *shape, uint64_t ndim, int32_t dtype, const int64_t *strides, int64_t offset,
                      int32_t format, const int64_t *storage_shape, uint64_t storage_ndim, void *address);
int32_t aclDestroyTensor(const void *tensor);
void *aclCreateScalar(void *value, int32_t dtype);
int32_t aclDestroyScalar(const void *scalar);

/* Each operator is planned by one call and queued by another. */
int32_t aclnnInplaceFillScalarGetWorkspaceSize(void *self, void *value, uint64_t *nbytes, void **plan);
int32_t aclnnInplaceFillScalar(void *workspace, uint64_t nbytes, void *plan, void *stream);
int32_t aclnnInplaceCopyGetWorkspaceSize(void *self, void *source, uint64_t *nbytes, void **plan);
int32_t aclnnInplaceCopy(void *workspace, uint64_t nbytes, void *plan, void *stream);
int32_t aclnnCastGetWorkspaceSize(void *a, int32_t dtype, void *out, uint64_t *nbytes, void **plan);
int32_t aclnnCast(void *workspace, uint64_t nbytes, void *plan, void *stream);
int32_t aclnnAddGetWorkspaceSize(void *a, void *b, void *alpha, void *out, uint64_t *nbytes, void **plan);
int32_t aclnnAdd(void *workspace, uint64_t nbytes, void *plan, void *stream);
int32_t aclnnInplaceAddGetWorkspaceSize(void *self, void *b, void *alpha, uint64_t *nbytes, void **plan);
int32_t aclnnInplaceAdd(void *workspace, uint64_t nbytes, void *plan, void *stream);
int32_t aclnnAddsGetWorkspaceSize(void *a, void *b, void *alpha, void *out, uint64_t *nbytes, void **plan);
int32_t aclnnAdds(void *workspace, uint64_t nbytes, void *plan, void *stream);
int32_t aclnnInplaceAddsGetWorkspaceSize(void *self, void *b, void *alpha, uint64_t *nbytes, void **plan);
int32_t aclnnInplaceAdds(void *workspace, uint64_t nbytes, void *plan, void *stream);
int32_t aclnnSubGetWorkspaceSize(void *a, void *b, void *alpha, void *out, uint64_t *nbytes, void **plan);
int32_t aclnnSub(void *workspace, uint64_t nbytes, void *plan, void *stream);
int32_t aclnnInplaceSubGetWorkspaceSize(void *self, void *b, void *alpha, uint64_t *nbytes, void **plan);
int32_t aclnnInplaceSub(void *workspace, uint64_t nbytes, void *plan, void *stream);
int32_t aclnnSubsGetWorkspaceSize(void *a, void *b, void *alpha, void *out, uint64_t *nbytes, void **plan);
int32_t aclnnSubs(void *workspace, uint64_t nbytes, void *plan, void *stream);
int32_t aclnnInplaceSubsGetWorkspaceSize(void *self, void *b, void *alpha, uint64_t *nbytes, void **plan);
int32_t aclnnInplaceSubs(void *workspace, uint64_t nbytes, void *plan, void *stream);
int32_t aclnnMulGetWorkspaceSize(void *a, void *b, void *out, uint64_t *nbytes, void **plan);
int32_t aclnnMul(void *workspace, uint64_t nbytes, void *plan, void *stream);
int32_t aclnnInplaceMulGetWorkspaceSize(void *self, void *b, uint64_t *nbytes, void **plan);
int32_t aclnnInplaceMul(void *workspace, uint64_t nbytes, void *plan, void *stream);
int32_t aclnnMulsGetWorkspaceSize(void *a, void *b, void *out, uint64_t *nbytes, void **plan);
int32_t aclnnMuls(void *workspace, uint64_t nbytes, void *plan, void *stream);
int32_t aclnnInplaceMulsGetWorkspaceSize(void *self, void *b, uint64_t *nbytes, void **plan);
int32_t aclnnInplaceMuls(void *workspace, uint64_t nbytes, void *plan, void *stream);
int32_t aclnnDivGetWorkspaceSize(void *a, void *b, void *out, uint64_t *nbytes, void **plan);
int32_t aclnnDiv(void *workspace, uint64_t nbytes, void *plan, void *stream);
int32_t aclnnInplaceDivGetWorkspaceSize(void *self, void *b, uint64_t *nbytes, void **plan);
int32_t aclnnInplaceDiv(void *workspace, uint64_t nbytes, void *plan, void *stream);
int32_t aclnnDivsGetWorkspaceSize(void *a, void *b, void *out, uint64_t *nbytes, void **plan);
int32_t aclnnDivs(void *workspace, uint64_t nbytes, void *plan, void *stream);
int32_t aclnnInplaceDivsGetWorkspaceSize(void *self, void *b, uint64_t *nbytes, void **plan);
int32_t aclnnInplaceDivs(void *workspace, uint64_t nbytes, void *plan, void *stream);
int32_t aclnnMatmulGetWorkspaceSize(void *a, void *b, void *out, int8_t math_type, uint64_t *nbytes, void **plan);
int32_t aclnnMatmul(void *workspace, uint64_t nbytes, void *plan, void *stream);
