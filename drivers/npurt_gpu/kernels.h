/* The arguments of the kernels in kernels.cu. Both cffi and the GPU's compiler read this file. */

enum { MAX_AXES = 40, MAX_BLOCKS = 128 }; /* a kernel's arguments may take 4 KiB */
enum { FILL, CAST, ADD, SUBTRACT, MULTIPLY, DIVIDE };
enum { BOOLEAN, SIGNED, UNSIGNED, FLOAT, BFLOAT, COMPLEX };

typedef unsigned long long u64;
typedef struct { int kind, size; } Type;
typedef struct { u64 low, high; } Bits;

/* Strides are in bytes, and the axes come innermost first. */
typedef struct {
    u64 count, out, a, b; /* without `b`, the second operand is `scalar` */
    Bits scalar;
    Type type, out_type;
    int operation, axes;
    u64 shape[MAX_AXES], out_strides[MAX_AXES], a_strides[MAX_AXES], b_strides[MAX_AXES];
} ElementwiseArguments;

typedef struct {
    u64 count; /* of the units in all blocks together */
    int unit, axes;
    u64 shape[MAX_AXES], target_strides[MAX_AXES], source_strides[MAX_AXES];
    u64 targets[MAX_BLOCKS], sources[MAX_BLOCKS];
} CopyArguments;
