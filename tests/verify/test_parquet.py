"""The Parquet reader against pyarrow, on random nested tables that pyarrow writes in random ways."""

import datetime
import decimal
import json
import random
import struct
import subprocess
import sys
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import BUILD, runner

PROGRAM = BUILD / "tests" / "parquet_rows"
EPOCH = datetime.datetime(1970, 1, 1)


def rows_of(file):
    return [json.loads(line) for line in runner(PROGRAM)(file).stdout.split("\n")[:-1]]


def text(rng):
    start = rng.choice(["", "The same start, ", "The same "])
    return start + "".join(rng.choices('ab \n"\\\0é世🙂', k=rng.choice([0, 1, 5, 80])))


def integers(bits, signed):
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)
    return lambda rng: rng.choice([low, high, rng.randint(low, high), rng.randint(0, 9)])


def decimals(digits, scale):
    return lambda rng: decimal.Decimal(f"{rng.randint(1 - 10**digits, 10**digits - 1)}e-{scale}")


def moment(rng):
    return EPOCH + datetime.timedelta(milliseconds=rng.randint(-(10**12), 4 * 10**12))


LEAVES = {
    pa.string(): text,
    pa.large_string(): text,
    pa.bool_(): lambda rng: rng.random() < 0.8,
    pa.null(): lambda rng: None,
    pa.float16(): lambda rng: struct.unpack("e", struct.pack("e", rng.gauss(0, 9)))[0],
    pa.float32(): lambda rng: rng.gauss(0, 9),
    pa.float64(): lambda rng: rng.gauss(0, 1e30),
    pa.date32(): lambda rng: moment(rng).date(),
    pa.time32("ms"): lambda rng: moment(rng).time(),
    pa.timestamp("ms"): moment,
    pa.timestamp("ns"): moment,
    pa.decimal128(7, 2): decimals(7, 2),
    pa.decimal128(15, 0): decimals(15, 0),
    pa.decimal256(60, 58): decimals(60, 58),
} | {
    getattr(pa, f"{sign}int{bits}")(): integers(bits, not sign)
    for sign in ["", "u"]
    for bits in [8, 16, 32, 64]
}

ENCODINGS = {
    "BOOLEAN": ["RLE"],
    "INT32": ["DELTA_BINARY_PACKED", "BYTE_STREAM_SPLIT"],
    "INT64": ["DELTA_BINARY_PACKED", "BYTE_STREAM_SPLIT"],
    "INT96": [],
    "FLOAT": ["BYTE_STREAM_SPLIT"],
    "DOUBLE": ["BYTE_STREAM_SPLIT"],
    "BYTE_ARRAY": ["DELTA_LENGTH_BYTE_ARRAY", "DELTA_BYTE_ARRAY"],
    "FIXED_LEN_BYTE_ARRAY": ["DELTA_BYTE_ARRAY", "BYTE_STREAM_SPLIT"],
}


def random_field(rng, name, depth):
    shape = rng.choice(["leaf", "text", "list", "struct", "map"] if depth else ["leaf", "text"])
    if shape == "list":
        kind = pa.list_(random_field(rng, "item", depth - 1))
    elif shape == "struct":
        kind = pa.struct([random_field(rng, f"f{i}", depth - 1) for i in range(rng.randint(1, 3))])
    elif shape == "map":
        kind = pa.map_(rng.choice([pa.string(), pa.int32()]), random_field(rng, "value", depth - 1))
    else:
        kind = pa.string() if shape == "text" else rng.choice(list(LEAVES))
    return pa.field(name, kind, nullable=kind == pa.null() or rng.random() < 0.75)


def random_value(rng, field, nulls):
    kind = field.type
    if field.nullable and rng.random() < nulls:
        return None
    if pa.types.is_struct(kind):
        return {child.name: random_value(rng, child, nulls) for child in kind}
    members = range(rng.choice([0, 1, 2, 4]))
    if pa.types.is_map(kind):
        return [(LEAVES[kind.key_type](rng), random_value(rng, kind.item_field, nulls)) for _ in members]
    if pa.types.is_list(kind):
        return [random_value(rng, kind.value_field, nulls) for _ in members]
    return LEAVES[kind](rng)


def as_json(value, kind):
    """What docs/data.md says that a value becomes."""
    if value is None:
        return None
    if pa.types.is_struct(kind):
        return {child.name: as_json(value[child.name], child.type) for child in kind}
    if pa.types.is_map(kind):
        return {str(key): as_json(item, kind.item_type) for key, item in value}
    if pa.types.is_list(kind):
        return [as_json(item, kind.value_type) for item in value]
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat().rstrip("0") if "." in value.isoformat() else value.isoformat()
    return f"{value:f}" if isinstance(value, decimal.Decimal) else value


def write_randomly(rng, table, file):
    options = {
        "compression": rng.choice(["none", "snappy", "zstd", "gzip"]),
        "data_page_version": rng.choice(["1.0", "2.0"]),
        "row_group_size": rng.choice([7, 150, 1000]),
        "data_page_size": rng.choice([1, 500, 2**20]),
        "write_batch_size": rng.choice([3, 1024]),
        "dictionary_pagesize_limit": rng.choice([100, 2**20]),  # past it, a column changes to PLAIN
        "use_compliant_nested_type": rng.random() < 0.5,
        "use_deprecated_int96_timestamps": rng.random() < 0.2,
        "store_decimal_as_integer": rng.random() < 0.5,
        "write_page_checksum": rng.random() < 0.5,
        "write_page_index": rng.random() < 0.5,
        "use_content_defined_chunking": rng.random() < 0.3,
    }
    pq.write_table(table, file, **options)
    if rng.random() < 0.6:
        columns = pq.ParquetFile(file).schema
        chosen = {each.path: rng.choice(["PLAIN", *ENCODINGS[each.physical_type]]) for each in columns}
        pq.write_table(table, file, use_dictionary=False, column_encoding=chosen, **options)


@pytest.mark.parametrize("seeds", [range(start, start + 50) for start in [0, 50, 100]], ids=str)
def test_random_tables_come_back_as_they_were_written(tmp_path, seeds):
    for seed in seeds:
        rng = random.Random(seed)
        row = pa.struct([random_field(rng, f"c{i}", 4) for i in range(rng.randint(1, 4))])
        nulls = rng.choice([0, 0.1, 0.5, 1])
        count = rng.choice([0, 1, 33, 129, 300])
        rows = [random_value(rng, pa.field("", row, False), nulls) for _ in range(count)]
        file = tmp_path / f"{seed}.parquet"
        table = pa.Table.from_pylist(rows, pa.schema(row))
        write_randomly(rng, table, file)
        expected = [json.dumps(as_json(each, row)) for each in table.to_pylist()]
        assert [json.dumps(each) for each in rows_of(file)] == expected, f"seed {seed}"


@pytest.mark.parametrize("level", [1, 9])
def test_long_gzip_pages(tmp_path, level):
    rng = random.Random(level)
    words = [uuid.UUID(int=rng.getrandbits(128)).hex[: rng.randint(1, 32)] for _ in range(3000)]
    rows = [
        {"text": " ".join(rng.choices(words, k=9)) + "!" * rng.randrange(300), "noise": rng.getrandbits(63)}
        for _ in range(10000)
    ]
    file = tmp_path / "long.parquet"
    options = {"compression": "gzip", "compression_level": level, "use_dictionary": False}
    pq.write_table(pa.Table.from_pylist(rows), file, **options)
    assert rows_of(file) == rows


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_memory_does_not_grow_with_a_row_group(tmp_path, compression):
    rng = random.Random(0)
    table = pa.table({"text": [rng.randbytes(500).hex() for _ in range(120_000)]})
    pq.write_table(table, tmp_path / "large.parquet", compression=compression)
    with subprocess.Popen([PROGRAM, tmp_path / "large.parquet"], stdout=subprocess.PIPE) as child:
        for _ in range(119_000):  # the rest do not fit in the pipe, so the program is still there
            assert child.stdout.readline()
        with open(f"/proc/{child.pid}/status") as status:
            [peak_kib] = [int(line.split()[1]) for line in status if line.startswith("VmHWM")]
        assert len(child.stdout.readlines()) == 1000
    assert peak_kib < 40 * 1024
