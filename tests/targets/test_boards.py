import pytest

from nnmcu.boards import all_boards, load_board
from nnmcu.bundled import bundled
from nnmcu.errors import BadInput

PROFILE = (bundled("board_profiles") / "nucleo_f401re.toml").read_text()


def test_stm32_is_the_mlperf_reference_board():
    board = load_board("stm32")
    assert (board.name, board.clock_hz, board.ram_bytes) == (
        "nucleo_l4r5zi",
        120_000_000,
        640 << 10,
    )
    assert board.machine.instruction_set == "v7em"
    assert board.ram_bytes - 2048 < board.machine.ram_bytes < board.ram_bytes


def test_an_unknown_board_suggests_the_nearest():
    with pytest.raises(BadInput, match="did you mean nucleo_l476rg"):
        load_board("nucleo_l476")


def test_pages_cover_the_flash():
    for board in (board for board in all_boards() if board.bootloader):
        assert sum(map(len, board.pages)) == board.flash_bytes
    assert [len(page) >> 10 for page in load_board("nucleo_f401re").pages[3:7]] == [
        16,
        64,
        128,
        128,
    ]


def test_a_profile_saved_on_windows_is_the_same_board(tmp_path):
    path = tmp_path / "mes cartes é" / "nucleo_f401re.toml"
    path.parent.mkdir()
    path.write_bytes(PROFILE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_board(path) == load_board("NUCLEO-F401RE")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 2", "format cannot be 2"),
        ("format = 1", "format = 2\nnew_key = 1", "format cannot be 2"),
        ("format = 1", "format = true", "format cannot be True"),
        ("format = 1", "format =", "not a TOML file"),
        ("clock_mhz", "clock_mzh", "did you mean clock_mhz"),
        ("clock_mhz = 84", "", "'clock_mhz' is missing"),
        ("clock_mhz = 84", 'clock_mhz = "84"', "must be a whole number"),
        ("clock_mhz = 84", "clock_mhz = 300", "the nearest that it can is 180"),
        ('"stm32f4"', '"stm32f44"', "did you mean stm32f4"),
        ('"cortex-m4"', '"cortex-m0"', "core cannot be 'cortex-m0'"),
        ('"USART2"', '"USART2; rm"', "did you mean USART2"),
        ('"PA2"', '"PA16"', "no pin of stm32f4"),
        ("kib = 96", "kib = -96", "ram.kib is -96"),
        ("0x2000_0000", "0x2000_0004", "multiple of 1024"),
        ("0x2000_0000", "0x0800_0400", "overlap"),
        ("line_bytes = 16", "line_bytes = 16.0", "line_bytes cannot be 16.0"),
        ("[16, 16, 16, 16, 64, 128]", "[]", "page_kib"),
        ("[16, 16, 16, 16, 64, 128]", "16", "must be a list"),
        ('labels = ["NODE_F401RE", "NOD_F401RE"]', 'labels = [""]', "drive.labels"),
        ('[drive]\nlabels = ["NODE_F401RE", "NOD_F401RE"]', "", "does not describe"),
    ],
)
def test_a_mistake_in_a_profile_is_named(tmp_path, old, new, message):
    assert old in PROFILE
    path = tmp_path / "mine.toml"
    path.write_text(PROFILE.replace(old, new))
    with pytest.raises(BadInput, match=message) as refusal:
        load_board(path)
    assert str(path) in refusal.value.message


def test_a_missing_profile_is_named(tmp_path):
    with pytest.raises(BadInput, match="cannot read"):
        load_board(tmp_path / "absent.toml")
