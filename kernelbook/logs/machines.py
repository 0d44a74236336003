"""Whether a log's rows were measured on a device. A row is refused on evidence, and never for the lack of it."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from kernelbook.device.backends import GPU_BACKENDS, backend_of, backends_of, common
from kernelbook.device.datasheets import CPUS, datasheets
from kernelbook.device.device import Device
from kernelbook.device.device_files import bundled_devices, read_device
from kernelbook.device.host import HOST
from kernelbook.errors import InputError
from kernelbook.logs.cards import Card, card_in, is_integrated
from kernelbook.logs.rows import Row, Settings, one_of_each

# By llama.cpp's names for its backends and their devices. RPC is in many builds that never use it.
_BACKENDS = {name: name for name in (*GPU_BACKENDS, "hexagon", "et", "opencl", "sycl", "cann", "musa", "webgpu")}
_BACKENDS |= {"hip": "rocm", "mtl": "metal", "htp": "hexagon", "gpuopencl": "opencl", "openvino": "openvino"}
_BACKENDS |= dict.fromkeys(["cpu", "blas", "zendnn"], "cpu")
_MAKERS = {"cuda": "NVIDIA", "rocm": "AMD", "metal": "Apple"}
# By the codes that AMD's drivers give for a chip: its gfx version, or RADV's name.
_ARCHITECTURES = {
    "gcn5": "gfx906|vega20",
    "cdna1": "gfx908|arcturus",
    "cdna2": "gfx90a|aldebaran|mi200",
    "cdna3": "gfx94",
    "rdna3": "gfx110|navi3|phoenix|hawk",
    "rdna3.5": "gfx115|strix|krackan",
    "rdna4": "gfx120|navi4",
}
_INTEGRATED_MODELS = {
    "gfx90[29c]|raven|renoir": "vega",
    "gfx1035|rembrandt": "660m 680m",
    "gfx103[67]|raphael": "610m",
    "gfx1103|phoenix|hawk": "740m 760m 780m",
    "gfx1150|strix1": "880m 890m",
    "gfx1151|strix_halo": "8040s 8050s 8060s",
    "gfx1152|krackan": "820m 840m 860m",
}
_A_CPU = re.compile(r"\b(xeon|epyc|threadripper|processor|cpu)\b", re.IGNORECASE)
_BETWEEN_NAMES = re.compile(r", (?![^()]*\))")
_NUMBERED = re.compile(r"[A-Za-z]+(\d{1,2})")
_SEVERAL = re.compile(r"\b[2-8] ?[x\u00d7]|[x\u00d7] ?[2-8]\b")
# In a heading, "2x" counts cards only right before a card's name.
_COUNTED = re.compile(
    r"(?i)(?<![\w.])([2-8] ?[x\u00d7]|dual|quad) ?(nvidia|geforce|amd|radeon|[rg]tx|rx|[ahv][12]00|mi\d)"
)


def _text(told: Settings, name: str) -> str:
    return str(told.get(name, ""))


def _backends_in(text: object) -> list[str]:
    words = re.findall("[a-z]+", str(text).lower())
    return list(dict.fromkeys(_BACKENDS[word] for word in words if word in _BACKENDS))


def backends_of_row(row: Row) -> list[str]:
    """Those that may have run it. There are none if the log does not say."""
    told = row.told
    if told.get("n_gpu_layers") == 0 or _text(told, "devices").lower() == "none":
        return ["cpu"]
    if _text(told, "offloaded").startswith("0/") or ("no_gpu" in told and "gpu_info" not in told):
        return ["cpu"]
    used = re.findall(r"(\w+\d) \(", _text(told, "gpus_used"))
    named = _backends_in(told.get("devices")) or _backends_in(used) or _backends_in(told.get("backend"))
    if named == ["cuda"] and card_in(_text(told, "gpu_info")).maker == "AMD":
        return ["rocm"]  # which older builds call CUDA
    return [name for name in named if name != "cpu"] or named


def _chosen_gpu(told: Settings) -> int | None:
    """The number of the only one that a run was told to use."""
    for name in ("devices", "backend"):
        if numbered := _NUMBERED.fullmatch(_text(told, name)):
            return int(numbered[1])
    if _text(told, "split_mode").lower() == "none":
        return int(number) if (number := str(told.get("main_gpu", 0))).isdecimal() else None
    shares = re.split("[/,;]", str(told.get("tensor_split", 0)))
    given = [number for number, share in enumerate(shares) if share.strip(" 0.")]
    return given[0] if len(given) == 1 else None


def gpus_of_row(row: Row) -> list[str]:
    """Those that it ran on. llama.cpp lists all that it sees, and spreads a model over the discrete ones."""
    told = row.told
    names = [name for name in _BETWEEN_NAMES.split(str(told.get("gpus_used") or told.get("gpu_info", ""))) if name]
    if "gpus_used" in told:
        return names
    chosen = _chosen_gpu(told)
    backends = backends_of_row(row)
    discrete = [name for name in names if not is_integrated(name)] or names
    if chosen is not None:
        # Each backend numbers its own devices, and `main_gpu` counts only those that would be used.
        own = [name for name in names if _MAKERS.get("".join(backends)) in (None, card_in(name).maker)] or names
        own = own if _NUMBERED.fullmatch(_text(told, "devices")) or row.level == "op" else discrete
        return own[chosen : chosen + 1] or own[:1]
    is_seen_twice = len(discrete) == len(backends) == 2 and not card_in(discrete[0]).differs_from(card_in(discrete[1]))
    return discrete[:1] if is_seen_twice else discrete


@lru_cache(maxsize=128)
def _bundled(name: str) -> Device | None:
    path = bundled_devices().get(name)
    return read_device(path) if path else None


def _own_cards(device: Device) -> list[Card]:
    """A file that starts from a bundled chip is still that chip, unless it changes the peaks."""
    cards = [card_in(text, is_free_text=True) for text in (device.title, device.name)]
    for name in (device.name, device.chip.id if device.chip else ""):
        chip = _bundled(name)
        if chip and all(
            device.figures[peak].base == chip.figures[peak].base for peak in ("dram_bandwidth", "peak_rate")
        ):
            card = card_in(chip.title)
            covered = card.models | card_in(chip.name, is_free_text=True).models  # its id may say less than its title
            cards = [one for one in cards if not one.models <= covered]
            cards.append(card._replace(gib=card.gib and round(device.size("dram_size") / 2**30)))
    return cards


def _code(name: str, row: Row) -> str:
    """Of an AMD chip, if the log gives one."""
    if radv := re.search(r"\(radv (\w+)", name.lower()):
        return radv[1]
    is_alone = not _BETWEEN_NAMES.search(_text(row.told, "gpu_info"))
    return f"gfx{row.told['gfx']}".lower() if is_alone and "gfx" in row.told else ""


def _card(name: str, row: Row) -> Card:
    """Most integrated chips are called "AMD Radeon Graphics", and only their codes differ."""
    card, code = card_in(name), _code(name, row)
    models = next((models for codes, models in _INTEGRATED_MODELS.items() if re.match(codes, code)), "")
    return card._replace(models=card.models or frozenset(models.split()))


def _architectures(card: Card, code: str) -> set[str]:
    """Those that the card may have."""
    known = {one["architecture"] for one in datasheets().values() if card.models & card_in(one["title"]).models}
    if known or not code:
        return known
    return {name for name, codes in _ARCHITECTURES.items() if re.match(codes, code)} or {code}


def _is_another(card: Card, code: str, device: Device) -> bool:
    own = [one for one in _own_cards(device) if one.models]
    if any(map(card.is_like, own)):
        return False
    if card.maker in _MAKERS.values() and not {*_possible_backends(device)} & {*GPU_BACKENDS}:
        return True
    architecture = device.chip.architecture.lower() if device.chip else ""
    backend = common().architectures[architecture].backends[0] if architecture else device.backend
    if card.maker and _MAKERS.get(str(backend), card.maker) != card.maker:
        return True
    if architecture and architecture not in (_architectures(card, code) or {architecture}):
        return True
    return any(map(card.differs_from, own))


def _possible_backends(device: Device) -> Sequence[str]:
    if device.design.lower() != "roofline" or (device.chip and device.chip.architecture):
        return backends_of(device) or [device.design.lower()]
    if device.backend == "vulkan":
        return ["vulkan", "cuda", "rocm"]
    if device.backend in ("cuda", "rocm"):
        return [device.backend, "vulkan"]
    if device.backend:
        return [device.backend]
    is_a_cpu = _A_CPU.search(device.title) and not card_in(device.title, is_free_text=True).models
    return [name for name in _BACKENDS.values() if not (is_a_cpu and name in GPU_BACKENDS)]


def _on_the_cpu(row: Row, device: Device) -> str | None:
    told = row.told
    if device.name == HOST and card_in(cpu := _text(told, "cpu_info")).differs_from(card_in(device.title)):
        return f"is of {cpu}, and this machine is {device.title}"
    chip = datasheets(CPUS).get(device.name)
    if chip and card_in(cpu := _text(told, "cpu_info")).differs_from(card_in(chip["title"].partition(",")[0])):
        return f"is of {cpu}, and not of {device.name}: name the device that it ran on"
    has_a_gpu = {*_backends_in(told.get("backend"))} & {*GPU_BACKENDS} and _text(told, "devices").lower() != "none"
    if has_a_gpu and row.n_prompt and not told.get("no_op_offload"):
        return "has no layer on the GPU, which still runs a prompt's matmuls: measure it again with -dev none"
    return None


def _on_several(gpus: Iterable[str]) -> str:
    return f"ran on several GPUs ({', '.join(gpus)}), which is not modelled: measure one, as with -dev"


def _mismatch(row: Row, device: Device) -> str | None:
    """Why the row is not of the device."""
    told = row.told
    backends = backends_of_row(row)
    possible = _possible_backends(device)
    if backends and not {*backends} & {*possible}:
        how = " (n_gpu_layers=0)" if told.get("n_gpu_layers") == 0 else ""
        return f"ran on the {' or '.join(backends)} backend{how}, which {device.name} does not have"
    if backends == ["cpu"]:
        return _on_the_cpu(row, device)
    if backend_of(device) == "hexagon" and int(told.get("hexagon_arch", device.size("arch"))) != device.size("arch"):
        return f"is of a Hexagon v{told['hexagon_arch']}, and {device.name} has a v{device.size('arch')}"

    gpus = gpus_of_row(row)
    if backend_of(device) == "hexagon":  # a phone lists its own GPU beside its NPU
        gpus = [name for name in gpus if card_in(name).maker in _MAKERS.values()]
    if row.level == "model" and (len(gpus) > 1 or _SEVERAL.search("".join(gpus))):
        return _on_several(gpus)
    named = {name: _card(name, row) for name in gpus}
    by_hand = _text(told, "devices").lower()
    if chip := _bundled(by_hand):
        named = {by_hand: card_in(chip.title)}
    if not named:
        headings = [row.side, *reversed((row.title or "").split(", "))]
        texts = filter(None, [*headings, told.get("gpu_by_hand"), told.get("devices")])
        cards = {str(text): card_in(str(text), is_free_text=True) for text in texts}
        named = dict([(text, card) for text, card in cards.items() if card.models][:1])
        if row.level == "model" and _chosen_gpu(told) is None and _COUNTED.search("".join(named)):
            return _on_several(named)
    if named and all(_is_another(card, _code(name, row), device) for name, card in named.items()):
        advice = "name the device that it ran on. If that is a file of your own, put the card's name in its title"
        return f"is of {', '.join(named)}, and not of {device.name}: {advice}"
    return None


def require_of_the_device(rows: Iterable[Row], device: Device) -> None:
    for row in one_of_each(rows):
        if cause := _mismatch(row, device):
            raise InputError(f"the log's line {row.line} {cause}")
