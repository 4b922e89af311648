import pytest
from hypothesis import given
from hypothesis import strategies as st

from image_shards.errors import UserError
from image_shards.formats.example_proto import (
    encode_bytes_feature,
    encode_integers_feature,
    join_example,
    parse_example,
)
from image_shards.formats.tfrecord import frame_record, read_records


@given(st.binary(), st.integers(1, 3000), st.lists(st.integers(-(2**63), 2**63 - 1)))
def test_protobuf_parses_joined_example(data, repeats, integers):
    record = join_example(
        encode_bytes_feature("a", data * repeats), encode_integers_feature("b", tuple(integers))
    )
    assert parse_example(record) == {"a": [data * repeats], "b": integers}


def test_read_records_detects_every_bit_flip_and_truncation(tmp_path):
    path, data = tmp_path / "records", frame_record(b"first")
    path.write_bytes(data * 2)
    assert list(read_records(str(path))) == [b"first"] * 2
    for n in range(1, len(data)):
        for damaged in (data[:n], data[:n] + bytes([data[n] ^ 1]) + data[n + 1 :]):
            path.write_bytes(data + damaged)
            with pytest.raises(UserError, match="record 2"):
                list(read_records(str(path)))
