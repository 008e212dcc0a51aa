"""Operations, enqueue, waits, vector clocks, lifetimes and observers. Internal."""
