import re
from pathlib import Path

import pytest

import kernelbook as kb
from kernelbook import files
from kernelbook.catalogue import load_device
from kernelbook.device import device_files, migrations
from kernelbook.device.device_files import device_file, standalone_text, told_apart

DRAM = '[figures.dram_bandwidth]\nvalue = 76\nunit = "GB/s"\n'


@pytest.mark.parametrize("name", files.bundled("data/devices", ".toml"))
def test_every_bundled_figure_has_a_source(name):
    assert all(figure.source for figure in load_device(name.upper()).figures.values())


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[1].glob("stored/*.toml")), ids=lambda p: p.name)
def test_stored_files_still_open(path):
    assert kb.explain(kb.plan("MUL_MAT(m=512,n=64,k=512)", path)).seconds > 0


@pytest.mark.filterwarnings("ignore:.*mine.toml")  # of the é in the comment; tests/test_files.py has those warnings
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_files_as_editors_save_them(tmp_path, et, encoding, newline):
    text = "# café\n" + device_file("et-soc-1").read_text()
    (tmp_path / "mine.toml").write_bytes(text.replace("\n", newline).encode(encoding))
    assert load_device(tmp_path / "mine.toml") == et


def test_any_unit_of_the_right_kind(edited_device, et):
    for old, new in [
        (DRAM, DRAM.replace("76", "0.076").replace("GB", "TB")),
        ('104\nunit = "us"', '62400\nunit = "cycles"'),
    ]:
        assert load_device(edited_device(old, new)).costs() == pytest.approx(et.costs(), rel=1e-9, abs=0)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("value = 76\n", "value = -76\n", "figures.dram_bandwidth.value: must be greater than 0, not -76"),
        ("value = 76\n", "value = 0\n", "greater than 0"),
        ("value = 76\n", "value = nan\n", "finite"),
        ("value = 76\n", 'value = "76"\n', "must be a valid number"),
        ("value = 76\n", "value = true\n", "must be a valid number"),
        ("value = 76\n", "", "figures.dram_bandwidth.value is missing"),
        ("value = 76\n", "valeu = 76\n", "Did you mean 'value'"),
        ("value = 76\n", "value = 76,5\n", r"not valid TOML: .*line \d+"),
        ("[figures.dram_bandwidth]", "[figures.dram_bandwith]", "Did you mean 'dram_bandwidth'"),
        (DRAM, DRAM.replace("GB/s", "Gb/s"), "Did you mean 'GB/s'"),
        (DRAM, DRAM.replace("GB/s", "MHz"), "dram_bandwidth must be in .*GB/s.*, not MHz"),
        ("value = 32\n", "value = 2.5\n", "not a whole number"),
        ("range = [730, 1345]\n", "", "assumed needs range"),
        ("range = [730, 1345]\n", "range = [1, 2]\n", "outside its range"),
        ('design = "et"', 'design = "ett"', "Did you mean 'et'"),
        ("format = 1", "format = 2", "has format 2.*upgrade"),
        ("covariance = [", "covariance = [[1.0],", "must be 9 x 9"),
    ],
)
def test_bad_files(edited_device, old, new, cause):
    with pytest.raises(kb.InputError, match=f"mine.toml.*{cause}"):
        load_device(edited_device(old, new))


def test_a_file_with_a_base_gives_only_what_differs(tmp_path, phone):
    path = tmp_path / "mine.toml"
    path.write_text('base = "S26+"\n[figures.vtcm_size]\nvalue = 4\nunit = "MiB"\n')
    mine = load_device(path)
    assert (mine.name, mine.size("vtcm_size"), mine.fit) == ("mine", 4 << 20, phone.fit)
    assert mine.costs() == pytest.approx(phone.costs(), abs=0)
    for text, cause in [('base = "s26"', "Did you mean 's26\\+'"), ('base = "hexagon"', "'peak_rate' is missing")]:
        path.write_text(text)
        with pytest.raises(kb.InputError, match=f"mine.toml.*{cause}"):
            load_device(path)


def test_a_fact_of_the_chip_leaves_the_others_as_the_base_has_them(tmp_path):
    path, card = tmp_path / "mine.toml", load_device("rtx-4090")
    path.write_text('base = "rtx-4090"\n[chip]\npower_w = 450\n')
    assert load_device(path).costs() == pytest.approx(card.costs(), abs=0)
    path.write_text('base = "rtx-4090"\n[chip]\narchitecture = "ampere"\n')
    assert not load_device(path).chip.id


def test_a_missing_figure_is_named(edited_device):
    table = "[figures.barrier]" + device_file("et-soc-1").read_text().split("[figures.barrier]")[1].split("\n\n")[0]
    with pytest.raises(kb.InputError, match="'barrier' is missing"):
        load_device(edited_device(table, ""))


@pytest.mark.parametrize("text", ['base = "rtx-4090"', 'base = "s25+"', standalone_text(device_file("s25+"))])
def test_a_title_changes_no_rate(tmp_path, text):
    rates = []
    for title in ("Mine", "Mine, calibrated"):
        (tmp_path / "mine.toml").write_text(f'title = "{title}"\n' + re.sub("(?m)^title = .*", "", text))
        rates.append(kb.estimate("gemma-4-e2b", tmp_path / "mine.toml", "Q4_0", n_gen=0).as_json())
    assert rates[0] == rates[1]


@pytest.mark.parametrize("title", [", calibrated", " of mine"])
@pytest.mark.parametrize(("line", "build"), [("", 9900), ("build = 11000\n", 11_000)])
def test_a_file_that_a_release_calibrated_keeps_its_build(tmp_path, title, line, build):
    text = (Path(__file__).parents[1] / "stored" / "074e93e" / "calibrated" / "hexagon.toml").read_text()
    (tmp_path / "mine.toml").write_text(line + text.replace(", calibrated", title))
    device = load_device(tmp_path / "mine.toml")
    assert (device.calibrated, device.build) == (True, build)


CARD = """backend = "cuda"
[figures]
dram_bandwidth = "1010 GB/s"
peak_rate = "82.6 TFLOP/s"
matrix_rate = "330 TFLOP/s"
dram_size = "24 GiB"
workers = "128 count"
cache_size = "72 MiB"
[chip]
clock_mhz = 2520
power_w = 450
"""


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CARD.replace("2520", "2.52"), "clock_mhz comes to 2.52 MHz"),
        (CARD.replace("2520", "2520000000"), "clock_mhz"),
        (CARD.replace("2520", "252"), "clock_mhz comes to 252 MHz"),
        (CARD.replace("450", "0.45"), "power_w"),
        (CARD.replace("128 count", "16384 count"), "16,384 workers.*not CUDA cores"),
        (CARD.replace("128 count", "768 count").replace("82.6", "8.91"), "peak_rate / workers.*not CUDA cores"),
        (CARD.replace("128 count", "512 count"), "64 FLOP a cycle.*tensor cores"),
        ('base = "rtx-4090"\n[figures]\nworkers = "512 count"', "tensor cores"),
        (CARD.replace("128 count", "1 count"), "peak_rate / workers"),
        (CARD.replace('backend = "cuda"', "").replace("128 count", "3584 count").replace("82.6", "12.7"), "workers"),
        ('base = "rtx-4090"\n[chip]\nclock_mhz = 2.52', "clock_mhz"),
        ('base = "rtx-4090"\n[figures]\nworkers = "16384 count"', "workers"),
        ('base = "s25+"\n[figures]\nclock = "1710 GHz"', "clock"),
        ('base = "s25+"\n[figures]\nclock = "1.71 MHz"', "clock"),
        ('base = "s26+"\n[figures]\npeak_rate = "25 GFLOP/s"', "peak_rate"),
        ('base = "s26+"\n[figures]\nsystem_reserve = "3072 GiB"', "system_reserve"),
    ],
    ids=lambda value: value[:20],
)
def test_figures_that_no_chip_has(tmp_path, text, cause):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(kb.InputError, match=f"mine.toml.*{cause}"):
        load_device(tmp_path / "mine.toml")


@pytest.mark.parametrize("chip", ["rtx-4090", "radeon-780m", "a100-sxm-80", "m1-max-32"])
@pytest.mark.parametrize("name", ["dram_bandwidth", "peak_rate", "matrix_rate", "dram_size", "cache_size"])
@pytest.mark.parametrize("factor", [1 / 1024, 1024])
def test_a_slip_of_one_prefix_in_any_peak_or_size(tmp_path, chip, name, factor):
    figure = load_device(chip).figures[name]
    (tmp_path / "mine.toml").write_text(f'base = "{chip}"\nfigures.{name} = "{figure.value * factor} {figure.unit}"')
    with pytest.raises(kb.InputError, match=f"{name}.*check the units"):
        load_device(tmp_path / "mine.toml")


@pytest.mark.parametrize(
    ("backend", "bandwidth", "peak", "size", "workers"),
    [
        ("cpu", "1228 GB/s", "30 TFLOP/s", "12288 GiB", 384),  # a server
        ("cpu", "21000 TB/s", "12500 TFLOP/s", "44 GiB", 1),  # a wafer
        ("cuda", "576 TB/s", "5760 TFLOP/s", "13400 GiB", 4096),  # a rack, as one device
        ("vulkan", "38 GB/s", "125 GFLOP/s", "4 GiB", 12),  # a netbook's GPU
    ],
)
def test_huge_and_tiny_hardware_is_taken(tmp_path, backend, bandwidth, peak, size, workers):
    figures = {"dram_bandwidth": bandwidth, "peak_rate": peak, "matrix_rate": peak, "dram_size": size}
    lines = [f'figures.{name} = "{value}"' for name, value in (figures | {"workers": f"{workers} count"}).items()]
    (tmp_path / "mine.toml").write_text("\n".join([f'backend = "{backend}"', *lines]))
    assert kb.estimate("smollm2-135m", tmp_path / "mine.toml", n_prompt=0)[0].tokens_per_s > 1


@pytest.mark.parametrize(
    ("text", "workers"),
    [
        (CARD.replace("128 count", "512 count").replace("clock_mhz = 2520", ""), 512),
        (CARD.replace("128 count", "512 count").replace("cuda", "vulkan"), 512),  # Intel counts narrower units
        ('base = "rtx-4090"\n[figures]\npeak_rate = "13 TFLOP/s"', 128),
    ],
)
def test_workers_that_the_files_own_figures_allow_are_taken(tmp_path, text, workers):
    (tmp_path / "mine.toml").write_text(text)
    assert load_device(tmp_path / "mine.toml").size("workers") == workers


def test_a_what_if_may_be_bold_but_not_in_the_wrong_unit(phone):
    assert phone.with_values({"clock": "10x", "dram_bandwidth": 1e6}).cost("dram_bandwidth") == pytest.approx(1e-15)
    with pytest.raises(kb.InputError, match=r"clock comes to 2\.1e\+06 MHz"):
        phone.with_values({"clock": 2100})


def test_devices_with_one_name_are_told_apart(tmp_path):
    card = load_device("rtx-4090")
    keys = [device_file("rtx-4090"), tmp_path / "old/card.toml", tmp_path / "new/card.toml", tmp_path / "b.toml", card]
    names = [device.name for device in told_apart(dict.fromkeys(keys, card))]
    assert names == ["rtx-4090", "old/card.toml", "new/card.toml", "b.toml", "rtx-4090 (5)"]


def test_two_files_of_one_name_in_an_estimate(tmp_path, command):
    paths = [tmp_path / folder / "card.toml" for folder in ("old", "new")]
    for path, bandwidth in zip(paths, ("505", "1010"), strict=True):
        path.parent.mkdir()
        path.write_text(CARD.replace("1010", bandwidth))
    rates = kb.estimate("llama-3.2-1b", [*paths, paths[0]], n_prompt=0).as_json()
    assert [rate["device"] for rate in rates] == ["old/card.toml", "new/card.toml"]
    assert rates[0]["tokens_per_s"] < rates[1]["tokens_per_s"]
    out = command("estimate", "llama-3.2-1b", "--device", ",".join(map(str, paths)), "-p", "0")[1]
    assert ("| old/card.toml |" in out, "| new/card.toml |" in out) == (True, True)


@pytest.mark.parametrize("name", ["gfx1151", "8gen2"])
def test_a_file_that_lacks_the_parameters_added_since_gets_their_bundled_values(name, tmp_path):
    device = load_device(name)
    _, newer = migrations._ADDED_SINCE[device.design]
    older = device.model_copy(update={"figures": {key: one for key, one in device.figures.items() if key not in newer}})
    (tmp_path / "old.toml").write_text(device_files.text_of(older))
    assert len(older.figures) < len(device.figures)
    assert load_device(tmp_path / "old.toml").figures == device.figures
