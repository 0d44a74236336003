import pytest

from kernelbook import InputError
from kernelbook.shapes import FlashAttn, MulMat, MulMatId
from kernelbook.spelling import outline, parse_op


def test_a_pasted_line_reads_like_the_short_form():
    line = (
        "  MUL_MAT(type_a=q4_0,type_b=f32,m=6144,n=742,k=2048,bs=[1,1],nr=[1,1],per=[0,1,2,3],k_v=0,o=1):"
        "   852 runs -  1209.44 us/run - 117.44 MFLOP/run - \x1b[1;34m 97.10 GFLOPS\x1b[0m\r\n"
    )
    assert parse_op(line) == parse_op("mul_mat( K=2048, m=6144, n=742, type_a=Q4_0 )")
    assert parse_op(line) == MulMat(rows=6144, k=2048, tokens=742, weight_type="q4_0")


def test_experts_and_attention_as_the_tool_spells_them():
    experts = parse_op("MUL_MAT_ID(type_a=mxfp4,type_b=f32,n_mats=32,n_used=4,b=1,m=2880,n=7,k=2880,o=1)")
    assert experts == MulMatId(2880, 2880, 7, 32, 4, True, "mxfp4")
    attention = parse_op(
        "FLASH_ATTN_EXT(hsk=192,hsv=128,nh=4,nr23=[4,2],kv=512,nb=3,mask=1,sinks=1,max_bias=8.000000,"
        "logit_softcap=10.000000,prec=f32,type_KV=f16,permute=[0,1,2,3])"
    )
    assert attention == FlashAttn(16, 4, 3, 512, 192, 128, 2, True, True, 8, 10)
    assert parse_op("FLASH_ATTN_EXT(hs=64,nh=8,nr=4,kv=256,nb=1)") == FlashAttn(32, 8, 1, 256, 64, 64)
    for op in (experts, attention, MulMat(96, 64, 1, "q4_0", parts=(64, 32))):
        assert parse_op(str(op)) == op


def test_counts():
    op = parse_op("MUL_MAT(type_a=q8_0,m=10,n=3,k=64,bs=[2,1],nr=[4,1])")
    assert op.flops == 2 * 10 * 3 * 64 * 8
    assert op.bytes == 2 * 10 * 2 * 34 + 8 * 3 * 64 * 4 + 8 * 3 * 10 * 4
    assert parse_op(str(op)) == op


@pytest.mark.parametrize("key", ["per=[0,2,1,3]", "o=3", "some_new_key=1"])
def test_what_is_not_modelled_is_said(key):
    with pytest.warns(UserWarning, match="not modelled"):
        assert parse_op(f"MUL_MAT(m=1,n=2,k=3,{key})") == MulMat(1, 3, 2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("8192 x 2048", "is not an op"),
        ("MULMAT(m=1,n=1,k=1)", "Did you mean 'MUL_MAT'"),
        ("MUL_MAT(m=1,k=1)", "lacks n"),
        ("MUL_MAT(m=0,n=1,k=1)", "m .rows. must be a whole number of at least 1"),
        ("MUL_MAT(m=1.5,n=1,k=1)", "m must be a whole number"),
        ("MUL_MAT(m=1,m=2,n=1,k=1)", "m twice"),
        ("MUL_MAT(m=8,192,n=1,k=1)", "expected key=value"),
        ("MUL_MAT(m=1,n=1,k=1,bs=[2])", "bs must be a list of 2"),
        ("MUL_MAT(m=1,n=1,k=32,typea=f16)", "Did you mean 'type_a'"),
        ("MUL_MAT(m=1,n=1,k=32,type_a=q40)", "Did you mean 'q4_0'"),
        ("MUL_MAT_ID(n_mats=2,n_used=3,m=1,n=1,k=1)", "cannot use n_used=3 of n_mats=2"),
        ("FLASH_ATTN_EXT(hsk=64,nh=8,nb=1)", "lacks kv"),
        ("FLASH_ATTN_EXT(hsk=64,nh=8,kv=1,nb=1,max_bias=nan)", "max_bias must be a number of at least 0"),
        ("MUL_MAT(m=1,n=1,k=33,type_a=q4_0)", "not a whole number of q4_0 blocks"),
    ],
)
def test_bad_ops(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_op(text)


@pytest.mark.parametrize(
    "text",
    [
        "MUL_MAT(type_a=q4_0,m=64+32,n=3,k=64,bs=[2,3],nr=[2,1])",
        "MUL_MAT_ID(type_a=q8_0,n_mats=8,n_used=2,m=64,n=3,k=64)",
        "FLASH_ATTN_EXT(hs=64,nh=2,nr=4,kv=256,nb=3,type_KV=f16)",
    ],
)
def test_an_outline_has_the_flops_of_the_op(text):
    name, _, parameters = text.removesuffix(")").partition("(")
    assert outline(name, parameters).flops == parse_op(text).flops


def test_an_outline_takes_what_is_not_modelled():
    assert outline("MUL_MAT", "type_a=new_K,m=8,n=2,k=5,x=1,...") == (160, "new_K", 8, 2, 5)
    with pytest.raises(InputError, match="lacks k"):
        outline("MUL_MAT", "m=8,n=2")
