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
"""
