"""What one command would gain from more cores, from its CPU time: python serial.py REPORT.json COMMAND...

Every piece of work runs in turn on one thread. A `Workers.map` can be no quicker than its largest piece, than
the time for which its pieces hold the GIL, or than its share of a core; all else is serial. A sample of
the CPU time tells whether the GIL is held, so the figures hold on a busy machine. Memory is taken to keep up.
"""

import ctypes
import json
import signal
import sys
import time
from pathlib import Path

CORES = 16
# Python's own signal handlers wait for the GIL, so this one is machine code.
HANDLER = """
@samples = global [2 x i64] zeroinitializer
declare i32 @PyGILState_Check()
define void @sample(i32 %signal) {
  %held = call i32 @PyGILState_Check()
  %place = getelementptr [2 x i64], [2 x i64]* @samples, i32 0, i32 %held
  %before = atomicrmw add i64* %place, i64 1 monotonic
  ret void
}
"""


class Meter:
    def __init__(self):
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_default_triple().create_target_machine()
        self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(HANDLER), machine)
        self.engine.finalize_object()
        self.samples = (ctypes.c_int64 * 2).from_address(self.engine.get_global_value_address("samples"))
        ctypes.CDLL(None).signal(signal.SIGPROF, ctypes.c_void_p(self.engine.get_function_address("sample")))
        signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
        self.saved = [0.0]  # the seconds that more cores would have saved, at each depth of nested maps
        self.maps = []  # of each outermost one: its seconds, those with the GIL, and its largest piece's

    def map(self, function, items, stage=None):
        results, pieces, before = [], [], list(self.samples)
        for item in items:
            self.saved.append(0.0)
            begun = time.thread_time()
            results.append(function(item))
            pieces.append((time.thread_time() - begun, self.saved.pop()))
        free, held = (now - then for now, then in zip(self.samples, before, strict=True))
        seconds = sum(own for own, _ in pieces)
        locked = seconds * held / (free + held) if free + held else seconds
        largest = max((own - saved for own, saved in pieces), default=0)
        self.saved[-1] += seconds - max(locked, largest, seconds / CORES)
        if len(self.saved) == 1:
            self.maps.append((seconds, locked, largest))
        return results


def main(report, *command):
    begun = time.thread_time()
    meter = Meter()
    started = time.thread_time() - begun  # Python's own start counts, and loading LLVM does not

    from atlasfuse.cli import main as atlasfuse
    from atlasfuse.runtime.workers import Workers

    Workers.map = meter.map
    atlasfuse([*command, "--threads", str(CORES)], standalone_mode=False)
    signal.setitimer(signal.ITIMER_PROF, 0)
    seconds = time.thread_time() - started
    found = {
        "seconds": seconds,
        "outside": seconds - sum(own for own, _, _ in meter.maps),
        "locked": sum(locked for _, locked, _ in meter.maps),
        "largest": max(largest for _, _, largest in meter.maps),
        "on_many": seconds - meter.saved[0],
    }
    Path(report).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
