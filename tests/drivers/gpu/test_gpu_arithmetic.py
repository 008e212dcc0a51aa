"""The kernel's source, compiled for the CPU, against NumPy on random bits."""

PROGRAM = """
    import ml_dtypes
    np.seterr(all="ignore")
    device, random = npurt.Device(0), np.random.default_rng(0)
    dtypes = [np.dtype(code) for code in (*"?bBhHiIqQefdFD", ml_dtypes.bfloat16)]
    def values(dtype):
        bits = np.frombuffer(random.bytes(4096 * dtype.itemsize), dtype)
        if dtype.kind == "b":
            return random.random(4096) < 0.5
        if dtype.kind in "iu":
            return np.concatenate([bits, bits >> random.integers(0, 8 * dtype.itemsize, 4096).astype(dtype)])
        ordinary = random.normal(size=(2, 4096)) * 10 ** random.uniform(-9, 6, 4096)
        ordinary = ordinary[0] + 1j * ordinary[1] if dtype.kind == "c" else ordinary[0]
        special = random.choice([0, -0.0, 1, np.inf, -np.inf, np.nan, 65519.99, 65520, 2.0**-25, 2049, 2051], 512)
        return np.concatenate([bits, ordinary.astype(dtype), special.astype(dtype)])
    def check(case, ours, theirs, where=True):
        ours = ours.numpy()
        if ours.dtype.kind == "c":
            ours, theirs = (np.stack([x.real, x.imag]) for x in (ours, theirs))
        bits = f"u{ours.itemsize}"
        if not ((ours.view(bits) == theirs.view(bits)) | (ours != ours) & (theirs != theirs) | ~np.array(where)).all():
            print(case)
"""


def test_arithmetic_has_numpys_bits(run_on_gpu):
    source = """
    for dtype in dtypes:
        a, b = values(dtype), values(dtype)
        ops = ["add", "multiply"] + ["subtract"] * (dtype.kind != "b") + ["divide"] * (dtype.kind not in "biu")
        for op in ops:
            ours, theirs = getattr(npurt.ops, op)(device.asarray(a), device.asarray(b)), getattr(np, op)(a, b)
            if dtype.kind == "c" and op in ("multiply", "divide"):  # NumPy's own last bit depends on the CPU
                error = abs(ours.numpy() - theirs)[4096:8192] / abs(theirs[4096:8192])
                assert error.max() < 4 * np.finfo(dtype).eps, (dtype, op)
            else:
                check((dtype, op), ours, theirs)
    print("done")
    """
    assert run_on_gpu(PROGRAM + source) == ["done"]


def test_casts_have_numpys_bits(run_on_gpu):
    source = """
    for dtype in dtypes:
        x = device.asarray(a := values(dtype))
        for target in dtypes:
            real, where = a if target.kind in "cb" else a.real, True
            if target.kind in "iu" and dtype.kind not in "biu":  # outside the range, the result is undefined
                where = (np.iinfo(target).min <= real.astype(float)) & (real.astype(float) < np.iinfo(target).max)
            check((dtype, target), npurt.ops.cast(x, target), real.astype(target), where)
    print("done")
    """
    assert run_on_gpu(PROGRAM + source) == ["done"]
