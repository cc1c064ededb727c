"""Our headers against those that UCX 1.22 installs."""

import re
from pathlib import Path

import pytest

from abi.declarations import Headers
from harness import REPO, STOCK_PREFIX, require, run

INCLUDE = REPO / "include"
ALL = sorted(str(path.relative_to(INCLUDE)) for path in INCLUDE.rglob("*.h"))
UCP = ["ucp/api/ucp.h", "ucp/api/device/ucp_host.h"]
UCT = ["uct/api/uct.h"]
UCM = ["ucm/api/ucm.h"]
UCS = [name for name in ALL if name.startswith("ucs/")]
# Ours names the implementation.
DIFFERENT = {"UCT_SCM_VERSION"}
# Ours is a plain int, since C99 hides pthread_spinlock_t.
DIFFERENT |= {
    f"{measure}ucs_{field}.lock"
    for measure in ("", "sizeof ")
    for field in ("spinlock_t", "recursive_spinlock_t.super")
}
NOT_A_VALUE = {"UCT_INLINE_API", "UCS_MAX_LOG_LEVEL"}


@pytest.fixture
def both(tmp_path):
    theirs = require(STOCK_PREFIX / "include")
    return lambda names: (Headers(INCLUDE, names, tmp_path), Headers(theirs, names, tmp_path))


def assert_agree(ours, theirs, required):
    """Everything that both declare is equal, and we lack nothing whose name matches `required`."""
    wanted = {name for name in theirs if re.match(required, name)}
    assert wanted
    assert sorted(wanted - ours.keys()) == []
    shared = ours.keys() & theirs.keys() - DIFFERENT
    assert {name: (ours[name], theirs[name]) for name in shared if ours[name] != theirs[name]} == {}


@pytest.mark.parametrize(("language", "standard"), [("c", "c99"), ("c++", "c++11")])
def test_each_header_compiles_alone(language, standard, tmp_path):
    strict = [f"-std={standard}", "-pedantic", "-Wall", "-Wextra", "-Werror", "-fsyntax-only"]
    for name in ALL:
        Headers(INCLUDE, [name], tmp_path).compile(*strict, source="int x;", language=language)


@pytest.mark.parametrize(
    ("names", "required"),
    [
        (UCP, ""),
        (UCT, r"(?i)(\w+ )?uct_"),
        (UCM, r"UCM_|(\w+ )?ucm_event"),
        (UCS, r"(\w+ )?ucs_(mpool(_data|_params)?|pgtable|config_field|class)_t\b"),
    ],
    ids=["ucp", "uct", "ucm", "ucs"],
)
def test_types_sizes_offsets_and_enumerators(both, names, required):
    ours, theirs = both(names)
    assert_agree(ours.types(), theirs.types(), required)


def test_macros(both):
    ours, theirs = both([*UCP, *UCT, *UCM])
    mine, stock = ours.macros(), theirs.macros()
    assert_agree(dict.fromkeys(mine), dict.fromkeys(stock), r"(?i)uc[ptm]_")
    constants = sorted(
        name
        for name in mine.keys() & stock.keys() - NOT_A_VALUE
        if mine[name].startswith(" ") and "__attribute__" not in mine[name]
    )
    assert_agree(ours.values(constants), theirs.values(constants), "")


@pytest.mark.parametrize(
    ("names", "required"),
    [(UCP, "ucp_"), (UCT, "uct_"), (UCM, "ucm_.*set_e"), (UCS, "ucs_mpool_init")],
)
def test_functions(both, names, required):
    ours, theirs = both(names)
    mine, stock = ours.prototypes(), theirs.prototypes()
    assert_agree(dict.fromkeys(mine), dict.fromkeys(stock), required)
    # C++ is the stricter judge: it tells an enum from an integer.
    checks = "".join(
        re.sub(rf"^\w+ (.*){name} \(", rf"\1(*check_{name})(", stock[name]) + f" = {name};\n"
        for name in mine.keys() & stock.keys()
    )
    ours.compile("-fsyntax-only", source=checks, language="c++")


def test_macros_and_inline_functions_compute_the_same(compile_c):
    source = Path(__file__).parent / "abi/inline.c"
    ours, theirs = (
        run([compile_c.build(source, flags=[f"-I{include}"])]).stdout
        for include in (INCLUDE, require(STOCK_PREFIX / "include"))
    )
    assert "versions work" in ours
    assert ours == theirs


def test_each_uct_operation_calls_its_own_table_entry():
    text = (INCLUDE / "uct/api/uct.h").read_text()
    calls = re.findall(r"\nuct_(\w+)\(([^)]*)\)\n\{\n[^;]*ops\.(\w+)\(([^)]*)\);", text)
    assert len(calls) == text.count("ops.")
    for name, parameters, entry, arguments in calls:
        assert name == entry
        assert re.findall(r"(\w+)(?:,|$)", parameters) == re.findall(r"\w+", arguments)
