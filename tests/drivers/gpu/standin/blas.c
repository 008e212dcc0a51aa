/* The one product of cuBLAS and hipBLAS. Matrices are column-major. */
#include "standin.h"

typedef struct { UserStream *stream; } Blas;
typedef struct { char *address; bool is_transposed; int rows, columns, leading; int64_t stride; } Matrices;
typedef struct { int dtype, batches; Matrices a, b, out; } Product;
enum { BAD_VALUE = 7 };

int cublasCreate_v2(Blas **result) { ENTER(true, status); return *result = track(PLAN, calloc(1, sizeof(Blas)), 0), 0; }
int cublasDestroy_v2(Blas *blas) { ENTER(true, status); wait_for_device(current_device); return !untrack(PLAN, blas); }
int cublasSetStream_v2(Blas *blas, UserStream *stream) { ENTER(true, status); return blas->stream = stream, 0; }
int cublasSetMathMode(Blas *blas, int mode) { ENTER(true, status); REQUIRE(mode == 16, BAD_VALUE); return 0; }
ALSO(hipblasCreate, cublasCreate_v2) ALSO(hipblasDestroy, cublasDestroy_v2) ALSO(hipblasSetStream, cublasSetStream_v2)

static size_t index_of(Matrices *x, int batch, int row, int column) {
    return batch * x->stride + (x->is_transposed ? column + (size_t)row * x->leading : row + (size_t)column * x->leading);
}

static bool is_sound(Product *product, Matrices *x) {
    size_t extent = (index_of(x, product->batches - 1, x->rows - 1, x->columns - 1) + 1) * item_size(product->dtype);
    return x->leading >= (x->is_transposed ? x->columns : x->rows) && is_device_range(x->address, extent);
}

static void multiply(Stream *queue, Task *task) {
    Product *p = task->a;
    if (!is_sound(p, &p->a) || !is_sound(p, &p->b) || !is_sound(p, &p->out)) return fault("an operand was freed");
    for (int batch = 0; batch < p->batches; batch++)
        for (int row = 0; row < p->out.rows; row++)
            for (int column = 0; column < p->out.columns; column++) {
                float sum = 0;
                for (int k = 0; k < p->a.columns; k++)
                    sum += (float)creall(load(p->dtype, REAL(p->a.address), index_of(&p->a, batch, row, k))) *
                           (float)creall(load(p->dtype, REAL(p->b.address), index_of(&p->b, batch, k, column)));
                store(p->dtype, REAL(p->out.address), index_of(&p->out, batch, row, column), sum);
            }
    free(p);
}

#define GEMM(name, OP_N, COMPUTE_32F, DEFAULT)                                                                              \
    int name(Blas *blas, int a_op, int b_op, int m, int n, int k, const float *alpha, char *a, int a_type, int lda,         \
             int64_t a_stride, char *b, int b_type, int ldb, int64_t b_stride, const float *beta, char *out, int type,      \
             int ldc, int64_t out_stride, int batches, int compute, int algorithm) {                                        \
        ENTER(true, status);                                                                                                \
        REQUIRE(find(PLAN, blas) && !check_stream(blas->stream) && *alpha == 1 && *beta == 0, BAD_VALUE);                   \
        REQUIRE(a_type == type && b_type == type && (type == 0 || type == 2 || type == 14), BAD_VALUE);                     \
        REQUIRE((unsigned)(a_op - OP_N) < 2 && (unsigned)(b_op - OP_N) < 2 && compute == COMPUTE_32F && algorithm == DEFAULT, BAD_VALUE); \
        Product *p = malloc(sizeof *p);                                                                                     \
        *p = (Product){type == 0 ? F32 : type == 2 ? F16 : BF16, batches, {a, a_op - OP_N, m, k, lda, a_stride},            \
                       {b, b_op - OP_N, k, n, ldb, b_stride}, {out, false, m, n, ldc, out_stride}};                         \
        REQUIRE(is_sound(p, &p->a) && is_sound(p, &p->b) && is_sound(p, &p->out), BAD_VALUE);                               \
        return launch(blas->stream, (Task){.run = multiply, .a = p});                                                       \
    }
GEMM(cublasGemmStridedBatchedEx, 0, 68, -1)
GEMM(hipblasGemmStridedBatchedEx, 111, 2, 160)
