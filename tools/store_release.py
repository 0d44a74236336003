"""Store the present interface in tests/stored/NAME, as that of a release: `python tools/store_release.py NAME`."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from itertools import filterfalse
from pathlib import Path

import nbformat

import kernelbook as kb
from kernelbook import files

TESTS = Path(__file__).parents[1] / "tests"
sys.path.insert(0, str(TESTS))

import interface  # noqa: E402

ET_PLAN = "kb.plan('MUL_MAT(m=64,n=32,k=512)', 'et-soc-1', k_split=1, wait_ready=False)"
RIGHT_PLAN = "kb.plan('MUL_MAT(m=64,n=32,k=512)', 'et-soc-1', k_split=1)"
ESTIMATE = "kb.estimate('llama-3.2-1b', 'gfx1151', 'Q4_0', 64, 1)"
COMPARISON = "kb.compare('data/logs/gfx1151-ops.md', device='gfx1151', model='qwen3.6-35b-a3b')"
CALIBRATION = "kb.calibrate('data/logs/gfx1151-ops.md', None, 'gfx1151', where={'side': 'after'})"
ROW = """level test line kind n_prompt n_gen depth tokens_per_s repetitions samples op params type_a m n k flops_per_run
    us_per_run gb_per_s stddev settings details side title build as_dict notes where"""

# Each expression, with the attributes that the docs promise of its result and of the parts of that.
EXPRESSIONS = {
    ET_PLAN: "kernel reason refused choices local_bytes buffers name offset size check occupancy",
    f"{ET_PLAN}.choices()": "",
    f"{ET_PLAN}.check()": "rule message",
    f"kb.explain({ET_PLAN})": """kernel seconds low high roofline_seconds flops bytes shares bound local_bytes buffers
        name offset size busy stalls share step on findings rule message timeline""",
    f"kb.explain({RIGHT_PLAN})": "speedup value low high",
    f"kb.speedup({RIGHT_PLAN}, {RIGHT_PLAN})": "value low high",
    "kb.tune('MUL_MAT(m=64,n=32,k=512)', 'et-soc-1', window=[1, 2])": "best plans holds verdict rejected",
    "design.verify('rdna', 'gfx1151', ['MUL_MAT(m=8,n=1,k=64)'], orders=1)": "kernel op nmse failures passed",
    "kb.plan('MUL_MAT(m=64,n=1,k=64)', 'npu2').op": "rows k tokens weight_type slices weight_of",
    "kb.plan('MUL_MAT_ID(n_mats=4,n_used=2,m=64,n=1,k=64)', 'npu2').op": """rows k tokens weight_type
        experts used shared""",
    "kb.plan('FLASH_ATTN_EXT(hsk=64,nh=8,kv=512,nb=1)', 'npu2').op": """heads kv_heads group tokens kv dk dv sequences
        mask sinks max_bias logit_softcap key_type value_type""",
    "kb.plan('MUL_MAT(m=64,n=1,k=512)', 'et-soc-1').choices()": "",
    "kb.plan('MUL_MAT(type_a=q4_0,m=64,n=64,k=512)', 's26+').choices()": "",
    "kb.plan('MUL_MAT(type_a=q4_0,m=64,n=1,k=512)', 's26+').choices()": "",
    "kb.plan('FLASH_ATTN_EXT(hsk=64,nh=8,kv=512,nb=64)', 's26+').choices()": "",
    "kb.plan('FLASH_ATTN_EXT(hsk=64,nh=8,kv=512,nb=1)', '8gen2', 'hexagon-rx2').choices()": "",
    "kb.plan('MUL_MAT(m=32,n=64,k=2048)', 'gfx1151').choices()": "",
    "kb.plan('MUL_MAT(type_a=bf16,m=64,n=1,k=64)', 'npu2').choices()": "",
    "kb.quantize([[1.0] * 32], 'q4_0')": "type shape note tobytes",
    f"{ESTIMATE}.what_if(dram_bandwidth='2x')": """model device figures notes as_json what_if sweep test kind n_prompt
        n_gen depth tokens_per_s low high roofline_tokens_per_s ops shares fallback_share validated memory speedup
        value""",
    "kb.estimate('llama-2-7b', 'rtx-4090', 'Q4_0')": """nearest device model quant test build tokens_per_s measured_by
        source backend flash_attn parallel fits largest_context""",
    f"{ESTIMATE}.sweep('dram_bandwidth', [100])": "",
    "kb.read('data/logs/smollm2.md')": ROW,
    "kb.read('data/logs/gfx1151-ops.md')": ROW,
    COMPARISON: """test settings before after unit speedup low high verdict repetitions_needed roofline model_speedup
        label tokens as_dict summary unpaired crossovers ranking notes""",
    CALIBRATION: "figures undetermined rows mean_error worst_error notes device as_json save",
    "descriptors.Pattern(0, (1, 1, 1, 2), (0, 0, 0, 1))": "offset sizes strides",
}
OF_THE_NOTEBOOKS = {"figure", "columns", "descriptor_count"}
COMMANDS = [
    "kernelbook explain 'MUL_MAT(m=64,n=32,k=512)' --device et-soc-1 --set k_split=1 --set wait_ready=false --json",
    "kernelbook explain 'MUL_MAT(m=64,n=32,k=512)' --device et-soc-1 --set k_split=1 --json",
    "kernelbook explain 'MUL_MAT(type_a=q4_0,m=64,n=1,k=512)' --device s26+ --json",
    "kernelbook estimate llama-3.2-1b --device gfx1151 --quant Q4_0 -p 64 -n 1 --faster attention=2 --json",
    "kernelbook estimate llama-2-7b --device rtx-4090 --quant Q4_0 --json",
    "kernelbook calibrate data/logs/gfx1151-ops.md --device gfx1151 --where side=after --out {scratch}/my.toml --json",
    "kernelbook read data/logs/smollm2.md --json",
    "kernelbook read data/logs/smollm2.md --csv",
    "kernelbook read data/logs/gfx1151-ops.md --json",
    "kernelbook read data/logs/gfx1151-ops.md --csv",
    "kernelbook compare data/logs/gfx1151-ops.md --device gfx1151 --model qwen3.6-35b-a3b --json",
    "kernelbook compare data/logs/gfx1151-ops.md --device gfx1151 --model qwen3.6-35b-a3b --csv",
    "kernelbook devices --json",
    "kernelbook devices npu2 --json",
    "kernelbook bd --elem-bytes 2 --sizes 1,192,1,3584 --strides 0,28672,0,1 --json",
    "kernelbook validate --json",
    "kernelbook bench 'tall-skinny 32x2048 n=64' --rounds 1 --json",
]


# Facts that the docs do not promise. `book` is for use as the notebooks use it, and they are stored too.
UNDOCUMENTED = re.compile(
    r"book\.\S+ (takes|requires|has) "
    r"|design\.(Block|Kernel|Operand|Part|Ring|MulMat|MulMatId|FlashAttn) (takes|requires) "
    r"|design\.Buffer takes (memory|offset)="
)
# Invented rates: a stored file has only to go on giving what it gave.
GPU_LOG = """\
| backend | ngl | fa | test          |           t/s |
| {0}     |  99 |  1 | pp64          |  2100.0 ± 9.0 |
| {0}     |  99 |  1 | pp512         |  5200.0 ± 9.0 |
| {0}     |  99 |  1 | tg128         |   150.0 ± 0.3 |
| {0}     |  99 |  1 | pp512 @ d2048 |  4400.0 ± 9.0 |
| {0}     |  99 |  1 | tg128 @ d2048 |   124.0 ± 0.3 |

build: 0123abc ({1})
"""


def write(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def store_results(path: Path) -> None:
    results = {call: interface.call_facts(call, set(public.split())) for call, public in EXPRESSIONS.items()}
    with tempfile.TemporaryDirectory() as scratch:
        results |= {call: interface.call_facts(call.replace("{scratch}", scratch), set()) for call in COMMANDS}
    write(path, {call: sorted(facts) for call, facts in results.items()})


def store_notebooks(folder: Path) -> None:
    folder.mkdir()
    for name, path in files.bundled("notebooks", ".ipynb").items():
        cells = [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
        script = folder / f"{name}.py"
        script.write_text("\n\n".join(f"# %%\n{cell}" for cell in cells) + "\n", encoding="utf-8")
        subprocess.run([sys.executable, "-m", "ruff", "format", script], check=True)
        write(script.with_suffix(".json"), sorted(interface.notebook_facts(script, OF_THE_NOTEBOOKS)))


def store_guide(folder: Path) -> None:
    """The kernels of the guide: each is a script that stands alone."""
    folder.mkdir()
    for path in files.bundled("docs/examples", ".py").values():
        shutil.copy(path, folder)


def store_calibrations(folder: Path) -> None:
    """A device file for each kind of device, and the rates that it gives for the tests of its log."""
    folder.mkdir()
    logs = files.ROOT / "data" / "logs"
    phone = {"side": "after", "device": "s25+", "model": "gemma-4-e2b"}
    calibrations = {
        "cpu": (logs / "smollm2.md", "data/logs/smollm2.json", "Q8_0", logs / "xeon.toml", "after", {}),
        "et-before": (logs / "et-soc-1.md", "llama-3.2-1b", None, "et-soc-1", "before", {"side": "before"}),
        "et-after": (logs / "et-soc-1.md", "llama-3.2-1b", None, "et-soc-1", "after", {"side": "after"}),
        "hexagon": (logs / "hexagon.md", "gemma-4-e2b", None, "s25+", "after", phone),
        "rdna": (logs / "gfx1151-model.md", "qwen3.6-35b-a3b", "Q4_K_M", "gfx1151", "after", {"side": "after"}),
        "cuda": (GPU_LOG.format("CUDA", 9600), "llama-2-7b", "Q4_0", "rtx-3090", "after", {}),
        "vulkan": (GPU_LOG.format("Vulkan", 6000), "llama-2-7b", "Q4_0", "rtx-3090", "after", {}),
    }
    for name, (log, model, quant, device, variant, where) in calibrations.items():
        path = files.ROOT / model if "/" in model else model
        result = kb.calibrate(log, path, device, quant, variant=variant, where=where)
        result.save(folder / f"{name}.toml")
        rates = {row["test"]: round(row["fitted"], 3) for row in result.rows}
        write(folder / f"{name}.json", {"model": model, "quant": quant, "variant": variant, "tokens_per_s": rates})


def main(name: str) -> None:
    folder = TESTS / "stored" / name
    folder.mkdir()
    write(folder / "declared.json", sorted(filterfalse(UNDOCUMENTED.match, interface.declared_facts())))
    store_results(folder / "results.json")
    store_calibrations(folder / "calibrated")
    store_guide(folder / "guide")
    store_notebooks(folder / "notebooks")


if __name__ == "__main__":
    main(sys.argv[1])
