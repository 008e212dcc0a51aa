// The kernels behind npurt.ops and strided copies, for NVRTC and hiprtc. Those find no headers, so this includes none:
// the driver puts kernels.h before it.
//
// Memory limits these kernels, so one of them serves every dtype. It computes in 64-bit integers or in double, and
// rounds once to the result's type. For real types, that gives the very bits of computing in the type itself.

#define HELPER static __device__ inline
#define FOR_EACH(index, count) \
    for (u64 index = (u64)blockIdx.x * blockDim.x + threadIdx.x; index < (count); index += (u64)gridDim.x * blockDim.x)

template <class To, class From> HELPER To bit_cast(From from) {
    union { From from; To to; } both = {from};
    return both.to;
}

HELPER Bits read_bits(u64 address, int size) {
    switch (size) {
    case 1: return {*(unsigned char *)address, 0};
    case 2: return {*(unsigned short *)address, 0};
    case 4: return {*(unsigned *)address, 0};
    case 8: return {*(u64 *)address, 0};
    default: return *(Bits *)address;
    }
}

HELPER void write_bits(u64 address, int size, Bits bits) {
    switch (size) {
    case 1: *(unsigned char *)address = bits.low; break;
    case 2: *(unsigned short *)address = bits.low; break;
    case 4: *(unsigned *)address = bits.low; break;
    case 8: *(u64 *)address = bits.low; break;
    default: *(Bits *)address = bits;
    }
}

HELPER double from_float(u64 bits) { return bit_cast<float>((unsigned)bits); }
HELPER u64 to_float(float value) { return bit_cast<unsigned>(value); }

HELPER double from_half(u64 bits) {
    u64 exponent = bits >> 10 & 31, fraction = bits & 1023;
    double magnitude = exponent ? bit_cast<double>((exponent == 31 ? 2047 : exponent + 1008) << 52 | fraction << 42)
                                : fraction / 16777216.0;
    return bits >> 15 ? -magnitude : magnitude;
}

// Drops the lowest `shift` bits, rounding to the nearest and ties to even.
HELPER u64 round_off(u64 bits, int shift) { return (bits + (1ull << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift; }

HELPER u64 to_half(double value) {
    u64 bits = bit_cast<u64>(value), sign = bits >> 48 & 0x8000, fraction = (bits & ((1ull << 52) - 1)) | 1ull << 52;
    int exponent = (int)(bits >> 52 & 2047) - 1008;
    if (value != value) return sign | 0x7e00;
    if (exponent >= 31) return sign | 0x7c00;
    if (exponent < -10) return sign;
    return sign | (exponent > 0 ? ((exponent - 1) << 10) + round_off(fraction, 42) : round_off(fraction, 43 - exponent));
}

HELPER u64 to_bfloat(float value) { return value != value ? 0x7fc0 : round_off(to_float(value), 16); }

// An element of any type. Its `kind` says whether the integer or the other two hold it.
struct Value { int kind; u64 integer; double real, imaginary; };

HELPER Value decode(Bits bits, Type type) {
    int unused = 64 - 8 * type.size;
    switch (type.kind) {
    case BOOLEAN: return {UNSIGNED, bits.low != 0, 0, 0};
    case SIGNED: return {SIGNED, (u64)((long long)(bits.low << unused) >> unused), 0, 0};
    case UNSIGNED: return {UNSIGNED, bits.low, 0, 0};
    case BFLOAT: return {FLOAT, 0, from_float(bits.low << 16), 0};
    case FLOAT:
        if (type.size == 8) return {FLOAT, 0, bit_cast<double>(bits.low), 0};
        return {FLOAT, 0, type.size == 4 ? from_float(bits.low) : from_half(bits.low), 0};
    default:
        if (type.size == 8) return {COMPLEX, 0, from_float(bits.low), from_float(bits.low >> 32)};
        return {COMPLEX, 0, bit_cast<double>(bits.low), bit_cast<double>(bits.high)};
    }
}

template <class Real> HELPER Real real_part(Value value) {
    if (value.kind == SIGNED) return (Real)(long long)value.integer;
    return value.kind == UNSIGNED ? (Real)value.integer : (Real)value.real;
}

HELPER Bits encode(Value value, Type type) {
    switch (type.kind) {
    case BOOLEAN: return {value.integer != 0 || value.real != 0 || value.imaginary != 0, 0};
    case SIGNED:
    case UNSIGNED:
        if (value.kind < FLOAT) return {value.integer, 0};
        return {value.real < 0 ? (u64)(long long)value.real : (u64)value.real, 0};
    case BFLOAT: return {to_bfloat(real_part<float>(value)), 0};
    case FLOAT:
        if (type.size == 8) return {bit_cast<u64>(real_part<double>(value)), 0};
        return {type.size == 4 ? to_float(real_part<float>(value)) : to_half(real_part<double>(value)), 0};
    default:
        if (type.size == 8) return {to_float(real_part<float>(value)) | to_float((float)value.imaginary) << 32, 0};
        return {bit_cast<u64>(real_part<double>(value)), bit_cast<u64>(value.imaginary)};
    }
}

HELPER double magnitude(double value) { return value < 0 ? -value : value; }

// Smith's method, which keeps the intermediate values in range.
HELPER Value divide_complex(Value a, Value b) {
    double zero = b.real * b.real;
    if (b.real == 0 && b.imaginary == 0) return {COMPLEX, 0, a.real / zero, a.imaginary / zero};
    if (magnitude(b.real) < magnitude(b.imaginary))
        a = {COMPLEX, 0, a.imaginary, -a.real}, b = {COMPLEX, 0, b.imaginary, -b.real};
    double ratio = b.imaginary / b.real, divisor = b.real + b.imaginary * ratio;
    return {COMPLEX, 0, (a.real + a.imaginary * ratio) / divisor, (a.imaginary - a.real * ratio) / divisor};
}

HELPER Value compute(int operation, Value a, Value b) {
    if (operation == ADD) return {a.kind, a.integer + b.integer, a.real + b.real, a.imaginary + b.imaginary};
    if (operation == SUBTRACT) return {a.kind, a.integer - b.integer, a.real - b.real, a.imaginary - b.imaginary};
    if (operation == DIVIDE) return a.kind == COMPLEX ? divide_complex(a, b) : Value{FLOAT, 0, a.real / b.real, 0};
    if (a.kind != COMPLEX) return {a.kind, a.integer * b.integer, a.real * b.real, 0};
    return {COMPLEX, 0, a.real * b.real - a.imaginary * b.imaginary, a.real * b.imaginary + a.imaginary * b.real};
}

// Takes the position along one axis out of `rest`. An outermost axis needs no division, which is slow on a GPU.
HELPER u64 take_position(u64 &rest, u64 length) {
    u64 outer = rest < length ? 0 : rest / length, position = rest - outer * length;
    rest = outer;
    return position;
}

extern "C" __global__ void npurt_elementwise(const ElementwiseArguments arguments) {
    const Type type = arguments.type, out_type = arguments.out_type;
    FOR_EACH(index, arguments.count) {
        u64 rest = index, out = arguments.out, a = arguments.a, b = arguments.b;
        for (int axis = 0; axis < arguments.axes; axis++) {
            u64 position = take_position(rest, arguments.shape[axis]);
            out += position * arguments.out_strides[axis];
            a += position * arguments.a_strides[axis];
            b += position * arguments.b_strides[axis];
        }
        Bits result = arguments.scalar;
        if (arguments.operation != FILL) {
            Value value = decode(read_bits(a, type.size), type);
            if (arguments.operation != CAST)
                value = compute(arguments.operation, value, decode(b ? read_bits(b, type.size) : result, type));
            result = encode(value, out_type);
        }
        write_bits(out, out_type.size, result);
    }
}

extern "C" __global__ void npurt_copy(const CopyArguments arguments) {
    FOR_EACH(index, arguments.count) {
        u64 rest = index, target = 0, source = 0;
        for (int axis = 0; axis < arguments.axes; axis++) {
            u64 position = take_position(rest, arguments.shape[axis]);
            target += position * arguments.target_strides[axis];
            source += position * arguments.source_strides[axis];
        }
        Bits unit = read_bits(arguments.sources[rest] + source, arguments.unit);
        write_bits(arguments.targets[rest] + target, arguments.unit, unit);
    }
}
