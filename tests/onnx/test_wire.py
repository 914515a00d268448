"""Fuzzes the scanner against the protobuf library. ARENA_FUZZ_ROUNDS makes a run longer."""

import os
import random

import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper

import arena
from arena._graph.io import wire
from arena.onnx import load, save
from tests.onnx.builders import holding, tensor, weights, weights_everywhere

ROUNDS = int(os.environ.get("ARENA_FUZZ_ROUNDS", "3000"))


def shrink(message):
    """Make weights small, so that most mutations hit structure."""
    if isinstance(message, TensorProto):
        message.CopyFrom(tensor(message.name, weights(0, (65,))))
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                shrink(child)
    return message


SEEDS = [
    shrink(weights_everywhere()).SerializeToString(),
    holding(
        helper.make_tensor("f", TensorProto.FLOAT, [65], range(65)),
        helper.make_tensor("i", TensorProto.INT64, [150], range(100, 250)),
        helper.make_tensor("s", TensorProto.STRING, [1], [b"s" * 260]),
    ).SerializeToString(),
]


def reencode(message, rng):
    """The same message as no usual writer gives it: reordered, with long varints and groups."""
    fields = []
    for field, value in message.ListFields():
        if field.message_type:
            bodies = [
                reencode(m, rng) for m in ([value] if hasattr(value, "ListFields") else value)
            ]
            tag = wire.varint(field.number << 3 | 2, rng.choice([1, 1, 3]))
            fields.append(
                b"".join(tag + wire.varint(len(b), rng.randint(1, 5)) + b for b in bodies)
            )
        else:
            fields.append(type(message)(**{field.name: value}).SerializeToString())
    if rng.random() < 0.1:
        lookalike = wire.header(rng.choice([1, 5, 7, 9]), 300) + bytes(300)
        fields.append(wire.varint(99 << 3 | 3) + lookalike + wire.varint(99 << 3 | 4))
    rng.shuffle(fields)
    return b"".join(fields)


def mutant(seed):
    rng = random.Random(seed)
    data = bytearray(rng.choice(SEEDS))
    if rng.random() < 0.2:
        data = bytearray(reencode(onnx.ModelProto.FromString(bytes(data)), rng))
    for _ in range(rng.choice([0, 1, 1, 1, 2, 5])):
        at, other = rng.randrange(len(data)), rng.randrange(len(data))
        match rng.randrange(8):
            case 0:
                del data[at + 1 : at + rng.choice([2, 9, len(data)])]
            case 1:
                data[at:at] = data[other : other + rng.randrange(400)]
            case 2:
                data += rng.choice(SEEDS)
            case 3 | 4:
                data[at] ^= 1 << rng.randrange(8)
            case _:
                data[at] = rng.randrange(256)
    return bytes(data)


def parsed(data):
    try:
        return onnx.ModelProto.FromString(data).SerializeToString()
    except DecodeError:
        return None


def test_the_scanner_agrees_with_protobuf():
    outcomes = set()
    for seed in range(ROUNDS):
        data = mutant(seed)

        def read(start, end, data=data):
            return data[start:end]

        def rewritten(field, offset):
            """The same field in other bytes, so that every length around it has to change."""
            body = read(field.body, field.end)
            head = wire.varint(field.number << 3 | 2) + wire.varint(len(body), 5)
            return [head, body], len(head) + len(body)

        try:
            payloads = wire.find_payloads(read, len(data), lambda kind, field: True, least=0)
            found = parsed(b"".join(wire.splice(read, len(data), payloads, rewritten)))
        except arena.FormatError:
            payloads, found = [], None
        assert found == parsed(data), f"seed {seed}"
        outcomes.add((found is not None, len(payloads)))
    assert {(False, 0), (True, 2), (True, 5), (True, 10)} <= outcomes


@pytest.mark.ci
def test_a_mutant_is_refused_or_loads_with_the_weights_that_protobuf_sees(ctx, tmp_path):
    path, loaded = tmp_path / "m.onnx", 0
    for seed in range(ROUNDS // 5):
        data = mutant(seed)
        path.unlink(missing_ok=True)
        path.write_bytes(data)
        with ctx.speculate():
            try:
                model = load(ctx, path)
            except arena.FormatError:
                continue
            except Exception as error:
                pytest.fail(f"seed {seed}: {error!r}")
            loaded += 1
            save(model, tmp_path / "out.onnx")
        given, saved = (
            {
                t.name: onnx.numpy_helper.to_array(t).tobytes()
                for t in onnx.ModelProto.FromString(file).graph.initializer
                if t.name and t.data_type != TensorProto.STRING
            }
            for file in (data, (tmp_path / "out.onnx").read_bytes())
        )
        assert saved == given, f"seed {seed}"
    assert loaded > ROUNDS // 25
