"""Warning of programs that finish here, but deadlock on HCCL because it connects ranks inside their calls.

On HCCL three kinds of call block the host until the peers have begun their matching calls: a join, a communicator's
first collective of a kind, and its first send or receive with a peer, in either direction. These are the *blocking
calls*. A program deadlocks if one of them must return before a call that it waits for can begin.

Nothing blocks here. Each blocking call is written to a log that all processes read, with a vector clock of the
blocking calls that must return before it begins. The clock follows each host thread's own order, and passes through
streams, events and communication to the host waits that depend on them. A call that completes a cycle in the log warns.

Only order that the program itself imposes is counted, so timing decides at most which rank sees the cycle.
"""

from npurt_cpu.comm.first_contact._watch import ClockedStream, FirstContactChecker, RankWatcher

__all__ = ["ClockedStream", "FirstContactChecker", "RankWatcher"]
