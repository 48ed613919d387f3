"""Where ZLUDA's archives are published, and downloading them under the system's trust store."""

import http.client
import io
import json
import os
import re
import ssl
import sys
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote, urlsplit

import tenacity
import truststore

from pytest_d4r.errors import BuildError, UsageError
from pytest_d4r.support import limits, progress
from pytest_d4r.support.files import reason, safe_name
from pytest_d4r.support.text import listing

FORK_COMMIT = "5e717459179dc272b7d7d23391f0fad66c7459cf"
_SITE = "https://github.com"
_API = "https://api.github.com"
_ROCM_VARIABLES = ("HIP_PATH", "ROCM_PATH", "D4R_ROCM_DIR")
_FORK_ARCHIVE = re.compile(r"ZLUDA(-nightly)?-windows-rocm\d+-amd64\.zip")


@dataclass(frozen=True)
class Release:
    place: str  # a URL or a file
    name: str  # of the install
    if_missing: str = "Check the address."

    @property
    def is_url(self) -> bool:
        return _is_url(self.place)

    @property
    def is_fork(self) -> bool:
        return bool(_FORK_ARCHIVE.search(self.place))


def _is_url(place: str) -> bool:
    return urlsplit(place).scheme in ("http", "https")


def archive(place: str) -> Release:
    path = urlsplit(place).path if _is_url(place) else place
    file = re.split(r"[/\\]", path)[-1]
    name = safe_name(re.sub(r"\.(zip|tgz|tar(\.\w+)?)$", "", file))
    return Release(place if _is_url(place) else os.path.abspath(place), name)


def upstream(tag: str, commit: str = "", mirror: str = "") -> Release:
    """The archive's name holds a commit. Without one, the release's page is asked."""
    system = "windows" if sys.platform == "win32" else "linux"
    hint = f"Is {tag} a tag at {_SITE}/vosen/ZLUDA/releases, with a {system} archive?"
    if commit:
        suffix = ".zip" if system == "windows" else ".tar.gz"
        file = f"zluda-{system}-{commit[:7]}{suffix}"
    else:
        names = _archive_names(tag, mirror, hint)
        file = next((name for name in names if name.startswith(f"zluda-{system}-")), "")
        if not file:
            raise BuildError(f"the release {tag} has no {system} archive, only: {listing(names)}")
    url = f"{mirror or _SITE}/vosen/ZLUDA/releases/download/{quote(tag, safe='')}/{quote(file)}"
    return Release(url, safe_name(f"upstream-{tag}"), if_missing=hint)


def _archive_names(tag: str, mirror: str, if_missing: str) -> list[str]:
    url = f"{mirror or _API}/repos/vosen/ZLUDA/releases/tags/{quote(tag, safe='')}"
    try:
        assets = json.loads(fetch_text(url, if_missing))["assets"]
        return [str(asset["name"]) for asset in assets]
    except (ValueError, KeyError, TypeError):
        raise BuildError(
            f"{url} gave no list of archives. Name the commit with --commit."
        ) from None


def fork(commit: str = "", rocm: str = "", *, nightly: bool = False, mirror: str = "") -> Release:
    commit = commit or os.environ.get("ZLUDA_HASH") or FORK_COMMIT
    nightly = nightly or os.environ.get("ZLUDA_NIGHTLY", "0") not in ("", "0")
    version, found_in = (rocm, "--rocm-version") if rocm else _detect_rocm()
    if not (major := re.match(r"\d+", version)):
        raise UsageError(f"{found_in} must give a ROCm version such as 6 or 6.2, not {version!r}")
    suffix = "-nightly" if nightly else ""
    build = "nightly build" if nightly else "build"
    path = f"rel.{quote(commit, safe='')}/ZLUDA{suffix}-windows-rocm{major[0]}-amd64.zip"
    return Release(
        place=f"{mirror or _SITE}/lshqqytiger/ZLUDA/releases/download/{path}",
        name=safe_name(f"fork-{commit[:7]}-rocm{major[0]}{suffix}"),
        if_missing=(
            f"This commit may have no {build} for ROCm {major[0]}, or that version "
            f"(from {found_in}) was misdetected. Give the right one with --rocm-version."
        ),
    )


def _detect_rocm() -> tuple[str, str]:
    """The version, and where it was found."""
    variables = [variable for variable in _ROCM_VARIABLES if os.environ.get(variable)]
    roots = [Path(os.environ[variable]) for variable in variables] or [Path("/opt/rocm")]
    for root in roots:
        if version := _rocm_version(root):
            return version, str(root)
    if not variables:
        raise UsageError("no ROCm or HIP SDK was found. Set HIP_PATH, or pass --rocm-version.")
    fault = "does not show its version" if roots[0].is_dir() else "is not a folder"
    raise UsageError(f"{variables[0]} is {roots[0]}, which {fault}. Pass --rocm-version.")


def _rocm_version(root: Path) -> str:
    if not root.is_dir():
        return ""
    stamp = root / ".info" / "version"
    text = stamp.read_text(errors="replace") if stamp.is_file() else root.resolve().name
    if match := re.search(r"\d+\.\d+", text):
        return match[0]
    # From version 6, the HIP SDK has its major version in the name of its runtime.
    runtimes = sorted(root.glob("bin/amdhip64_[0-9]*.dll"))
    return runtimes[-1].stem.removeprefix("amdhip64_") if runtimes else ""


_SILENCE_SECONDS = 60
_CHUNK = 1 << 20
_ATTEMPTS = 3
_FIRST_WAIT = 0.5  # seconds, doubled after each attempt


class _Passing(BuildError):
    """A failure that another attempt may not meet."""


class _NoDowngrade(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, req: urllib.request.Request, *rest: Any) -> Any:
        new_url = rest[-1]
        if req.type == "https" and not new_url.startswith("https:"):
            raise BuildError(f"{req.full_url} redirects to {new_url}, which is not HTTPS")
        return super().redirect_request(req, *rest)


def fetch_text(url: str, if_missing: str) -> bytes:
    target = io.BytesIO()
    download(url, target, if_missing, limits.TEXT_BYTES)
    return target.getvalue()


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(_Passing),
    stop=tenacity.stop_after_attempt(_ATTEMPTS),
    wait=tenacity.wait_exponential(_FIRST_WAIT),
    before_sleep=lambda _: progress.show("the download failed, and starts again"),
    reraise=True,
)
def download(
    url: str, target: IO[bytes], if_missing: str, limit: int = limits.ALLOCATION_BYTES
) -> None:
    """Replaces what `target` holds. `if_missing` is the advice for a file that is not there."""
    target.seek(0)
    target.truncate()
    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    opener = urllib.request.build_opener(urllib.request.HTTPSHandler(context=context), _NoDowngrade)
    try:
        with opener.open(url, timeout=_SILENCE_SECONDS) as reply:
            _copy(reply, target, url, limit)
    except urllib.error.HTTPError as error:
        error.close()
        raise _refusal(error, url, if_missing) from None
    except urllib.error.URLError as error:
        raise _failure(error.reason, url) from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise _failure(error, url) from None


def _copy(reply: http.client.HTTPResponse, target: IO[bytes], url: str, limit: int) -> None:
    promised = reply.length or 0
    size = 0
    shown_at = time.monotonic()
    while chunk := reply.read(_CHUNK):
        size = limits.check(size + target.write(chunk), limit, f"the size of {url}")
        if time.monotonic() > shown_at + 1:
            shown_at = time.monotonic()
            of_all = f" of {promised / 1e6:.1f}" if promised else ""
            progress.show(f"downloaded {size / 1e6:.1f}{of_all} MB")
    if size < promised:
        raise _Passing(
            f"the download of {url} was cut off at {size:,} of {promised:,} bytes. Try again."
        )
    if not size:
        raise BuildError(
            f"the download of {url} has 0 bytes. Is a proxy or an antivirus in the way?"
        )


def _refusal(error: urllib.error.HTTPError, url: str, if_missing: str) -> BuildError:
    answer = f"{url} answered {error.code} ({error.reason})."
    if error.code == HTTPStatus.NOT_FOUND:
        return BuildError(f"{answer} {if_missing}")
    is_busy = error.code == HTTPStatus.TOO_MANY_REQUESTS
    if is_busy or error.code >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return _Passing(f"{answer} Try again later.")
    return BuildError(f"{answer} Try again later.")


def _failure(cause: object, url: str) -> BuildError:
    if isinstance(cause, ssl.SSLCertVerificationError):
        return BuildError(
            f"the certificate of {url} is not trusted ({cause.verify_message}). Update the "
            "system's root certificates, or add your proxy's. Or download it elsewhere, and pass "
            "--archive."
        )
    words = reason(cause) if isinstance(cause, Exception) else cause
    return _Passing(f"the download of {url} failed or was cut off: {words}. Try again.")
