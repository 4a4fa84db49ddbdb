"""Write a trace by hand, a step at a time, with no GPU of either kind."""

from streamschool.trace.model import Access, Alloc, Free, Lane, Mark, Op, RecordStream, Source, Trace, Wait

HOST = Lane("host", "cpu")


def stream(name, device="cuda:0"):
    return Lane(name, device)


def view(address, shape, strides=(1,), itemsize=1, device="cuda:0"):
    return Access(device, address, shape, strides, itemsize, False)


def whole(block):
    return view(block.address, (block.nbytes,), device=block.device)


class Program:
    def __init__(self):
        self.trace = Trace(simulated=True, hardware="paper")

    def add(self, step, lane, line=None, host=None, **fields):
        line = len(self.trace.steps) + 1 if line is None else line
        source = Source("job.py", line, f"statement_{line}()")
        host = host or (lane if lane.is_host else HOST)
        self.trace.steps.append(step(lane=lane, host=host, source=source, issued=0.0, **fields))
        return self.trace.steps[-1]

    def op(self, lane, reads=(), writes=(), name="kernel", kind="compute", **where):
        accesses = (*reads, *(access._replace(writes=True) for access in writes))
        return self.add(Op, lane, name=name, kind=kind, accesses=accesses, **where)

    def mark(self, lane, **where):
        return self.add(Mark, lane, via="event.record", **where)

    def wait(self, lane, other, via="wait_stream", **where):
        mark = other if isinstance(other, Mark) else self.mark(other, **where)
        return self.add(Wait, lane, mark=mark, via=via, **where)

    def alloc(self, lane, address, nbytes, **where):
        return self.add(Alloc, lane, device=lane.device, address=address, nbytes=nbytes, **where)

    def record_stream(self, block, lane, **where):
        return self.add(RecordStream, lane, block=block, **where)

    def free(self, block, **where):
        return self.add(Free, block.lane, block=block, **where)
