"""Exit and fork: what takes a process of its own to see."""

from support import PYTHON, assert_names, run, run_cleanly


def test_exit_finishes_queued_work(script):
    program = script("""
        import atexit
        x, gate = npurt.Device(0).zeros(1), threading.Event()
        npurt.kernel(lambda x: gate.wait() and print("ran"))(x, stream=x.device.create_stream())
        atexit.register(gate.set)
    """)
    assert run_cleanly(PYTHON, "-X", "dev", program) == "ran\n"


def test_an_exit_hook_registered_before_the_first_use_can_use_npurt(script):
    program = script("""
        import atexit
        atexit.register(lambda: print(npurt.ops.add(x, 1).numpy()))
        x = npurt.Device(0).full(1, 2)
    """)
    assert run_cleanly(PYTHON, "-X", "dev", program) == "[3.]\n"


def test_work_that_an_exit_hook_is_the_first_to_queue_is_finished(script):
    program = script("""
        import atexit
        atexit.register(lambda: npurt.kernel(lambda: 1 / 0)(stream=npurt.Device(0).default_stream))
    """)
    assert_names(run(PYTHON, program).stderr, "nobody waited", "ZeroDivisionError")


def test_an_uncaught_exception_waits_for_nothing(script):
    program = script("""
        npurt.kernel(threading.Event().wait)(stream=npurt.Device(0).default_stream)
        raise KeyError("mine")
    """)
    assert run(PYTHON, program, status=1).stderr.endswith("KeyError: 'mine'\n")


def test_an_error_that_nobody_waited_for_is_printed(script):
    program = script("""
        npurt.kernel(lambda: 1 / 0)(stream=npurt.Device(0).default_stream)
    """)
    assert_names(run(PYTHON, program).stderr, "nobody waited", "ZeroDivisionError", "program.py:2")


def test_a_fork_before_any_use_is_clean(script):
    program = script("""
        assert npurt.device_count() == 8 and (device := npurt.Device(0)).name
        if os.fork() == 0:
            print(npurt.ops.add(device.full(1, 1), npurt.Device(0).full(1, 2)).numpy())
        else:
            assert os.wait()[1] == 0
    """)
    assert run_cleanly(PYTHON, program) == "[3.]\n"


def test_a_fork_after_use_is_refused_in_the_child_only(script):
    program = script("""
        x = npurt.ops.fill(npurt.Device(0).empty(1 << 20), 4)
        x.device.synchronize()
        if os.fork() == 0:
            for use in (x.numpy, lambda: npurt.Device(0)):
                try:
                    use()
                except npurt.ClosedError as error:
                    print(error)
            x.free()
            sys.exit()
        assert os.wait()[1] == 0 and (x.numpy() == 4).all()
    """)
    lines = run_cleanly(PYTHON, "-W", "ignore::DeprecationWarning", program).splitlines()
    assert len(lines) == 2 and all("fork" in line and "spawn" in line for line in lines)


def test_a_forked_worker_finishes_its_queued_work(script):
    program = script("""
        import multiprocessing
        def work():
            npurt.kernel(lambda: 1 / 0)(stream=npurt.Device(0).default_stream)
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
    """)
    assert run(PYTHON, program).stderr.count("nobody waited") == 1


def test_a_forked_worker_reports_lost_errors_after_its_parent_counted_the_devices(script):
    program = script("""
        import multiprocessing
        def work():
            npurt.kernel(lambda: 1 / 0)(stream=npurt.Device(0).default_stream)
        npurt.device_count()
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
    """)
    assert run(PYTHON, program).stderr.count("nobody waited") == 1
