"""Installs from a local HTTPS server."""

import hashlib
import io
import json
import os
import shutil
import ssl
import tarfile
import threading
import time
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import trustme

from pytest_d4r.zluda.discovery import installs_root, load_order, locate
from pytest_d4r.zluda.releases import FORK_COMMIT
from tests.helpers import PYTEST, contents, d4r, run, run_pytest


def tar_of(files, links=()):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
        for name, target in links:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE, target
            tar.addfile(member)
    return data.getvalue()


def zip_of(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


LINUX = tar_of({"zluda/libnvcuda.so": b"linux"}, [("zluda/libcuda.so.1", "libnvcuda.so")])
WINDOWS = zip_of({"zluda/nvcuda.dll": b"64", "zluda/32/nvcuda.dll": b"32"})
FORK = zip_of(
    {"zluda/nvcuda.dll": b"fork", "zluda/lib/cublas.dll": b"blas", "zluda/nvml.dll": b"ml"}
)
SERVED = {
    "/repos/vosen/ZLUDA/releases/tags/v6": json.dumps(
        {"assets": [{"name": "zluda-linux-abc1234.tar.gz"}]}
    ).encode(),
    "/vosen/ZLUDA/releases/download/v6/zluda-linux-abc1234.tar.gz": LINUX,
    f"/lshqqytiger/ZLUDA/releases/download/rel.{FORK_COMMIT}/ZLUDA-windows-rocm6-amd64.zip": FORK,
    "/lshqqytiger/ZLUDA/releases/download/rel.feed/ZLUDA-nightly-windows-rocm5-amd64.zip": FORK,
    "/zluda-windows-abc1234.zip": WINDOWS,
    "/cut.zip": WINDOWS,
    "/empty.zip": b"",
    "/page.zip": b"<html>sign in</html>",
}


class Releases(BaseHTTPRequestHandler):
    """A test double of GitHub."""

    def do_GET(self):
        # Under /unsteady it is busy, then cuts the file off, and then sends it whole.
        if self.path.startswith("/unsteady"):
            self.path = self.path.removeprefix("/unsteady")
            self.server.troubled += 1
            if self.server.troubled == 1:
                self.send_error(503)
                return
        if (data := SERVED.get(self.path)) is None:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(
            data[:50] if self.path == "/cut.zip" or self.server.troubled == 2 else data
        )

    def log_message(self, *_):
        pass


@pytest.fixture
def site(monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path("ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(Path("ca.pem").absolute()))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Releases) as server:
        server.troubled = 0
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}"
        server.shutdown()


def installed(name):
    return {
        str(path): data
        for path, data in contents(installs_root() / name).items()
        if path.suffix != ".json"
    }


def test_three_shapes_of_archive_install_side_by_side(site):
    d4r("zluda", "install", "--release=v6", f"--mirror={site}").expect(0, "--d4r-zluda=upstream-v6")
    d4r("zluda", "install", f"--archive={site}/zluda-windows-abc1234.zip").expect(
        0, hashlib.sha256(WINDOWS).hexdigest()
    )
    d4r("zluda", "install", "--fork", "--rocm-version=6.2", f"--mirror={site}").expect(0)
    assert installed("upstream-v6") == dict.fromkeys(
        ("libnvcuda.so", "libcuda.so", "libcuda.so.1"), b"linux"
    )
    assert installed("zluda-windows-abc1234") == {"nvcuda.dll": b"64", "32/nvcuda.dll": b"32"}
    assert installed("fork-5e71745-rocm6") == {
        "nvcuda.dll": b"fork",
        "nvml.dll": b"ml",
        "cublas.dll": b"blas",
        "cublas64_11.dll": b"blas",
    }
    assert len(d4r("zluda", "list", "--json").report["installs"]) == 3


def test_sd_nexts_variables_replace_an_outdated_install(site, monkeypatch):
    for folder in ("old", "ROCm/5.7"):
        Path(folder).mkdir(parents=True)
    for name in (
        "old/cudart.dll",
        "old/nvcuda.dll",
        "old/notes.txt",
        "ROCm/5.7/amdhip64.dll",
        "ROCm/5.7/rocblas.dll",
    ):
        Path(name).write_bytes(b"old")
    for name, value in {
        "ZLUDA": "old",
        "ZLUDA_HASH": "feed",
        "ZLUDA_NIGHTLY": "1",
        "HIP_PATH": "ROCm/5.7",
    }.items():
        monkeypatch.setenv(name, value)
    d4r("zluda", "install", f"--mirror={site}").expect(0, "replaced-1/nvcuda.dll")
    assert (Path("old/nvcuda.dll").read_bytes(), Path("old/cudart.dll").exists()) == (
        b"fork",
        False,
    )
    order = [path.name for path in load_order(Path("old/nvcuda.dll"), Path("ROCm/5.7"))]
    assert order == ["nvcuda.dll", "amdhip64.dll"]
    d4r("zluda", "remove", "old").expect(0, "not your own files: notes.txt")
    kept = ["notes.txt", "replaced-1/cudart.dll", "replaced-1/nvcuda.dll"]
    assert contents(Path("old")) == {Path(name): b"old" for name in kept}
    d4r("zluda", "remove", "old").expect(2, "so it stays")
    d4r("zluda", "install", f"--mirror={site}").expect(2, "did not make")


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["--fork", "--rocm-version=9", "--mirror={}"], "no build for ROCm 9"),
        (["--archive={}/cut.zip"], "cut off at 50 of"),
        (["--archive={}/empty.zip"], "0 bytes"),
        (["--archive={}/page.zip"], "cannot unpack"),
        (
            ["--archive={}/zluda-windows-abc1234.zip", f"--sha256={'0' * 64}"],
            "Nothing was installed",
        ),
    ],
)
def test_a_failed_install_names_its_cause_and_leaves_the_old_one(site, words, phrase):
    d4r(
        "zluda",
        "install",
        "--release=v6",
        "--commit=abc1234",
        f"--mirror={site}",
        "--into=builds/one",
    ).expect(0)
    before = contents(Path("builds"))
    d4r("zluda", "install", *(word.format(site) for word in words), "--into=builds/one").expect(
        1, phrase
    )
    assert contents(Path("builds")) == before


def test_a_download_is_tried_again(site):
    digest = hashlib.sha256(SERVED["/zluda-windows-abc1234.zip"]).hexdigest()
    archive = f"--archive={site}/unsteady/zluda-windows-abc1234.zip"
    done = d4r("zluda", "install", archive, f"--sha256={digest}").expect(0)
    assert done.text.count("starts again") == 2


def test_a_certificate_that_the_system_does_not_trust_is_refused(site, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    d4r("zluda", "install", f"--archive={site}/zluda-windows-abc1234.zip").expect(
        1, "is not trusted"
    )


@pytest.mark.parametrize(
    "archive",
    [
        zip_of({"nvcuda.dll": b"", "../out": b""}),
        zip_of({"nvcuda.dll": b"", "..\\out": b""}),
        zip_of({"nvcuda.dll": b"", "C:/out": b""}),
        tar_of({"libnvcuda.so": b""}, [("link", "../../out")]),
    ],
    ids=["parent", "backslash", "drive", "link"],
)
def test_members_that_would_land_outside_are_refused(archive):
    Path("bad.zip").write_bytes(archive)
    d4r("zluda", "install", "--archive=bad.zip", "--into=a/b").expect(1, "outside the folder")
    assert list(contents(Path())) == [Path("bad.zip")]


def test_the_fixture_installs_only_when_asked_and_a_lost_file_is_named(zluda, capture):
    Path("build.tar.gz").write_bytes(
        tar_of({"zluda/libnvcuda.so": zluda.read_bytes(), "zluda/libnvml.so": b""})
    )
    Path("test_it.py").write_text(
        "def test_it(d4r_zluda):\n    assert d4r_zluda.library.is_file()\n"
    )
    run(*PYTEST).expect(1, "no ZLUDA was found")
    run(*PYTEST, "--d4r-install=build.tar.gz").expect(0, "1 passed")
    run_pytest("--d4r-capture=capture", "--d4r-zluda=build", "--d4r-frame=2").expect(
        0, "1 identical"
    )
    (installs_root() / "build" / "libnvml.so").unlink()
    d4r("doctor").expect(1, "has lost libnvml.so", "antivirus")


def install_version(number, into="build", **others):
    files = {"libnvcuda.so": f"version {number}".encode(), **others}
    Path(f"{number}.tar.gz").write_bytes(tar_of(files))
    return d4r("zluda", "install", f"--archive={number}.tar.gz", f"--into={into}")


def test_a_programs_folder_is_not_taken_for_an_outdated_install():
    Path("game").mkdir()
    for name in ("cudart.dll", "game.exe", "nvngx_dlssd.dll"):
        Path("game", name).write_text("mine")
    before = contents(Path("game"))
    install_version(1, into="game").expect(2, "did not make")
    assert contents(Path("game")) == before


def test_an_upgrade_deletes_only_what_is_as_it_was_installed():
    install_version(1, gone=b"ours", edited=b"ours").expect(0)
    mine = {"libnvcuda.so": b"patched", "edited": b"mine", "tools": b"mine", "sub/a.dll": b"mine"}
    for name, data in mine.items():
        Path("build", name).parent.mkdir(exist_ok=True)
        Path("build", name).write_bytes(data)
    Path("build/empty").mkdir()
    install_version(2, **{"tools/zoc": b"ours"}).expect(0, "replaced-1/libnvcuda.so")
    assert Path("build/libnvcuda.so").read_bytes() == b"version 2"
    Path("build/tools/zoc").write_bytes(b"rebuilt")
    d4r("zluda", "remove", "build").expect(0, "not your own files: edited")
    assert contents(Path("build")) == {
        Path("edited"): b"mine",
        Path("sub/a.dll"): b"mine",
        Path("tools/zoc"): b"rebuilt",
        Path("replaced-1/libnvcuda.so"): b"patched",
        Path("replaced-1/tools"): b"mine",
    }
    assert Path("build/empty").is_dir()


@pytest.fixture
def released():
    """The record that the first release wrote, and the files that it lists, written before it."""
    folder = installs_root() / "released"
    folder.mkdir(parents=True)
    for name in ("libnvcuda.so", "libnvml.so"):
        (folder / name).write_bytes(b"released")
    for name in ("libcuda.so", "libcuda.so.1"):
        (folder / name).symlink_to("libnvcuda.so")
    shutil.copy(Path(__file__).with_name("released_install") / "d4r-install.json", folder)
    time.sleep(0.02)  # longer than a tick of the file system's clock
    return folder


def test_an_install_of_the_first_release_opens_verifies_and_upgrades(released):
    assert locate("released").library == released / "libnvcuda.so"
    d4r("zluda", "list").expect(0, "sha256 0f44f870a744bddf")
    (released / "libcuda.so.1").unlink()
    d4r("zluda", "list").expect(0, "has lost libcuda.so.1")
    install_version(2, into=released).expect(0)
    assert installed("released") == dict.fromkeys(
        ("libnvcuda.so", "libcuda.so", "libcuda.so.1"), b"version 2"
    )
    d4r("zluda", "remove", "released").expect(0)
    assert not released.exists()


def test_a_file_changed_in_an_install_of_the_first_release_stays(released):
    (released / "libnvcuda.so").write_bytes(b"patched")
    os.utime(released / "libnvcuda.so", (0, 0))  # as `cp -p` of an older build does
    d4r("zluda", "remove", "released").expect(0, "not your own files: libnvcuda.so")
    assert contents(released) == {Path("libnvcuda.so"): b"patched"}


def test_the_fork_says_what_is_wrong_with_hip_path(site, monkeypatch):
    words = "zluda", "install", "--fork", f"--mirror={site}"
    monkeypatch.setenv("HIP_PATH", "sdk")
    d4r(*words).expect(2, "HIP_PATH is sdk, which is not a folder. Pass --rocm-version.")
    Path("sdk/bin").mkdir(parents=True)
    d4r(*words).expect(2, "HIP_PATH is sdk, which does not show its version")
    Path("sdk/bin/amdhip64_6.dll").touch()
    d4r(*words).expect(0, "fork-5e71745-rocm6")


def test_an_alias_is_made_where_a_symlink_silently_is_not(monkeypatch):
    monkeypatch.setattr(Path, "symlink_to", lambda *_: None)  # as under Wine 8
    install_version(1).expect(0)
    assert Path("build/libcuda.so.1").read_bytes() == b"version 1"


@pytest.mark.parametrize("option", ["--commit=abc1234", "--nightly", "--rocm-version=6"])
def test_an_option_that_would_choose_no_build_is_refused(option):
    d4r("zluda", "install", "--archive=absent.zip", option).expect(2, option.partition("=")[0])
