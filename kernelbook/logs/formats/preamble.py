"""What stands around results and says how they were run: a pasted command, a program's banners, and `build:` lines."""

import re
from typing import NamedTuple

from kernelbook.logs.found import Found
from kernelbook.logs.pasted.cells import undressed
from kernelbook.logs.rows import Row
from kernelbook.logs.setting_names import SETTINGS, setting_value

# With the backend that prints it. OpenCL also starts beside Hexagon's NPU, so its line shows no backend.
_GPUS = {
    r"(?:ggml_vulkan: |^Vulkan)(?P<number>\d*)(?: =|:|Using) (?P<name>[^|]{1,100}?)(?: \([^()]*\))? \|": "Vulkan",
    r"Device (?P<number>\d+): (?P<name>(?!AMD|Radeon)[^,]{1,100}), compute capability": "CUDA",
    r"Device (?P<number>\d+): (?P<name>(?:AMD|Radeon)[^,]{1,100}|[^,]{1,100}(?=, gfx)), (?:comp|gfx)": "ROCm",
    r"ggml_metal\w*: GPU name: +(?P<number>)(?P<name>.{1,100})": "Metal",
    r"ggml_opencl: device: '(?P<number>)(?P<name>[^']{1,100})'": "",
    # As people trim them.
    r"ggml_vulkan: (?P<number>\d+) = (?P<name>[^|]{1,100})": "Vulkan",
    r"^\W*Device (?P<number>\d+): (?P<name>[A-Z][^,|`]{1,100})": "",
}
_MODEL = re.compile(r"llama_model_loader: loaded meta data .* from (.{1,300}?\.gguf)")
_USED = re.compile(r": using device (\w{1,40} \(.{1,100}?\))(?: \([^()]*\))? - \d+ MiB free")
_TESTED = re.compile(r"^Device description: (.{1,100})")  # on stdout, so always above its rows
_FACTS = {
    "gpu_by_hand": re.compile(r"^\W*GPU\W*:(.{1,100})"),
    "no_gpu": re.compile(r"(failed to initialize (?:CUDA|ROCm)|ggml_vulkan: No devices found)"),
    "offloaded": re.compile(r": offloaded (\d{1,4}/\d{1,4}) layers to GPU"),
    "hexagon_arch": re.compile(r"Hexagon Arch version v(\d{1,3})"),
    "gfx": re.compile(r"(?:Device \d+: |ggml_vulkan: \d+ = ).{0,100}?\b(?:gfx|GFX)(\w{3,4})\b"),
}
PRINTED_SETTINGS = ("n_batch", "n_ubatch", "flash_attn", "n_gpu_layers", "is_pp_shared", "is_tg_separate")
_SETTING = re.compile(rf"\b({'|'.join(PRINTED_SETTINGS)}) += (-?\w{{1,9}})")
_OF_SETTINGS = "n_kv_max = |llama_context: "
_MARKS = re.compile(rf"ggml[_-]|\| uma|GPU|Device |llama_model_load|using device|offloaded|{_OF_SETTINGS}")

_COMMAND = re.compile(r"""llama-(bench|batched-bench|sweep-bench|cli|completion|server)(?:\.exe)?["']?(?= +[-\\^`])""")
_NEXT_PROGRAM = re.compile(r"\s(?:[|&;#]|\d?>)")
_OPTION = re.compile(r"""(?<!\S)(--?[a-z][\w-]*+)(?:[ =]++(?!--?[a-z])("[^"]*+"|'[^']*+'|[^\s`\\^][^\s`]*+))?""")
_GOES_ON = (" \\", " ^", " `")  # in sh, cmd and PowerShell
_OF_A_SWITCH = re.compile(r"[01$%]|(on|off|auto)\b")  # any other word after a switch is not its value
_BY_FLAG = {flag: name for name, setting in SETTINGS.items() for flag in setting.flags.split()}
_BY_FLAG |= dict.fromkeys(["-r", "--repetitions"], "repetitions")
_SWITCHES = {name for name, setting in SETTINGS.items() if setting.is_a_switch}
_LONGEST_COMMAND = 20_000

_BUILD = re.compile(r"build *: *(?:b\d+-)?(\w{0,40}) *(\(\d{1,9}\))?")


def read_banner(line: str, found: Found) -> None:
    """One of the lines in which llama.cpp names its GPUs, its model and its settings as it starts."""
    if not _MARKS.search(line):
        return
    for pattern, backend in _GPUS.items():
        if gpu := re.search(pattern, line):
            is_first = gpu["number"] in ("", "0") or "gpu_info" not in found.banner
            name = gpu["name"].strip()
            found.announce("gpu_info", name if is_first else f"{found.banner['gpu_info']}, {name}"[:300])
            found.enlist("backend", backend)
            break
    if model := _MODEL.search(line):
        found.announce("model_filename", model[1])
    if used := _USED.search(line):
        found.enlist("gpus_used", used[1])
    if tested := _TESTED.search(line):
        found.describe("gpus_used", tested[1])
    for name, form in _FACTS.items():
        if fact := form.search(line):
            found.report(name, fact[1])
    if re.search(_OF_SETTINGS, line):
        for name, value in _SETTING.findall(line):
            found.describe(name, setting_value(name, value))


class Commands:
    def __init__(self, found: Found) -> None:
        self.found = found
        self.unfinished = ""  # a command that goes on in the next line

    def read(self, line: str) -> None:
        line = f"{self.unfinished} {line}"
        self.unfinished = ""
        if "llama-" not in line or len(line) > _LONGEST_COMMAND or not (command := _COMMAND.search(line)):
            return
        if line.endswith(_GOES_ON):
            self.unfinished = line[:-1]
        given: dict[str, list[str]] = {}
        for flag, value in _OPTION.findall(_NEXT_PROGRAM.split(line[command.end() :])[0]):
            if name := _BY_FLAG.get(flag):
                is_bare = name in _SWITCHES and not _OF_A_SWITCH.match(value)
                given.setdefault(name, []).append("1" if is_bare else value.strip("\"'").rstrip(".:;,)"))
        texts = {name: ",".join(values) for name, values in given.items()}
        is_bench = command[1] == "bench"
        # A variable's value is not known. In llama-bench a list is a sweep, which its rows show.
        unknown = "^$|[$%<,]" if is_bench else "^$|[$%<]"
        settings = {name: setting_value(name, text) for name, text in texts.items() if not re.search(unknown, text)}
        repetitions = settings.pop("repetitions", None)
        is_a_count = isinstance(repetitions, int) and repetitions > 0
        self.found.repetitions = int(str(repetitions)) if is_bench and is_a_count else None
        self.found.preamble = settings


class _BuildLine(NamedTuple):
    build: str | None
    place: int  # the number of rows above it
    may_lead: bool  # it seems to head the table below, though llama-bench prints it last


def _of_tables(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row.format in ("table", "list")]


class Builds:
    """A `build:` line is of the table above it, unless it `may_lead` one below that has no such line of its own."""

    def __init__(self, found: Found) -> None:
        self.found = found
        self.lines: list[_BuildLine] = []

    def read(self, line: str) -> bool:
        if "build" not in line or not (stated := _BUILD.fullmatch(undressed(line.strip()))):
            return False
        build = " ".join(filter(None, stated.groups())) or None
        found = self.found
        last = self.lines[-1] if self.lines else _BuildLine(None, 0, may_lead=False)
        above = _of_tables(found.rows[last.place :])
        may_lead = not above or last.may_lead or bool(found.outline.new_headings)
        self.lines.append(_BuildLine(build, len(found.rows), may_lead))
        if above and (not may_lead or found.preamble is above[-1].preamble):
            found.preamble = {}  # llama-bench has ended, and no other command has been given
        return True

    def end(self) -> None:
        """From the last line up, since a table that has a build below it needs none from above."""
        rows, lines = self.found.rows, self.lines
        places = [0, *(line.place for line in lines), len(rows)]
        for line, start, stop in reversed(list(zip(lines, places, places[2:], strict=False))):
            above, below = _of_tables(rows[start : line.place]), _of_tables(rows[line.place : stop])
            if line.may_lead and below and below[0] is rows[line.place] and not below[0].build:
                own = [row for row in below if row.table == below[0].table or row.labels == below[0].labels]
            else:
                own = [row for row in above if row.table == above[-1].table]
            for row in own:
                row.build = row.build or line.build
