from benchmarks.gate.mutants import KINDS, ROOT, mutants


def test_every_mutant_changes_its_function_and_a_line_is_in_one_half():
    file = "_apollo.py"
    found = mutants({(file, line) for line in range(1, len((ROOT / file).read_bytes().splitlines()) + 1)})
    assert {mutant.kind for mutant in found} == set(KINDS)
    for mutant in found[:60]:
        sound, faulty = mutant.target().__code__, mutant.code()
        assert (faulty.co_code, faulty.co_consts) != (sound.co_code, sound.co_consts)
    held_out, others = ({mutant.span[0] for mutant in found if mutant.is_held_out == half} for half in (True, False))
    assert held_out and others and not held_out & others
