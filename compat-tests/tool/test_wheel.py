"""`rucx wheel`, on a small package that is laid out as auditwheel does it."""

import json
import os
import sys

import pytest

from harness import run

BUNDLED = ["libucp-0123abcd.so.0.0.0", "libucs-89efcdab.so.0.0.0"]
CALL = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).minor_version())"
MODULE = """void ucp_get_version(unsigned *, unsigned *, unsigned *);
int minor_version(void) { unsigned v[3]; ucp_get_version(v, v + 1, v + 2); return v[1]; }"""
OLD_UCX = "void ucp_get_version(unsigned *a, unsigned *b, unsigned *c) { *a = *b = *c = 7; }"


def build(source, output, *flags):
    output.parent.mkdir(parents=True, exist_ok=True)
    output.with_name("source.c").write_text(source)
    run(["cc", "-shared", "-fPIC", output.with_name("source.c"), *flags, "-o", output])


@pytest.fixture
def site(tmp_path):
    site = tmp_path / "site packages"
    libraries = [site / "pkg.libs" / name for name in BUNDLED]
    for library in libraries:
        build(OLD_UCX, library, f"-Wl,-soname,{library.name}")
    build(MODULE, site / "pkg/module.so", *libraries, "-Wl,-rpath,$ORIGIN/../pkg.libs")
    (site / "pkg-1.dist-info").mkdir()
    (site / "pkg-1.dist-info/METADATA").write_text("Name: pkg\nVersion: 1\n")
    record = "".join(f"{path.relative_to(site)},,\n" for path in site.rglob("*.so*"))
    (site / "pkg-1.dist-info/RECORD").write_text(record)
    return site


def minor_version(site):
    return int(run([sys.executable, "-c", CALL, site / "pkg/module.so"]).stdout)


def contents(site):
    files = (site / "pkg.libs").iterdir()
    return {f.name: os.readlink(f) if f.is_symlink() else f.read_bytes() for f in files}


@pytest.mark.parametrize("by", ["directory", "name"])
def test_adopt_and_restore_can_be_repeated(tool, site, by):
    package = [site / "pkg"] if by == "directory" else ["pkg", "--python", sys.executable]
    before = contents(site)
    for action, version in [("restore", 7), ("adopt", 22), ("adopt", 22), ("restore", 7)]:
        run([tool, "wheel", action, *package], env={"PYTHONPATH": site})
        assert minor_version(site) == version
    assert contents(site) == before


@pytest.mark.parametrize("steps", [1, 2, 3])
@pytest.mark.parametrize("then", [["restore"], ["adopt", "restore"]])
def test_an_interrupted_adoption_loses_nothing(tool, rucx, site, steps, then):
    before = contents(site)
    library = site / "pkg.libs" / BUNDLED[0]
    for step in [
        lambda: os.link(library, f"{library}.before-rucx"),
        lambda: os.symlink(rucx.prefix / "lib/librucx.so.0", f"{library}.new-link"),
        lambda: os.rename(f"{library}.new-link", library),
    ][:steps]:
        step()
    for action in then:
        run([tool, "wheel", action, site / "pkg"])
        assert minor_version(site) == (22 if action == "adopt" else 7)
    assert contents(site) == before


def test_restore_does_not_undo_a_reinstallation(tool, site):
    run([tool, "wheel", "adopt", site / "pkg"])
    newer, removed = (site / "pkg.libs" / name for name in BUNDLED)
    newer.unlink()
    removed.unlink()
    newer.write_bytes(b"newer")
    run([tool, "wheel", "restore", site / "pkg"])
    assert [path.read_bytes() for path in newer.parent.glob("lib*")] == [b"newer"]


def test_doctor_points_to_adopt(tool, site):
    def doctor():
        return json.loads(
            run([tool, "doctor", "--json", site / "pkg/module.so"], check=False).stdout
        )

    report = doctor()
    assert (report["ok"], report["with_rucx_run"]["uses"]) == (False, "both")
    assert "rucx wheel adopt" in report["notes"][0]
    run([tool, "wheel", "adopt", site / "pkg"])
    report = doctor()
    assert (report["ok"], report["direct"]["uses"]) == (True, "rucx")


@pytest.mark.parametrize(
    ("package", "cause"),
    [
        (["./absent"], "No such file"),
        (["."], "bundles no renamed UCX"),
        (["it's absent", "--python", sys.executable], "is not installed"),
        (["pkg", "--python", "./absent"], "cannot run ./absent"),
    ],
)
def test_a_wrong_package_is_explained(tool, tmp_path, package, cause):
    result = run([tool, "wheel", "adopt", *package], cwd=tmp_path, check=False)
    assert result.returncode == 1
    assert cause in result.stderr
