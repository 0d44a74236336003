"""Whose rows they are: `calibrate` and `compare` refuse those of another device, and only those."""

import json
from pathlib import Path

import pytest

import kernelbook as kb
from kernelbook.catalogue import load_device
from kernelbook.device.datasheets import datasheets
from kernelbook.logs.machines import require_of_the_device

PEAKS = '[figures]\ndram_bandwidth = "504 GB/s"\npeak_rate = "29 TFLOP/s"\nmatrix_rate = "116 TFLOP/s"\n'
PEAKS += 'dram_size = "12 GiB"\n'
FILES = {
    "plain": PEAKS,
    "xeon": f'title = "Intel Xeon, 2 threads"\n{PEAKS}',
    "cpu": f'backend = "cpu"\n{PEAKS}',
    "host": f'title = "AMD Ryzen 9 7950X 16-Core Processor, 16 thread(s)"\n{PEAKS}',
    "box-2024": f'title = "Node 12 of the AMD cluster"\nbackend = "cuda"\n{PEAKS}',
    "ada": f'{PEAKS}[chip]\narchitecture = "ada"',
    "titled": f'title = "My RTX4070, undervolted"\nbackend = "cuda"\n{PEAKS}',
    "based": 'base = "rtx-4090"',
    "retitled": 'base = "rtx-4090"\ntitle = "RTX 4080"',
    "max-q": f'title = "RTX PRO 6000 Max-Q"\nbackend = "cuda"\n{PEAKS}',
    "edited": f'base = "rtx-4090"\n{PEAKS}',
}
RTX_4090, RTX_3060, RTX_4070 = (f"NVIDIA GeForce RTX {number}" for number in (4090, 3060, 4070))
MAX_Q = "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition"
TIMING = "eval time = 1000.00 ms / 40 runs (25.00 ms per token, 40.00 tokens per second)\n"
OP = "  MUL_MAT(type_a=f16,type_b=f32,m=64,n=1,k=64): 9 runs - 5.00 us/run - 1 MFLOP/run\n"
CASES = Path(__file__).parent / "cases"


def table(backend="CUDA", test="tg8", **columns):
    names, cells = " | ".join(["backend", *columns]), " | ".join(map(str, [backend, *columns.values()]))
    return f"| {names} | test | t/s |\n| {cells} | {test} | 40.00 ± 1.00 |\n"


def cuda(*names):
    return "".join(f"  Device {n}: {name}, compute capability 8.9, VMM: yes\n" for n, name in enumerate(names))


def vulkan(*names):
    return "".join(f"ggml_vulkan: {n} = {name} (driver) | uma: 0 | fp16: 1\n" for n, name in enumerate(names))


def record(gpus, backends="CUDA", **fields):
    return json.dumps({"gpu_info": gpus, "backends": backends, "n_prompt": 0, "n_gen": 8, "avg_ts": 40.0} | fields)


@pytest.fixture
def device(request, tmp_path):
    if request.param not in FILES:
        return request.param
    path = tmp_path / f"{request.param}.toml"
    path.write_text(FILES[request.param])
    return path


@pytest.mark.parametrize(
    ("device", "log", "cause"),
    [
        ("rtx-4090", cuda(RTX_3060) + table(), "line 3 is of NVIDIA GeForce RTX 3060, and not of rtx-4090"),
        ("rtx-4090", record(f"{RTX_4090} Laptop GPU"), "Laptop"),
        ("rtx-4090", f'gpu_info,n_prompt,n_gen,avg_ts\n"{RTX_3060}","0","8","40.0"\n', "3060"),
        ("rtx-4090", f"### RTX 3090\n{table()}", "RTX 3090"),
        ("rtx-4090", f"Backend 1/2: CUDA0\n  Device description: {RTX_3060}\n{OP}", "3060"),
        ("rtx-4090", vulkan("AMD Radeon Graphics") + table("Vulkan"), "Radeon"),
        ("rtx-4090", vulkan("Intel(R) Arc(tm) Graphics") + TIMING, "Intel"),
        ("rtx-4090", cuda(RTX_4090, RTX_4090) + table(), "several GPUs"),
        ("rtx-4090", record(f"{RTX_4090}, {RTX_3060}"), "several GPUs"),
        ("rtx-4090", table(gpu="2x RTX 4090"), "several GPUs"),
        ("rtx-4090", cuda(RTX_4090, RTX_3060) + table(dev="CUDA1"), "3060"),
        ("rtx-4090", record(f"{RTX_4090}, {RTX_3060}", split_mode="none", main_gpu=1), "3060"),
        ("rtx-4090", table() + cuda(RTX_3060), "3060"),
        ("rtx-4090", table() + cuda(RTX_4090, RTX_4090), "several GPUs"),
        ("rtx-4090", f"{table()}ggml_cuda_init: failed to initialize CUDA: unknown error\n", "cpu backend"),
        ("rtx-4090", f"Device 0: {RTX_3060}\n{table()}", "3060"),
        ("rtx-4090", f"ggml_vulkan: 0 = {RTX_3060} (NVIDIA)\n{table('Vulkan')}", "3060"),
        ("rtx-4090", cuda(RTX_4090, RTX_4090) + table(sm="row"), "several GPUs"),
        ("rtx-4090", f"### 2x RTX 4090\n{table()}", "several GPUs"),
        ("rtx-4090", f"GPU: dual RTX 4090\n\n{table()}", "several GPUs"),
        ("rtx-pro-4000", record("NVIDIA RTX PRO 4000 Blackwell SFF Edition"), "SFF"),
        ("rtx-pro-6000", record("NVIDIA RTX PRO 6000 Blackwell Server Edition"), "Server"),
        ("rtx-pro-6000", record(MAX_Q), "Max-Q"),
        ("rtx-3070", record("GeForce RTX 3070 with Max-Q Design"), "Max-Q"),
        ("rtx-2000-ada", record("NVIDIA RTX 2000 Ada Generation Laptop GPU"), "Laptop"),
        ("rx-7900-xtx", vulkan("AMD Radeon Graphics (RADV RENOIR)") + table("Vulkan"), "RENOIR"),
        ("radeon-780m", record("AMD Radeon Graphics (RADV RENOIR)", "Vulkan"), "RENOIR"),
        ("rx-7900-xtx", record("AMD Radeon Graphics (RADV PHOENIX)", "Vulkan"), "PHOENIX"),
        ("rx-7900-xtx", record("AMD Radeon Graphics (RADV GFX1201)", "Vulkan"), "GFX1201"),
        ("gfx1151", record("AMD Radeon Graphics (RADV GFX1150)", "Vulkan"), "GFX1150"),
        ("rtx-4090", table("CPU"), "cpu backend"),
        ("rtx-4090", f"ggml_cuda_init: failed to initialize CUDA: unknown error\n{table()}", "cpu backend"),
        ("rtx-4090", f"Vulkan0: {RTX_3060} (NVIDIA) | uma: 0 | fp16: 1\n{table('Vulkan')}", "3060"),
        ("rtx-4090", f"ggml_vulkan: Using {RTX_3060} | uma: 0 | fp16: 1\n{table('Vulkan')}", "3060"),
        ("rtx-4090", f"- **GPU:** RTX 3060\n- **OS:** Linux\n\n{table()}", "3060"),
        ("rtx-4090", table(ngl=0), "n_gpu_layers=0"),
        ("rtx-4090", table("CUDA,SYCL", dev="SYCL0"), "sycl backend"),
        ("rtx-4090", CASES / "07-hexagon-profile.log", "hexagon backend"),
        ("rtx-4070-ti", record(f"{RTX_4070} Ti SUPER"), "SUPER"),
        ("rtx-4090", record(f"{RTX_4090} D"), "4090 D"),
        ("rtx-4090", record("NVIDIA TITAN RTX"), "TITAN"),
        ("rtx-4090", cuda("Orin") + table(), "Orin"),
        ("rtx-4090", vulkan("llvmpipe (LLVM 15.0.7, 256 bits)") + table("Vulkan"), "llvmpipe"),
        ("rtx-4000-ada", record("NVIDIA RTX 4000 SFF Ada Generation"), "SFF"),
        ("a100-sxm-80", record("NVIDIA A100-SXM4-80GB MIG 1g.10gb"), "MIG"),
        ("rx-7900-xtx", record("AMD Radeon VII (RADV VEGA20)", "Vulkan"), "VII"),
        ("rx-7900-xtx", f"  Device 0: AMD Radeon Graphics, gfx1030 (0x1030), VMM: no\n{table('ROCm')}", "Radeon"),
        ("rtx-6000-ada", record("Quadro RTX 6000"), "Quadro"),
        ("h100-pcie", record("NVIDIA H100 80GB HBM3"), "HBM3"),
        ("a100-sxm-80", record("NVIDIA A100-SXM4-40GB"), "40GB"),
        ("m2-ultra-76", table(), "cuda backend"),
        ("m2-ultra-76", f"Backend 1/2: CUDA0\n{OP}", "cuda backend"),
        ("m2-ultra-76", f"ggml_metal_device_init: GPU name:   MTL0 (Apple M2 Max)\n{TIMING}", "M2 Max"),
        ("rx-7900-xtx", record("Radeon RX 7900 XT", "ROCm"), "7900 XT"),
        ("rx-7900-xtx", f"  Device 0: AMD Radeon Graphics, gfx1151 (0x1151), VMM: no\n{table('ROCm')}", "Radeon"),
        ("s26+", table("OpenCL"), "opencl backend"),
        ("s26+", table("OpenCL,HTP", dev="GPUOpenCL"), "opencl backend"),
        ("s26+", CASES / "01-md-log-noise.txt", "Hexagon v79"),
        ("s25+", table("HTP", device="s26+"), "is of s26"),
        ("et-soc-1", table(), "cuda backend"),
        ("xeon", table(), "cuda backend"),
        ("cpu", table(test="pp512", ngl=0), "-dev none"),
        ("host", record("", "CPU", cpu_info="AMD Ryzen 5 5600X 6-Core Processor"), "5600X"),
        ("box-2024", table("Metal"), "metal backend"),
        ("box-2024", vulkan("AMD Radeon RX 6800") + table("Vulkan"), "6800"),
        ("ada", record(RTX_3060), "3060"),
        ("titled", record(RTX_4090), "4090"),
        ("based", record(RTX_4070), "in its title"),
    ],
    indirect=["device"],
    ids=lambda value: str(value)[:12],
)
def test_rows_of_another_device_are_refused(device, log, cause):
    with pytest.raises(kb.InputError, match=cause):
        kb.calibrate(log, "llama-3.2-1b", device)
    with pytest.raises(kb.InputError, match=cause):
        kb.compare(log, log, device)


@pytest.mark.parametrize(
    ("device", "log"),
    [
        ("rtx-4090", cuda(RTX_4090) + table("CUDA,RPC", ngl=99)),
        ("rtx-4090", f"## PR 5080, build 9070, on my 4090\n{table()}"),
        ("rtx-4090", f"### 2x faster on my RTX 4090 server, at PCIe x4\n{table()}"),
        ("rtx-4090", f"### 2x RTX 4090\n{table(sm='none')}"),
        ("rtx-4090", cuda(RTX_3060, RTX_4090) + table(dev="CUDA1")),
        ("rtx-4090", cuda(RTX_3060, RTX_4090) + table(ts="0.00/1.00")),
        ("rtx-4090", cuda(RTX_4090, RTX_3060) + table(sm="none")),
        ("rtx-4090", vulkan("Intel(R) UHD Graphics 770", RTX_4090) + table("Vulkan")),
        ("rtx-4090", record(f"{RTX_4090}, AMD Radeon Graphics, {RTX_4090}", "CUDA,Vulkan")),
        ("rtx-4090", f"{cuda(RTX_3060, RTX_4090)}load: using device CUDA1 ({RTX_4090}) - 23 MiB free\n{TIMING}"),
        ("rtx-4090", f"{cuda(RTX_3060, RTX_4090)}Backend 2/3: CUDA1\n{OP}"),
        ("rtx-4090", f"## RTX 4090 -d 4096\n{table()}"),
        ("rtx-4090", f"GPU: RTX 4090, 24 GB\n\n{table()}"),
        ("rtx-4090", f"ggml_cuda_init: failed to initialize CUDA\n{vulkan(RTX_4090)}{table('CUDA,Vulkan')}"),
        ("rtx-4090", f"## NVIDIA 580 driver\n{table()}"),
        ("rtx-4090", record(f"{RTX_4090}, AMD Radeon(TM) 610M", "Vulkan")),
        ("rtx-4090", record(f"Intel(R) Arc(TM) 140T GPU (16GB), {RTX_4090}", "Vulkan")),
        ("rx-7900-xtx", record("Radeon RX 7900 XTX, AMD Ryzen 9 7950X 16-Core Processor", "ROCm")),
        ("rx-7900-xtx", record("Radeon RX 7900 XTX", "CUDA")),  # as older builds call ROCm
        ("radeon-780m", vulkan("AMD Radeon Graphics (RADV GFX1103_R1)") + table("Vulkan")),
        ("rtx-3060-12", record(RTX_3060)),
        ("h100-sxm", record("NVIDIA H100 80GB HBM3")),
        ("a100-pcie-80", record("NVIDIA A100 80GB PCIe")),
        ("v100-32", record("Tesla V100-SXM2-32GB")),
        ("dgx-spark", record("NVIDIA GB10")),
        ("rtx-pro-6000", record("NVIDIA RTX PRO 6000 Blackwell Workstation Edition")),
        ("max-q", record(MAX_Q)),
        ("m3-max-40", f"## M3 Max Q4_0\n{table('Metal')}"),
        ("rtx-4090", table() + cuda(RTX_4090)),
        ("rtx-4090", cuda(RTX_4090) + table() + cuda(RTX_3060)),  # the second run gave no result
        ("rtx-4090", f"{OP}Backend 2/2: CPU\n  Device description: AMD Ryzen 9 7950X 16-Core Processor\n"),
        ("rtx-4090", f"Device 0: {RTX_4090}\n{table()}"),
        ("rtx-4090", cuda(RTX_4090) + table(sm="row")),
        ("rtx-4090", cuda(RTX_3060, RTX_4090) + table(sm="row", dev="CUDA1")),
        ("radeon-780m", record("AMD Radeon Graphics (RADV PHOENIX)", "Vulkan")),
        ("radeon-780m", f"  Device 0: AMD Radeon Graphics, gfx1100 (0x1100), VMM: no\n{table('ROCm')}"),  # overridden
        ("gfx1151", record("AMD Radeon Graphics (RADV STRIX_HALO)", "Vulkan")),
        ("rx-7900-xtx", record("AMD Radeon Graphics (RADV NAVI31)", "Vulkan")),
        ("rx-7900-xtx", vulkan("AMD Radeon RX 7900 XTX (RADV NAVI31)") + table("Vulkan")),
        ("rx-9070-xt", vulkan("AMD Radeon Graphics (RADV GFX1201)") + table("Vulkan")),
        ("mi300x", record("AMD Instinct MI300X VF", "ROCm")),
        ("gfx1151", f"  Device 0: AMD Radeon Graphics, gfx1151 (0x1151), VMM: no\n{table('ROCm')}"),
        ("gfx1151", record("Radeon 8060S Graphics (RADV GFX1151)", "Vulkan")),
        ("m3-max-40", record("Apple M3 Max", "MTL,BLAS")),
        ("s25+", record("QUALCOMM Adreno(TM) 830, Hexagon, Hexagon", "OpenCL,HTP", devices="HTP0/HTP1")),
        ("s25+", table("HTP", device="s25+")),
        ("et-soc-1", table("ET")),
        ("plain", record(RTX_3060)),
        ("xeon", table("BLAS")),
        ("cpu", cuda(RTX_4090, RTX_3060) + table(ngl=0)),
        ("cpu", table(test="pp512", ngl=99, dev="none")),
        ("host", record("", "CPU", cpu_info="AMD Ryzen 9 7950X 16-Core Processor", n_gpu_layers=99)),
        ("box-2024", record(RTX_3060)),
        ("ada", record(RTX_4070)),
        ("titled", record(RTX_4070)),
        ("based", record(RTX_4090)),
        ("retitled", record("NVIDIA GeForce RTX 4080")),
        ("edited", record(RTX_4070)),
    ],
    indirect=["device"],
    ids=lambda value: str(value)[:12],
)
def test_rows_of_the_device_get_their_roofline(device, log):
    (change,) = kb.compare(log, log, device, "llama-3.2-1b", quant="Q4_0")
    assert change.roofline["after"] > 0


def test_banners_below_their_tables_each_name_the_gpu_above():
    rows = kb.read(table() + cuda(RTX_3060) + table() + cuda(RTX_4090))
    assert [row.settings["gpu_info"] for row in rows] == [RTX_3060, RTX_4090]


# A driver does not say how many cores an Apple chip has.
TWINS = {"m4-max-32": "m4-max-40", "m4-pro-16": "m4-pro-20", "m5-pro-16": "m5-pro-20"}
TWINS |= {second: first for first, second in TWINS.items()}


def test_each_bundled_card_takes_its_own_name_and_no_other():
    logs = {name: kb.read(record(row["title"], "")) for name, row in datasheets().items()}
    for name in logs:
        device = load_device(name)
        require_of_the_device(logs[name], device)
        for other in logs.keys() - {name, TWINS.get(name)}:
            with pytest.raises(kb.InputError, match=f"not of {name}"):
                require_of_the_device(logs[other], device)


def test_two_backends_of_one_card_compare_and_a_calibration_keeps_to_its_own(tmp_path):
    assert kb.compare(table("ROCm"), table("Vulkan"), "rx-7900-xtx", "llama-3.2-1b")[0].roofline
    result = kb.calibrate(vulkan("Radeon RX 7900 XTX") + TIMING, "llama-3.2-1b", "rx-7900-xtx")
    assert result.device.backend == "vulkan"
    result.save(tmp_path / "mine.toml")
    for log, cause in [
        (table("ROCm"), "the log's backend is rocm"),
        (record("Radeon RX 7900 XT", "Vulkan"), "7900 XT"),
    ]:
        with pytest.raises(kb.InputError, match=cause):
            kb.calibrate(log, "llama-3.2-1b", tmp_path / "mine.toml")
