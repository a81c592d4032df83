from benchmarks.faults.planting import Change

CHANGES: tuple[Change, ...] = ()
