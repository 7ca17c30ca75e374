"""The kernels compile, and their cache works, without a GPU."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("cuda.bindings.nvrtc", reason="needs pgutils[cuda]")

import pgutils
from pgutils._cuda import compiler

ARCHS = (80, 90, 100)
SMALL = compiler.Variant(2)


def variants(ranks):
    """The modules of a model's layers, for a group of this size."""
    dtypes = "float32", "float16", "bfloat16"
    adding = [compiler.Variant(ranks, dtype, fused) for dtype in dtypes for fused in (False, True)]
    return [compiler.Variant(ranks), *adding]


def expected_kernels(variant):
    if variant.dtype is None:
        return {
            "exchange",
            "exchange_ragged",
            "put",
            "get",
            "send",
            "receive",
            "probe",
            "probe_reads",
        }
    if variant.ranks == 1:
        return {"local"} if variant.fused else {"local", "fold"}
    kernels = {"local", "oneshot", "twoshot", "stream"}
    if variant.op == "sum" and variant.dtype in ("float32", "float16", "bfloat16"):
        kernels.add("mnnvl")
    return kernels if variant.fused else kernels | {"reduce_scatter", "mapped_or_lamport"}


def compile_all(cases):
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        cubins = threads.map(lambda case: compiler.compile_variant(*case), cases)
        for (variant, _), cubin in zip(cases, cubins, strict=True):
            kernels = {name.decode() for name in re.findall(rb"\.text\.pg_(\w+)", cubin)}
            assert kernels == expected_kernels(variant), variant


def test_every_variant_compiles():
    """Each for another rank count and GPU. Every GPU gets the moves, a sum and a fused sum."""
    counts = (16, 2, 3, 4, 2, 8, 2)
    moves, *adding = (variants(ranks)[index] for index, ranks in enumerate(counts))
    cases = [(moves, ARCHS[0]), *((SMALL, arch) for arch in ARCHS[1:])]
    cases += [(variant, ARCHS[index // 2]) for index, variant in enumerate(adding)]
    compile_all([*cases, (compiler.Variant(1, "bfloat16", True), ARCHS[1])])


@pytest.mark.slow
def test_multicast_stores_are_fenced_from_the_loads_that_poll_them(monkeypatch):
    monkeypatch.setattr(compiler, "target", lambda arch: f"compute_{arch}")
    ptx = compiler.compile_variant(compiler.Variant(2, "float32"), 90).decode()
    (mnnvl,) = [entry for entry in ptx.split(".entry ") if entry.startswith("pg_mnnvl")]
    assert "fence.proxy.alias" in mnnvl.partition("multimem.st")[2]


def test_other_types_and_ops_compile():
    kinds = (("bool", "bor"), ("int8", "min"), ("uint64", "prod"), ("float8_e5m2", "max"))
    cases = [(compiler.Variant(1, dtype, op=op), 80) for dtype, op in kinds]
    compile_all([*cases, (compiler.Variant(2, "float64", op="min"), 80)])


def test_a_gpu_newer_than_nvrtc_gets_the_best_code_that_it_runs(monkeypatch):
    monkeypatch.setattr(compiler, "_known_archs", lambda: [80, 86, 90, 100])
    targets = [compiler.target(arch) for arch in (90, 89, 103, 120)]
    assert targets == ["sm_90", "sm_86", "sm_100", "compute_100"]
    assert b".entry pg_local" in compiler.compile_variant(compiler.Variant(1, "int32"), 120)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("ranks", range(1, 17))
def test_every_variant_compiles_for_every_group_size(ranks, arch):
    compile_all([(variant, arch) for variant in variants(ranks)])


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    monkeypatch.setenv("PGUTILS_CACHE_DIR", str(tmp_path / "cache"))
    seen, original = [], compiler.compile_variant

    def counted(*case):
        seen.append(case)
        return original(*case)

    monkeypatch.setattr(compiler, "compile_variant", counted)
    return seen


def test_concurrent_ranks_compile_once(compilations):
    with ThreadPoolExecutor(4) as threads:
        cubins = set(threads.map(lambda _: compiler.cubin(SMALL, 90), range(4)))
    assert len(cubins) == len(compilations) == 1


def test_a_damaged_entry_is_compiled_again(compilations):
    cubin = compiler.cubin(SMALL, 90)
    path = compiler.cache_path(SMALL, 90)
    path.write_bytes(path.read_bytes()[:-1])
    assert compiler.cubin(SMALL, 90) == compiler.cubin(SMALL, 90) == cubin
    assert len(compilations) == 2


def test_a_cache_that_cannot_be_written_only_warns(compilations, tmp_path, caplog):
    (tmp_path / "cache").touch()
    assert compiler.cubin(SMALL, 90).startswith(b"\x7fELF")
    assert "PGUTILS_CACHE_DIR" in caplog.text


def test_the_key_covers_variant_gpu_and_source(monkeypatch):
    paths = {compiler.cache_path(variant, arch) for variant in variants(2) for arch in ARCHS}
    paths.add(compiler.cache_path(compiler.Variant(3), 90))
    edited = {**compiler._sources(), "abi.h": b""}
    monkeypatch.setattr(compiler, "_sources", lambda: edited)
    paths.add(compiler.cache_path(SMALL, 90))
    assert len(paths) == 7 * len(ARCHS) + 2


def test_a_compiler_error_is_shown():
    with pytest.raises(pgutils.BackendError, match="int4_t"):
        compiler.compile_variant(compiler.Variant(2, "int4_t"), 90)
