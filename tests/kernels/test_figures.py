"""A change that makes the generated code slower or larger fails here."""

from support.command import ROOT, nnmcu


def test_cycles_flash_and_ram_have_not_grown():
    done = nnmcu("test", ROOT / "benchmarks" / "figures" / "nnmcu.toml")
    assert done.status == 0, done.out + done.err
