"""Small Parquet, ArrayRecord, CSV, JSON Lines and text files, and conformance cases over them."""

import gzip
import json
from unittest import mock

import numpy as np

import headrace as hr
from headrace.formats.tables import parquet

PARTS = (range(13), range(0), range(13, 30))


def write_array_record(path, records, options="group_size:1"):
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(path), options)
    for record in records:
        writer.write(record)
    writer.close()
    return path


def _written(folder, suffix, write):
    paths = [folder / f"part-{number}.{suffix}" for number in range(len(PARTS))]
    for path, ids in zip(paths, PARTS, strict=True):
        if not path.exists():
            write(path, ids)
    return paths


def parquets(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema({"id": "int32", "name": "string", "x": pa.list_(pa.float32())})

    def write(path, ids):
        rows = [{"id": i, "name": f"n{i % 2}", "x": [i] * (2 if i < 20 else i % 3)} for i in ids]
        pq.write_table(pa.Table.from_pylist(rows, schema), path, row_group_size=5)

    return hr.parquet(_written(folder, "parquet", write))


def large_groups(folder):
    with mock.patch.object(parquet, "LARGE_GROUP_BYTES", 0):
        return parquets(folder)


def array_records(folder):
    def write(path, ids):
        write_array_record(path, [b"%d" % i for i in ids], "group_size:3")

    return hr.array_record(_written(folder, "array_record", write))


def csvs(folder):
    def write(path, ids):
        path.write_text("id,x,note\n" + "".join(f'{i},{i / 2},"a\n{i}"\n\n' for i in ids))

    return hr.csv(_written(folder, "csv", write))


def jsonls(folder, compress=bytes):
    def write(path, ids):
        path.write_bytes(compress("\r\n".join(json.dumps({"id": i}) for i in ids).encode()))

    return hr.jsonl(_written(folder, "jsonl", write))


def texts(folder):
    def write(path, ids):
        path.write_text("".join(f"{i or ''}\n" for i in ids), "utf-16")

    return hr.text(_written(folder, "txt", write))


def drawn(element, rng):
    return element, np.float64(rng.random())


TABLE_CASES = {
    "parquet": lambda folder: parquets(folder).random_map(drawn).batch(4, pad=0),
    "parquet, large groups": lambda folder: (
        large_groups(folder).skip(2).repeat(2).random_map(drawn).batch(4, pad=0)
    ),
    "parquet, shuffled": lambda folder: large_groups(folder).shuffle().shard(1, 2),
    "parquet, row groups permuted": lambda folder: large_groups(folder).shuffle(buffer=3),
    "array_record": lambda folder: array_records(folder).shuffle().batch(4),
    "array_record, permuted": lambda folder: array_records(folder).shuffle(buffer=3).batch(4),
    "csv": lambda folder: csvs(folder).repeat(2).random_map(drawn).batch(7),
    "csv, shuffled": lambda folder: csvs(folder).shuffle().shard(1, 2),
    "jsonl": lambda folder: jsonls(folder).filter(lambda row: row["id"] % 3),
    "jsonl, compressed": lambda folder: jsonls(folder, gzip.compress).random_map(drawn).batch(4),
    "text, pieces permuted": lambda folder: texts(folder).shuffle(buffer=3),
}
