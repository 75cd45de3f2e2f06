"""The numbers of the enumerations, and the text that holds them."""

import json
from enum import Enum
from operator import attrgetter

import pytest

import meshtwin as ttnn
from helpers import ROOT

_ROWS = [line.split() for line in (ROOT / "conformance" / "tables" / "enums.txt").read_text().splitlines()[1:]]
TTNNS = {name: {key: int(number) for key, number in (each.split("=") for each in members)} for name, *members in _ROWS}


@pytest.mark.parametrize("name", TTNNS)
def test_members_have_ttnns_numbers(name):
    ours = {key: member.value for key, member in attrgetter(name)(ttnn).__members__.items()}
    if name == "UnaryOpType":  # it has only the activations that are implemented
        assert ours.items() <= TTNNS[name].items()
    else:
        assert ours == TTNNS[name]


def test_the_table_has_every_enumeration():
    public = [getattr(ttnn, name) for name in ttnn.__all__]
    ours = {each.__name__ for each in public if isinstance(each, type) and issubclass(each, Enum)}
    assert ours <= {name.rpartition(".")[2] for name in TTNNS}


def test_json_is_ttnns():
    """The texts are what TTNN 0.81.1 wrote."""
    memory = '{"buffer_type":1,"created_with_nd_shard_spec":false,"memory_layout":3,"per_core_allocation":false}'
    assert ttnn.L1_WIDTH_SHARDED_MEMORY_CONFIG.to_json() == memory
    assert ttnn.MemoryConfig.from_json(memory) == ttnn.L1_WIDTH_SHARDED_MEMORY_CONFIG
    text = (
        '{"fused_activation":{"op_type":58,"param":[]},"in0_block_w":1,"num_workers_per_dram_bank":1,'
        '"per_core_M":1,"per_core_N":1}'
    )
    config = ttnn.MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig.from_json(text)
    assert config.fused_activation.op_type is ttnn.UnaryOpType.SILU and config.to_json() == text
    with pytest.raises(NotImplementedError, match="per_core_allocation"):
        ttnn.MemoryConfig.from_json(memory.replace("false}", "true}"))


def test_json_of_the_first_release_keeps_its_meaning():
    written = json.loads((ROOT / "tests" / "fixtures" / "release-0.1.0-configs.json").read_text())
    for name, fields in written.items():
        if "buffer_type" in fields:
            memory = ttnn.MemoryConfig.from_json(json.dumps(fields))
            assert f"{memory.memory_layout.name} {memory.buffer_type.name}" == name
        else:
            config = ttnn.MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig.from_json(json.dumps(fields))
            assert config.fused_activation == ttnn.UnaryWithParam(ttnn.UnaryOpType[name], 1.0)
