"""Worker processes that stay up between tests. A hang fails with every rank's stack."""

import contextlib
import faulthandler
import gc
import io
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
import virtual_gpu

from harness import forking, late

LIMIT = float(os.environ.get("NAUGHT_TEST_LIMIT", 120))  # seconds until a test counts as hung
GRACE = 5  # seconds that the other ranks get once one has failed


class RankFailed(AssertionError):
    pass


class _ToCpu(cloudpickle.Pickler):
    """The test's own process has no GPU to receive a tensor on."""

    def reducer_override(self, value):
        if isinstance(value, torch.Tensor) and value.is_cuda:
            return value.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)


def _call(rank, function, args, backend):
    with late.running_late() if backend == "late" else contextlib.nullcontext():
        _ToCpu(answer := io.BytesIO()).dump((True, function(rank, *args)))
    if virtual_gpu.installed() and (faults := virtual_gpu.take_faults()):
        raise AssertionError("the virtual GPU found faults:\n" + "\n".join(map(str, faults[:20])))
    return answer.getvalue()


def _serve(rank, size, folder, pipe, group_backend, one_visible_gpu):
    gc.freeze()  # a collection would walk, and so copy, all that the server has imported
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False  # it would round convolutions to 10 bits
    stacks = os.open(f"{folder}/stacks{rank}", os.O_WRONLY | os.O_CREAT)
    faulthandler.register(signal.SIGUSR1, stacks)
    faulthandler.enable(stacks)
    late.install()
    if virtual_gpu.installed():
        if one_visible_gpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = str(rank)
        torch.cuda.set_device(0 if one_visible_gpu else rank)
    if group_backend:
        dist.init_process_group(group_backend, f"file://{folder}/store", rank=rank, world_size=size)
    with contextlib.suppress(EOFError):
        while True:
            task = pipe.recv_bytes()
            try:
                answer = _call(rank, *pickle.loads(task))
            except BaseException:
                answer = pickle.dumps((False, traceback.format_exc()))
            pipe.send_bytes(answer)


class Workers:
    """A process for each rank. They start with the first task, and again after one has failed."""

    def __init__(self, size, group_backend, gpu=False, one_visible_gpu=False):
        self.size, self.group_backend, self.gpu, self.one_visible_gpu = size, group_backend, gpu, one_visible_gpu
        self.processes, self.pipes, self.folder = [], [], None

    def start(self):
        self.folder = tempfile.TemporaryDirectory(prefix="naught-ranks-")
        for rank in range(self.size):
            ours, theirs = multiprocessing.connection.Pipe()
            arguments = rank, self.size, self.folder.name, theirs, self.group_backend, self.one_visible_gpu
            self.processes.append(forking.fork(_serve, *arguments, gpu=self.gpu))
            self.pipes.append(ours)
            theirs.close()

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.folder:
            self.folder.cleanup()
        self.processes, self.pipes, self.folder = [], [], None

    def run(self, function, args, backend, may_die):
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
