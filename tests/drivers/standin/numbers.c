/* Reading and writing elements of any dtype. */
#include "common.h"

size_t item_size(int dtype) {
    static const char sizes[] = {[F32] = 4, [F16] = 2, [I8] = 1,  [I32] = 4,  [U8] = 1,  [I16] = 2,   [U16] = 2, [U32] = 4,
                                 [I64] = 8, [U64] = 8, [F64] = 8, [BOOL] = 1, [C64] = 8, [C128] = 16, [BF16] = 2};
    return dtype >= 0 && dtype <= BF16 ? sizes[dtype] : 0;
}

#define PLAIN_TYPES(X)                                                                                        \
    X(F32, float) X(I8, int8_t) X(I32, int32_t) X(U8, uint8_t) X(I16, int16_t) X(U16, uint16_t) X(U32, uint32_t) \
    X(I64, int64_t) X(U64, uint64_t) X(F64, double) X(BOOL, bool) X(C64, float complex) X(C128, double complex)

/* Both half types are a sign, an exponent and `bits` of fraction. Only finite values are modelled. */
Number load(int dtype, const void *base, size_t index) {
#define LOAD(code, type) if (dtype == code) return ((const type *)base)[index];
    PLAIN_TYPES(LOAD)
    int half = ((const uint16_t *)base)[index], bits = dtype == F16 ? 10 : 7, bias = dtype == F16 ? 15 : 127;
    int exponent = (half & 0x7fff) >> bits, fraction = half & ((1 << bits) - 1);
    return (half >> 15 ? -1 : 1) * ldexp(fraction + (exponent ? 1 << bits : 0), (exponent ?: 1) - bias - bits);
}

void store(int dtype, void *base, size_t index, Number value) {
#define STORE(code, type) if (dtype == code) return (void)(((type *)base)[index] = (type)value);
    PLAIN_TYPES(STORE)
    int bits = dtype == F16 ? 10 : 7, bias = dtype == F16 ? 15 : 127;
    double size = fabs(creal(value));
    int exponent = size ? fmax(ilogb(size), 1 - bias) : 1 - bias;
    int half = ((exponent + bias - 1) << bits) + (int)nearbyint(ldexp(size, bits - exponent));
    ((uint16_t *)base)[index] = half | (signbit(creal(value)) ? 0x8000 : 0);
}
