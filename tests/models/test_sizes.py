"""Named mixes, and mixes that are adjusted to a file's size."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernelbook as kb
from kernelbook.models.quants import QUANTS
from kernelbook.models.sizing import size_in_bytes
from kernelbook.models.sources import load_model
from kernelbook.shapes import row_bytes


@pytest.mark.parametrize("quant", QUANTS)
def test_every_mix_is_taken_in_either_case(quant):
    model = load_model("qwen3-0.6b", quant.lower())
    assert model.quant == quant
    assert 1 < 8 * model.bytes / model.parameters <= 32


def test_iq3_xxs_is_as_it_is_made_with_an_importance_matrix():
    model = load_model("llama-2-7b", "IQ3_XXS")
    assert {matrix.type for matrix in model.matrices if matrix.role in ("attn_v", "ffn_down")} == {"iq3_xxs"}
    assert not model.assumptions


@pytest.mark.parametrize(("name", "published"), [("gpt-oss-20b", 12_096_558_336), ("gpt-oss-120b", 63_374_323_968)])
def test_gpt_oss_is_in_the_mxfp4_in_which_it_is_published(name, published):
    assert load_model(name).bytes == pytest.approx(published, rel=0.001)
    (rate,) = kb.estimate(name, "h100-sxm", n_gen=0)
    assert (rate.quant, rate.fits) == ("MXFP4", True)


def test_an_unsloth_mix_is_called_a_guess_until_its_size_is_known():
    assert "is a guess: give --size" in load_model("qwen3-30b-a3b", "UD-Q4_K_XL").assumptions[0]
    assert not any("guess" in note for note in load_model("qwen3-30b-a3b", "UD-Q4_K_XL", "16.47 GiB").assumptions)


@pytest.mark.parametrize(
    ("size", "expected"), [("4.58 GiB", round(4.58 * 2**30)), ("728MiB", 728 << 20), ("2 GB", 2 * 10**9), (12.0, 12)]
)
def test_a_size_as_llama_bench_prints_it(size, expected):
    assert size_in_bytes(size) == expected


@pytest.mark.parametrize("size", ["big", "4,58 GiB", -1, 0, "4 Gb", float("nan"), True])
def test_anything_else_is_no_size(size):
    with pytest.raises(kb.InputError, match="size is a number of bytes"):
        load_model("qwen3-8b", size=size)


@given(st.sampled_from(["qwen3-1.7b", "gpt-oss-20b", "gemma-3-1b"]), st.floats(1, 1.3))
def test_a_mix_is_adjusted_to_the_size(name, factor):
    usual = load_model(name, "Q4_K_M")
    model = load_model(name, "Q4_K_M", round(usual.bytes * factor))
    assert model.bytes == pytest.approx(usual.bytes * factor, rel=0.01)
    assert model.parameters == usual.parameters


def test_decode_follows_the_size():
    usual, larger = (kb.estimate("llama-3-8b", "gfx1151", "Q4_K_M", 0, 8, size=size) for size in (None, "5.5 GiB"))
    assert larger[0].roofline_tokens_per_s == pytest.approx(usual[0].roofline_tokens_per_s * 4.29 / 5.21, rel=0.01)
    assert "given more bits, to make 5.50 GiB" in str(larger)


def test_a_size_alone_picks_the_mix():
    assert load_model("llama-3-8b", size="4.58 GiB").quant == "Q4_K_M"


def test_a_size_that_no_mix_gives_is_refused():
    with pytest.raises(kb.InputError, match="is that another model's size"):
        load_model("llama-3-8b", "Q4_K_M", "400 MiB")
    with pytest.raises(kb.InputError, match="needs one quant"):
        kb.estimate("llama-3-8b", "gfx1151", ["Q4_0", "Q8_0"], size="5 GiB")


def test_types_that_the_gguf_package_lacks_have_their_sizes():
    assert (row_bytes("q2_0", 128), row_bytes("f8_e4m3", 128)) == (36, 128)


def test_an_unsloth_file_that_has_room_keeps_the_matrices_beside_its_experts_rich():
    def of_attention(*file):
        return {matrix.type for matrix in load_model(*file).matrices if matrix.role == "attn_q"}

    assert of_attention("gemma-4-26b", "UD-Q4_K_XL", 17_072_495_002) == {"q8_0"}
    assert of_attention("qwen3-30b-a3b", "UD-Q4_K_XL", "16.47 GiB") == {"q4_k"}
