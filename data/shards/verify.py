"""`pmoe data verify`: reads every sample as training would, and every shard against its checksum."""

import hashlib
import math
from functools import partial

import numpy as np

from pmoe.data.config import DataConfig
from pmoe.data.shards.manifest import ImageFormat, Manifest, Shard
from pmoe.data.shards.reader import OpenShard, read_table
from pmoe.data.shards.storage import Storage
from pmoe.errors import UserError
from pmoe.processes import in_parallel

READ_BYTES = 16 * 2**20
FAULTS_SHOWN = 20


def verify(shards: str, workers: int = 1) -> Manifest:
    storage = Storage(DataConfig(shards=shards))
    manifest = storage.manifest()
    jobs = [
        partial(_fault, storage, shard, manifest.layout)
        for split in manifest.splits.values()
        for shard in split
    ]
    if faults := [fault for fault in in_parallel(jobs, workers, "Verifying") if fault]:
        more = ["..."] if len(faults) > FAULTS_SHOWN else []
        raise UserError(
            "\n".join([f"{len(faults)} of {len(jobs)} shards are faulty:", *faults[:FAULTS_SHOWN], *more])
        )
    for file in (*manifest.hashes.values(), *manifest.attribute_tables.values()):
        storage.forget(file)
        read_table(storage, file, file.bytes, np.dtype("u1"))
    return manifest


def _fault(storage: Storage, shard: Shard, layout: ImageFormat) -> str | None:
    # What the server holds now is in question, not a copy from before.
    storage.forget(shard.tar)
    storage.forget(shard.index)
    step = max(1, READ_BYTES // math.prod(layout.shape))
    try:
        opened = OpenShard(storage, shard, layout)
        for first in range(0, shard.count, step):
            opened.read(np.arange(first, min(first + step, shard.count)))
    except UserError as error:
        return str(error)
    if hashlib.file_digest(opened.file, "sha256").hexdigest() != shard.tar.sha256:  # type: ignore[call-overload]
        return f"{opened.address} does not match the manifest's checksum; copy or prepare it again"
    return None
