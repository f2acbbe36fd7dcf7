"""Worker processes that stay up between tests. A hang fails with every rank's stack."""

import contextlib
import faulthandler
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import tempfile
import time
import traceback
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

from harness import late
from harness.oracle import OneProcess, OneRank, assert_same, play, training

LIMIT = float(os.environ.get("NAUGHT_TEST_LIMIT", 120))  # seconds until a test counts as hung
GRACE = 5  # seconds that the other ranks get once one has failed

# Workers are forked from a server that has done the slow imports once.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["naught.api", "pytest", "transformers.models.llama.modeling_llama"])


class RankFailed(AssertionError):
    pass


def _serve(rank, size, folder, pipe, group_backend):
    gc.freeze()  # a collection would walk, and so copy, all that the server has imported
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False  # it would round convolutions to 10 bits
    stacks = os.open(f"{folder}/stacks{rank}", os.O_WRONLY | os.O_CREAT)
    faulthandler.register(signal.SIGUSR1, stacks)
    faulthandler.enable(stacks)
    late.install()
    dist.init_process_group(group_backend, f"file://{folder}/store", rank=rank, world_size=size)
    with contextlib.suppress(EOFError):
        while True:
            task = pipe.recv_bytes()
            try:
                function, args, backend = pickle.loads(task)
                with late.running_late() if backend == "late" else contextlib.nullcontext():
                    answer = cloudpickle.dumps((True, function(rank, *args)))
            except BaseException:
                answer = pickle.dumps((False, traceback.format_exc()))
            pipe.send_bytes(answer)


def transport_of(backend):
    return "collective" if backend == "late" else backend


def _play(rank, size, loop, fields):
    return play(loop, OneRank(rank, size, fields))


class Ranks:
    def __init__(self, size, group_backend="gloo"):
        self.size, self.group_backend = size, group_backend
        self.processes, self.pipes, self.folder = [], [], None

    def start(self):
        self.folder = tempfile.TemporaryDirectory(prefix="naught-ranks-")
        for rank in range(self.size):
            ours, theirs = _context.Pipe()
            arguments = rank, self.size, self.folder.name, theirs, self.group_backend
            self.processes.append(_context.Process(target=_serve, args=arguments))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.folder:
            self.folder.cleanup()
        self.processes, self.pipes, self.folder = [], [], None

    def run(self, function, *args, backend=None, may_die=()):
        """Return what `function(rank, *args)` gives on each rank. With `backend="late"` streams run late."""
        if not self.processes:
            self.start()
        task = cloudpickle.dumps((function, args, backend))
        for pipe in self.pipes:
            pipe.send_bytes(task)
        answers, deadline = {}, time.monotonic() + LIMIT
        while waiting := [pipe for rank, pipe in enumerate(self.pipes) if rank not in answers]:
            ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
            if not ready:
                break
            for pipe in ready:
                rank = self.pipes.index(pipe)
                try:
                    answers[rank] = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    answers[rank] = (True, None) if rank in may_die else (False, f"died\n{self._stacks(rank)}")
                if not answers[rank][0]:
                    deadline = min(deadline, time.monotonic() + GRACE)
        hung = [rank for rank in range(self.size) if rank not in answers]
        for rank in hung:
            os.kill(self.processes[rank].pid, signal.SIGUSR1)
        time.sleep(0.5 * bool(hung))
        problems = [f"rank {rank} failed: {text}" for rank, (fine, text) in sorted(answers.items()) if not fine]
        problems += [f"rank {rank} hangs:\n{self._stacks(rank)}" for rank in hung]
        if problems or may_die:
            self.stop()
        if problems:
            raise RankFailed("\n".join(problems))
        return [answers[rank][1] for rank in range(self.size)]

    def _stacks(self, rank):
        return Path(self.folder.name, f"stacks{rank}").read_text()

    def play(self, loop, backend="collective", **fields):
        """Return what each rank notes in `loop`, sharded with the fields of Config."""
        return self.run(_play, self.size, loop, {"transport": transport_of(backend)} | fields, backend=backend)

    def runs_like_one_process(self, loop, backend="collective", tolerance=1e-5, **fields):
        expected = play(loop, OneProcess(self.size, fields.get("device", "cpu")))
        assert_same(self.play(loop, backend, **fields), expected, tolerance)

    def trains_like_one_process(self, build, optimizer, loss, steps=3, micro_batches=1, clip=None, **fields):
        self.runs_like_one_process(training(build, optimizer, loss, steps, micro_batches, clip), **fields)
