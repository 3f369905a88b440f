"""The kernels of `control_flow` against Capstone's operands and plain Python."""

import random
import re

import numpy as np
import pytest

from dehusk.kernels import control_flow
from dehusk.kernels.control_flow import CALL, JUMP, NO_TARGET, PADDING, RETURN, TERMINATOR
from dehusk.pe.call_graph import CallGraph
from dehusk.pe.disassembly import _MNEMONICS_BY_KIND, INVALID_MNEMONIC, disassemble_range, sweep_image
from dehusk.pe.image import ARM64, Image
from dehusk.pe.recurrence import MIN_CHUNK_INSTRUCTIONS, fingerprint_code
from tests.pe.samples import LAUNCHERS, read_launcher


def load_image(name):
    return Image(read_launcher(name))


@pytest.mark.parametrize("name", LAUNCHERS)
def test_kinds_match_mnemonics(name):
    sweep = sweep_image(load_image(name))
    expected = [
        TERMINATOR
        if mnemonic == INVALID_MNEMONIC
        else sum(kind for kind, members in _MNEMONICS_BY_KIND.items() if mnemonic in members)
        for mnemonic in sweep.get_mnemonics()
    ]
    assert sweep.kinds.tolist() == expected


@pytest.mark.parametrize("name", LAUNCHERS[:2])
def test_x86_references_match_capstone(name):
    image = load_image(name)
    graph, branch_count, operand_count = CallGraph(image), 0, 0
    for index, offset in enumerate(graph.offsets[:6000].tolist()):
        (instruction,) = disassemble_range(image, offset, 1)
        if re.fullmatch(r"(?:call|j(?![er]?cxz)\w+) 0x\w+", instruction.text):
            assert graph.branch_targets[index] == offset + int(instruction.operands, 16) - instruction.address
            branch_count += 1
        elif match := re.fullmatch(r"(?:call|jmp) \wword ptr \[(rip \+ )?(0x\w+)\]", instruction.text):
            address = int(match[2], 16) + (instruction.address + instruction.size if match[1] else 0)
            assert (graph.branch_targets[index], graph.operand_rvas[index]) == (NO_TARGET, address - image.image_base)
            operand_count += 1
        elif not instruction.mnemonic.startswith(("j", "call", "bnd")):
            assert graph.branch_targets[index] == NO_TARGET
    assert branch_count > 500 and operand_count > 20


def count_instructions_slowly(offsets, kinds, targets, first, limit):
    local_targets = []
    for index in range(first, len(offsets)):
        if offsets[index] >= limit:
            return index - first
        max_distance = control_flow.MAX_LOCAL_BRANCH_BYTES
        if kinds[index] & TERMINATOR:
            max_distance = control_flow.MAX_LOCAL_JUMP_BYTES if index > first else 0
        if not kinds[index] & CALL and targets[index] < min(limit, offsets[index] + max_distance):
            local_targets.append(targets[index])
        if kinds[index] & TERMINATOR and all(target <= offsets[index] for target in local_targets):
            return index - first + 1
    return len(offsets) - first


def test_function_length_matches_reference():
    rng, offsets = random.Random(0), np.arange(0, 1500, 5)
    for _ in range(300):
        kinds = np.array(rng.choices([0, CALL, TERMINATOR], [12, 2, 1], k=len(offsets)), np.uint8)
        targets = np.array([rng.randrange(1500) if rng.random() < 0.1 else NO_TARGET for _ in offsets])
        first, limit = rng.randrange(100), rng.randrange(500, 2000)
        actual = control_flow.count_function_instructions(offsets, kinds, targets, first, 5 * first, limit)
        assert actual == count_instructions_slowly(offsets, kinds, targets, first, limit)


@pytest.mark.parametrize("name", LAUNCHERS)
def test_fingerprints_are_equal_exactly_for_equal_masked_chunks(name):
    image = load_image(name)
    sweep, chunks, tokens = sweep_image(image), {}, []
    offsets = sweep.offsets.tolist()
    for start, stop, code, kind in zip(offsets, offsets[1:], sweep.codes.tolist(), sweep.kinds.tolist(), strict=False):
        if kind & PADDING:
            continue
        size = stop - start
        if image.machine == ARM64:
            kept = 0 if kind & JUMP else image.data[start] & 0x1F
        else:
            kept = image.data[start : start + (size if size < 5 else min(size - 4, 2))]
        tokens.append((start, (code, size, kept)))
        if kind & RETURN:
            if len(tokens) >= MIN_CHUNK_INSTRUCTIONS:
                chunks[tokens[0][0], stop] = tuple(token for _, token in tokens)
            tokens = []
    fingerprints, starts, stops = (values.tolist() for values in fingerprint_code(image))
    assert list(zip(starts, stops, strict=True)) == list(chunks)
    distinct_pairs = set(zip(fingerprints, chunks.values(), strict=True))
    assert 50 < len(distinct_pairs) == len(set(fingerprints)) == len(set(chunks.values()))
