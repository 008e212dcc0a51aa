"""What importing npurt may cost."""

from support import PYTHON, run_cleanly


def test_import_does_nothing(script):
    program = script("""
        assert threading.active_count() == 1
        late = {"npurt_cpu", "npurt_acl", "npurt.debug", "ml_dtypes", "cffi", "pytest", "multiprocessing", "torch"}
        assert not late & set(sys.modules)
    """)
    run_cleanly(PYTHON, program, NPURT_DRIVER="nonsense", NPURT_CPU_MEMORY="nonsense")
