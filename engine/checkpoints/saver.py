"""Writing checkpoints in the background. A folder gets its name only when every rank's file is on disk."""

import os
import secrets
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from pmoe import folders
from pmoe.engine.checkpoints.checkpoint import SUMS, VERSION, CheckpointIndex, Metadata, Stored, sha256
from pmoe.engine.checkpoints.tensor_shards import TensorShard
from pmoe.engine.config.run_files import MANIFEST, folder_of, listed, step_of
from pmoe.engine.runtime.world import World
from pmoe.errors import NotFinite, UserError

Written = tuple[str, str, list[tuple[str, tuple[int, ...], int, int]]]
"""A file, its checksum, and the name, shape, start and stop of each shard in it."""


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Saver:
    def __init__(self, run: Path, keep: int, world: World) -> None:
        self.run, self.keep, self.world = run, keep, world
        # This job's own, since ranks of an earlier one that were cut off may still be writing.
        self.partial = run / "checkpoints" / f"partial-{world.control.first(lambda: secrets.token_hex(4))}"
        self.pool = ThreadPoolExecutor(1, "pmoe-save")
        self.pending: Future[None] | None = None
        self.copies: dict[str, Tensor] = {}

    def save(self, state: list[TensorShard], metadata: Metadata) -> None:
        """Copies this rank's share of the state, and returns while it is written."""
        self.wait()
        # Ranks with the same values take turns, by name since their lists may differ.
        mine = [p for p in state if p.holders[sum(p.name.encode()) % len(p.holders)] == self.world.rank]
        for name, _, _, values, _ in mine:
            if name not in self.copies:
                self.copies[name] = torch.empty_like(values, device="cpu", pin_memory=values.is_cuda)
            self.copies[name].copy_(values, non_blocking=True)
        if self.world.device.type == "cuda":
            torch.cuda.synchronize()
        self.pending = self.pool.submit(self._save, mine, metadata)

    @property
    def failed(self) -> bool:
        return self.pending is not None and self.pending.done() and self.pending.exception() is not None

    def wait(self) -> None:
        """Until the last checkpoint is complete. If any rank could not write it, all raise."""
        pending, self.pending = self.pending, None
        if pending is not None:
            pending.result()

    def _save(self, mine: list[TensorShard], metadata: Metadata) -> None:
        channel = self.world.control.for_thread("saving")
        try:
            channel.first(self._prepare)
            written = channel.collect(channel.each(lambda: self._write(mine) if mine else None))
            channel.first(lambda: self._commit([*filter(None, written)], metadata))
        except UserError as error:
            channel.first(lambda: shutil.rmtree(self.partial, ignore_errors=True))
            if isinstance(error, NotFinite):
                raise NotFinite(f"could not save step {metadata.step}, as {error}") from None
            raise UserError(
                f"could not save step {metadata.step} in {self.run}: {error}. Earlier checkpoints are "
                "intact; "
                "mend that, and run the same command again"
            ) from error

    def _prepare(self) -> None:
        for stale in self.partial.parent.glob("partial*"):
            shutil.rmtree(stale, ignore_errors=True)
        self.partial.mkdir(parents=True, exist_ok=True)

    def _write(self, mine: list[TensorShard]) -> Written:
        tensors = {shard.name: self.copies[shard.name] for shard in mine}
        for name, values in tensors.items():
            # numpy, as torch would start a second pool of threads beside the one that trains.
            if values.is_floating_point() and not np.isfinite(values.float().numpy()).all():
                raise NotFinite(f"{name} is not finite")
        path = self.partial / f"rank-{self.world.rank:05d}.safetensors"
        # A network file system may not show rank 0's new folder yet.
        self.partial.mkdir(exist_ok=True)
        try:
            save_file(tensors, path)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        # safetensors leaves the file to its owner alone, whatever the umask.
        with suppress(PermissionError):
            path.chmod(self.partial.stat().st_mode & 0o666)
        sync(path)
        return path.name, sha256(path), [(p.name, p.shape, p.start, p.start + len(p.values)) for p in mine]

    def _commit(self, written: list[Written], metadata: Metadata) -> None:
        tensors: dict[str, Stored] = {}
        for file, _, contents in written:
            for name, shape, start, stop in contents:
                tensors.setdefault(name, Stored(shape=shape, runs=[])).runs.append((file, start, stop))
        metadata = CheckpointIndex(**dict(metadata), version=VERSION, tensors=tensors)
        (self.partial / MANIFEST).write_text(metadata.model_dump_json(), "utf-8")
        sums = {file: digest for file, digest, _ in written} | {MANIFEST: sha256(self.partial / MANIFEST)}
        (self.partial / SUMS).write_text("".join(f"{digest}  {file}\n" for file, digest in sums.items()))
        for path in (self.partial / MANIFEST, self.partial / SUMS, self.partial):
            sync(path)
        self.partial.rename(folder_of(self.run, metadata.step))
        sync(self.partial.parent)

        kept = [*metadata.finished, *([metadata.best.step] if metadata.best else [])]
        for old in listed(self.run)[: -self.keep]:
            if step_of(old) not in kept:
                self._delete(old)

    def _delete(self, old: Path) -> None:
        """Unless a reader has pinned it. The next save then tries again."""
        with ExitStack() as stack:
            with suppress(FileNotFoundError, PermissionError):
                if not folders.try_lock(stack.enter_context((old / SUMS).open("r+b")).fileno()):
                    return
            # Renamed first, so that a kill never leaves half a checkpoint under a good name.
            gone = old.rename(self.partial.with_name(f"{self.partial.name}-{old.name}"))
        # On NFS a file that is open elsewhere stays.
        shutil.rmtree(gone, ignore_errors=True)
