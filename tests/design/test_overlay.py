"""A user's design over a device's: finding it, dispatch, whole models and calibration."""

import json
from pathlib import Path
from typing import ClassVar

import pytest
from kernels import SplitK

import kernelbook as kb
from kernelbook import catalogue
from kernelbook.book import plots
from kernelbook.design import Buffer, Design, Engine, Kernel, MulMat, bundled

ROUTER = MulMat(32, 2880, 32)


class Router(SplitK):
    tile_rows = 32
    depth = 4

    def refusal(self):
        if self.op.weight_type != "f32" or self.op.tokens <= 8:
            return "it is for a router's prefill"


def test_the_first_kernel_that_takes_an_op_runs_it():
    design = Design([Router, SplitK])
    kernels = [kb.plan(op, "gfx1151", design) for op in (ROUTER, MulMat(32, 64, 1), MulMat(32, 64, 1, "q8_0"))]
    assert [plan.kernel for plan in kernels] == ["router", "split-k", "roofline"]
    assert [name for name, _ in kernels[2].refused] == ["router", "split-k"]
    assert kb.plan(ROUTER, "gfx1151", design, "before") == kb.plan(ROUTER, "gfx1151", design, kernel="hipblas")


class OneTile(Kernel):
    def layout(self):
        op = self.op
        return [Buffer("w", (op.rows, op.k)), Buffer("x", (op.tokens, op.k)), Buffer("sums", (op.tokens, op.rows))]

    def body(self, block, w, x, y):
        core, sums = Engine(block, "core"), block.buffer("sums")
        core.copy(w, into=block.buffer("w"))
        core.copy(x, into=block.buffer("x"))
        core.fill(sums, 0)
        core.compute(lambda sums, w, x: sums + x @ w.T, sums, block.buffer("w"), block.buffer("x"), into=sums)
        core.copy(sums, into=y)


def test_a_block_may_have_only_its_share_of_an_sms_memory_and_running_sums_do_not_count():
    large_tiles, large_sums = MulMat(32, 288, 32), MulMat(128, 16, 128)
    refusal = "it needs 73,728 B of shared memory, and a block may have 65,536"
    assert kb.plan(large_tiles, "gfx1151", OneTile).refused[0] == ("one-tile", refusal)
    assert kb.plan(large_tiles, "rtx-4090", OneTile).kernel == "one-tile"
    assert kb.plan(large_sums, "gfx1151", OneTile).local_bytes == 80 << 10


def test_buffers_that_do_not_fit_are_a_refusal():
    plan = kb.plan(ROUTER, "gfx1151", Router, tile_k=1024)
    assert (plan.kernel, plan.unused) == ("hipblas", ("tile_k",))
    assert "local memory holds 131,072" in plan.refused[0][1]
    with pytest.raises(kb.InputError, match="the router kernel cannot take this op: it needs"):
        kb.plan(ROUTER, "gfx1151", Router, tile_k=1024, kernel="router")


def test_a_users_choice_leaves_the_stock_kernels_alone():
    class Never(SplitK):
        def refusal(self):
            return "never"

    assert kb.plan(MulMat(32, 2048, 64), "gfx1151", Never, depth=7).choices()["depth"] == 2


def test_a_new_default_keeps_its_limits():
    class Wide(SplitK):
        tile_k = 128

    assert kb.plan(ROUTER, "gfx1151", Wide).tile_k == 128
    with pytest.raises(kb.InputError, match="tile_k: must be greater"):
        kb.plan(ROUTER, "gfx1151", Wide, tile_k=0)


def test_a_default_counts_only_where_the_device_is_silent():
    class Mine(SplitK):
        defaults: ClassVar = {"step_time": "1 us", "launch": "1 ms", "my_rate": "3 GFLOP/s"}

    figures = kb.plan(ROUTER, "gfx1151", Mine).device.figures
    assert (figures["step_time"].base, figures["my_rate"].range) == (1e-6, (1.5, 6))
    assert figures["launch"] == catalogue.load_device("gfx1151").figures["launch"]


def test_an_unchanged_subclass_gains_exactly_nothing():
    class Same(bundled("et", "pipelined")):
        pass

    stock, same = (kb.plan(ROUTER, "et-soc-1", design) for design in (None, Same))
    assert kb.speedup(stock, same) == pytest.approx((1, 1, 1))
    assert kb.explain(same).low == pytest.approx(kb.explain(stock).low)


def test_too_few_buffers_for_a_bundled_pipeline_are_refused():
    class Single(bundled("hexagon-vtcm", "hmx-pipe")):
        kv_copies = 1

    with pytest.raises(kb.InputError, match=r"kv_copies.* at least 2"):
        kb.plan("FLASH_ATTN_EXT(hsk=128,nh=8,kv=1024,nb=64)", "s25+", Single)


def test_a_speedup_between_devices_carries_the_doubt_of_both():
    slow, fast = (kb.plan(ROUTER, device) for device in ("et-soc-1", "gfx1151"))
    gain = kb.speedup(slow, fast)
    assert gain.value == pytest.approx(kb.explain(slow).seconds / kb.explain(fast).seconds)
    assert gain.high / gain.low > max(one.high / one.low for one in map(kb.explain, (slow, fast)))


def test_what_a_model_gains_is_what_its_ops_save():
    prefill, decode = mine = kb.estimate("gpt-oss-20b", "gfx1151", n_prompt=32, design=Router)
    stock, _ = kb.estimate("gpt-oss-20b", "gfx1151", n_prompt=32)
    before = kb.explain(kb.plan(ROUTER, "gfx1151")).seconds
    after = kb.explain(kb.plan(ROUTER, "gfx1151", Router, hot="x,y")).seconds  # as the op before it leaves them
    saved = 32 / stock.tokens_per_s - 32 / prefill.tokens_per_s
    assert saved == pytest.approx(23 * (before - after))  # the last layer's router sees only one token
    assert prefill.speedup.value == pytest.approx(prefill.tokens_per_s / stock.tokens_per_s)
    assert decode.speedup.value == pytest.approx(1)
    assert "takes ffn_gate_inp" in mine.notes[0]


def test_a_design_that_takes_nothing_says_why():
    notes = kb.estimate("llama-3.2-1b", "s25+", "Q4_0", design=Router).notes
    assert "takes none of these ops, most often because it is for a router's prefill" in notes[0]


def test_a_module_in_the_working_directory_from_the_commands(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_kernels.py").write_text((Path(__file__).parents[1] / "kernels.py").read_text())
    code, out, _ = command("explain", str(ROUTER), "--device", "s25+", "--design", "my_kernels:SplitK", "--json")
    assert (code, json.loads(out)["kernel"]) == (0, "split-k")
    (tmp_path / "broken.py").write_text("import kernelbook\nkernelbook.plann\n")
    for name, cause in [
        ("my_kernels:Splitk2", "Did you mean 'SplitK'"),
        ("my_kernels.py:SplitK", 'that is "mine:Mine"'),
        ("no_such_module:Mine", "No module named 'no_such_module'"),
        ("broken:Mine", "line 2: `kernelbook.plann`"),
        ("my_kernels:tile", "a design is"),
        ("mine", "module:NAME"),
    ]:
        code, _, err = command("estimate", "llama-3.2-1b", "--device", "s25+", "--design", name)
        assert (code, cause in err) == (2, True), err


def test_an_entry_point(tmp_path, monkeypatch, request):
    info = tmp_path / "mine-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[kernelbook.designs]\nmine = kernels:SplitK\n")
    monkeypatch.syspath_prepend(tmp_path)
    catalogue._entry_points.cache_clear()
    request.addfinalizer(catalogue._entry_points.cache_clear)
    assert kb.plan(ROUTER, "gfx1151", "mine") == kb.plan(ROUTER, "gfx1151", SplitK)


def test_a_device_file_cannot_name_code(tmp_path):
    (tmp_path / "d.toml").write_text('base = "gfx1151"\ndesign = "kernels:SplitK"\n')
    with pytest.raises(kb.InputError, match="unknown design"):
        kb.plan(ROUTER, tmp_path / "d.toml")


def test_calibrating_fits_a_kernels_own_parameter_and_the_file_keeps_it(tmp_path):
    class Slow(SplitK):
        defaults: ClassVar = {"step_time": "4 us"}

    def seconds(op, device, **changes):
        return kb.explain(kb.plan(op, device, Slow, **changes)).seconds

    ops = [MulMat(32, k, 32) for k in (512, 1024, 2048, 4096)]
    log = "".join(f"  {op}: 100 runs - {seconds(op, 'gfx1151', step_time=6) * 1e6:.2f} us/run\n" for op in ops)
    kb.calibrate(log, None, "gfx1151", design=Slow).save(tmp_path / "mine.toml")
    unseen = MulMat(32, 3072, 32)
    assert seconds(unseen, tmp_path / "mine.toml") == pytest.approx(seconds(unseen, "gfx1151", step_time=6), rel=0.02)
    assert kb.plan(unseen, tmp_path / "mine.toml").kernel == "hipblas"


def test_the_plots_take_plans():
    plans = {"stock": kb.plan(ROUTER, "gfx1151"), "mine": kb.plan(ROUTER, "gfx1151", Router)}
    bars = plots.speedup(plans).figure.axes[0].patches
    assert [bar.get_width() for bar in bars] == pytest.approx([1, kb.speedup(*plans.values()).value])
    point = plots.roofline(plans).figure.axes[0].lines[-1].get_xydata()[0]
    assert point == pytest.approx([ROUTER.flops / ROUTER.bytes, ROUTER.flops / kb.explain(plans["mine"]).seconds / 1e9])
    lanes = plots.timeline(plans).figure.axes[1].get_yticklabels()
    assert {"DMA", "core"} <= {lane.get_text() for lane in lanes}
    for plot in (plots.roofline, plots.speedup, plots.timeline):
        with pytest.raises(kb.InputError, match="dict by label"):
            plot(plans["mine"])


def test_a_roofline_is_not_shared_by_two_devices_of_one_name():
    stock = kb.plan(ROUTER, "gfx1151")
    faster = kb.plan(ROUTER, stock.device.with_values({"dram_bandwidth": "2x"}))
    assert faster.device.name == stock.device.name
    with pytest.raises(kb.InputError, match="one device"):
        plots.roofline({"stock": stock, "faster": faster})


def test_a_plan_that_fails_has_a_time_and_no_speedup():
    stock, right = kb.plan(ROUTER, "gfx1151"), kb.plan(ROUTER, "gfx1151", Router)
    racy = kb.plan(ROUTER, "gfx1151", Router, waits_for_load=False)
    explained = kb.explain(racy)
    assert explained.seconds < kb.explain(right).seconds
    assert (explained.speedup, explained.as_dict()["speedup"], "Speedup" in repr(explained)) == (None, None, False)
    for pair in ((stock, racy), (racy, right)):
        with pytest.raises(kb.InputError, match="no speedup, since the router kernel fails the check: race"):
            kb.speedup(*pair)
    with pytest.raises(kb.InputError, match="fails the check"):
        plots.speedup({"stock": stock, "racy": racy})


def test_a_model_gets_no_rate_from_a_plan_that_fails():
    class Racy(Router):
        waits_for_load = False

    cause = r"kernel fails the check on ffn_gate_inp, MUL_MAT.*: race"
    with pytest.raises(kb.InputError, match=cause):
        kb.estimate("gpt-oss-20b", "gfx1151", n_prompt=32, n_gen=0, design=Racy)
    right = kb.estimate("gpt-oss-20b", "gfx1151", n_prompt=32, n_gen=0, design=Router)
    with pytest.raises(kb.InputError, match=cause):
        right.what_if(waits_for_load=False)
    with pytest.raises(kb.InputError, match=cause):
        right.sweep("waits_for_load", [True, False])


@pytest.mark.parametrize("overrides", [{}, {"depth": 3}])
def test_a_kernel_that_refuses_the_op_gets_its_refusal_for_a_speedup(overrides):
    op = MulMat(32, 64, 1)
    refused = kb.plan(op, "gfx1151", Router, **overrides)
    assert kb.explain(refused).speedup is None
    with pytest.raises(kb.InputError, match="router kernel does not take this op: it is for a router's prefill"):
        kb.speedup(kb.plan(op, "gfx1151"), refused)
    assert kb.speedup(kb.plan(op, "gfx1151", Router, "before"), kb.plan(op, "gfx1151")).value == 1


def test_a_plan_gives_the_choices_of_its_kernel_or_formula():
    class Mine(SplitK):
        hardware: int = 7

    assert kb.plan(ROUTER, "gfx1151", Mine).hardware == 7
    assert kb.plan(ROUTER, "gfx1151", generous=True).generous is True


def test_the_plans_of_two_variants_differ():
    before, after = (kb.plan(ROUTER, "gfx1151", SplitK, variant, kernel="split-k") for variant in ("before", "after"))
    assert before != after


def test_a_choice_of_dispatch_reaches_the_devices_design_too():
    class Same(bundled("et", "striped")):
        pass

    assert kb.plan(MulMat(64, 64, 1), "et-soc-1", Same, gemv_max_tokens=0).kernel == "pipelined"


def test_the_backends_formulas_see_the_same_chip_under_any_design():
    op = MulMat(4096, 4096, 512, "q4_0")
    own, plain = (kb.explain(kb.plan(op, "gfx1151", design)).seconds for design in (None, "roofline"))
    assert plain == own
