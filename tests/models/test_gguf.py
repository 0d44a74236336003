import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelbook as kb
from kernelbook.models.matrix import Matrix
from kernelbook.models.sources import load_model


@pytest.mark.parametrize(
    ("kind", "type", "note"),
    [
        ("F32", "f32", ""),
        ("F16", "f16", ""),
        ("BF16", "bf16", ""),
        ("Q4_0", "q4_0", ""),
        ("Q4_1", "q4_1", ""),
        ("Q8_0", "q8_0", ""),
        ("MXFP4", "mxfp4", ""),
        ("Q5_0", "q5_0", ""),
    ],
)
def test_weights_are_those_that_the_gguf_package_wrote(write_gguf, kind, type, note):
    path, stored = write_gguf(kind=kind)
    for name in ("token_embd.weight", "blk.1.ffn_down.weight"):
        w = kb.load_weight(path, name.upper())
        assert (w.type, w.note, kb.quantize(w, "f16").note) == (type, note, note)
        np.testing.assert_array_equal(kb.dequantize(w), stored[name])
        assert note or w.tobytes() in path.read_bytes()


def test_a_vector_and_a_type_that_the_ops_lack_are_loaded_as_f32(write_gguf):
    path, stored = write_gguf()
    np.testing.assert_array_equal(
        kb.dequantize(kb.load_weight(path, "blk.0.attn_norm")), stored["blk.0.attn_norm.weight"]
    )
    without = [name.removesuffix(".weight") for name in stored if "ffn_down" in name]
    path, stored = write_gguf("ternary.gguf", "TQ2_0", width=256, without=without)
    w = kb.load_weight(path, "token_embd")
    assert (w.type, w.note) == ("f32", "dequantised from tq2_0")
    np.testing.assert_array_equal(kb.dequantize(w), stored["token_embd.weight"])


def test_shapes_and_tied_embeddings(write_gguf):
    model = load_model(write_gguf(kind="Q8_0")[0])
    attentions = [layer.attention for layer in model.layers]
    assert [(one.heads, one.kv_heads, one.dk, one.dv) for one in attentions] == [(4, 2, 16, 16)] * 2
    assert model.layers[1].matrices[-1] == Matrix("blk.1.ffn_down.weight", 64, 160, "q8_0")
    assert (model.head, model.assumptions) == (Matrix("token_embd.weight", 320, 64, "q8_0"), ())
    assert load_model(write_gguf(extra={"output": (320, 64)})[0]).head.name == "output.weight"


def test_a_split_file_is_read_whole_or_not_at_all(write_gguf, tmp_path):
    _, stored = write_gguf(split_max_tensors=7)
    parts = sorted(tmp_path.glob("*.gguf"))
    assert [len(load_model(part).matrices) for part in parts] == [15] * 3
    np.testing.assert_array_equal(kb.load_weight(parts[0], "blk.1.ffn_down").stored, stored["blk.1.ffn_down.weight"])
    parts[2].unlink()
    with pytest.raises(kb.InputError, match=r"tiny-00003-of-00003\.gguf is missing"):
        load_model(parts[0])


def test_what_is_not_understood_is_refused_or_flagged(write_gguf):
    with pytest.raises(kb.InputError, match=r"'rwkv7'.*no op is known for its tensor 'blk.0.time_mix_key.weight'"):
        load_model(write_gguf(extra={"blk.0.time_mix_key": (32, 64)}, architecture="rwkv7")[0])
    with pytest.raises(kb.InputError, match=r"lacks the matrix blk\.1\.attn_k\.weight"):
        load_model(write_gguf(without=["blk.1.attn_k"])[0])
    assert "is not checked against llama.cpp" in load_model(write_gguf(architecture="novel")[0]).assumptions[0]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: b"<!DOCTYPE html>", "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (lambda data: data[:10], "cut off"),
        (lambda data: data[:20_000], "cut off"),
        (lambda data: data[:4] + struct.pack(">I", 3) + data[8:], "big-endian"),
        (lambda data: data[:8] + struct.pack("<Q", 1 << 60) + data[16:], "cut off or damaged"),
    ],
)
def test_bad_files(write_gguf, damage, cause):
    path, _ = write_gguf()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(kb.InputError, match=f"tiny.gguf.*{cause}"):
        load_model(path)


def test_a_file_cut_off_after_its_header_has_shapes_and_no_weights(write_gguf):
    path, _ = write_gguf()
    path.write_bytes(path.read_bytes()[:-1])
    assert "cut off, 1 bytes short" in load_model(path).assumptions[0]
    with pytest.raises(kb.InputError, match="cut off: its tensors need 1 more"):
        kb.load_weight(path, "token_embd")


def test_no_damage_to_a_header_gives_anything_but_a_model_or_a_message(write_gguf):
    path, _ = write_gguf()
    data, outcomes = path.read_bytes(), set()
    tensors = data.index(b"token_embd")

    @settings(max_examples=200)
    @given(st.integers(0, 300) | st.integers(tensors, tensors + 900), st.integers(0, 255))
    def damage(place, byte):
        path.write_bytes(data[:place] + bytes([byte]) + data[place + 1 :])
        try:
            outcomes.add(type(load_model(path)).__name__)
        except kb.InputError:
            outcomes.add("message")

    damage()
    assert outcomes == {"Model", "message"}


def test_unknown_names_get_near_matches(write_gguf, tmp_path):
    path, _ = write_gguf()
    for call, cause in [
        (lambda: load_model("llama3.2-1b"), "Did you mean 'llama-3.2-1b'"),
        (lambda: load_model(tmp_path / "tinny.gguf"), "does not exist. Did you mean .*tiny.gguf"),
        (lambda: kb.load_weight(None, "a"), "given by its path"),
        (lambda: kb.load_weight(path, 3), "unknown tensor"),
        (lambda: load_model(tmp_path), "is a folder"),
        (lambda: kb.load_weight(path, "blk.0.ffn_dwn.weight"), "Did you mean 'blk.0.ffn_down.weight'"),
        (lambda: kb.mul_mat(kb.load_weight(path, "blk.0.attn_norm.weight"), np.ones((1, 64))), "a weight has shape"),
    ]:
        with pytest.raises(kb.InputError, match=cause):
            call()
