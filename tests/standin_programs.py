"""Functions for programs that run on a stand-in."""

from support import DEADLINE

HELPERS = f"""
    def attempt(function, *args):
        try:
            function(*args)
            print("fine")
        except (npurt.NpurtError, KeyboardInterrupt) as error:
            print(type(error).__name__)
    def when(condition, action):
        def run():
            deadline = time.monotonic() + {DEADLINE}
            while not condition() and time.monotonic() < deadline:
                time.sleep(0.005)
            action()
        threading.Thread(target=run, daemon=True).start()
    def ctrl_c():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    def is_in(function):
        frame = sys._current_frames()[threading.main_thread().ident]
        while frame and frame.f_code.co_name != function:
            frame = frame.f_back
        return frame is not None
    def fail_each_call(library, program):
        # Yields each function's name with what its failure raised. Counting by name keeps polls from shifting the rest.
        program(), library.standin_start_log(), program()
        for name in dict.fromkeys(library.standin_end_log().split()):
            for nth in range(1, 10_000):
                library.standin_fail(name, nth)
                try:
                    error = program()
                except npurt.NpurtError as raised:
                    error = raised.with_traceback(None)
                if not library.standin_failed_call():
                    assert error is None, error
                    break
                yield name.decode(), error
        library.standin_fail(b"", 0)
"""
