"""Downloads, verified against the operating system's trust store."""

import http.client
import io
import ssl
import time
import urllib.error
import urllib.request
from typing import IO, Any

import truststore

from pytest_d4r.errors import BuildError
from pytest_d4r.support import limits, progress
from pytest_d4r.support.files import reason

_SILENCE_SECONDS = 60
_CHUNK = 1 << 20


class _NoDowngrade(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, req: urllib.request.Request, *rest: Any) -> Any:
        if req.type == "https" and not rest[-1].startswith("https:"):
            raise BuildError(f"{req.full_url} redirects to {rest[-1]}, which is not HTTPS")
        return super().redirect_request(req, *rest)


def fetch_text(url: str, if_missing: str) -> bytes:
    download(url, target := io.BytesIO(), if_missing, limits.TEXT_BYTES)
    return target.getvalue()


def download(
    url: str, target: IO[bytes], if_missing: str, limit: int = limits.ALLOCATION_BYTES
) -> None:
    secure = urllib.request.HTTPSHandler(context=truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    try:
        with urllib.request.build_opener(secure, _NoDowngrade).open(
            url, timeout=_SILENCE_SECONDS
        ) as reply:
            promised, size, shown = reply.length or 0, 0, time.monotonic()
            while chunk := reply.read(_CHUNK):
                size = limits.check(size + target.write(chunk), limit, f"the size of {url}")
                if time.monotonic() > shown + 1:
                    shown = time.monotonic()
                    progress.show(
                        "downloaded "
                        f"{size / 1e6:.1f}{f' of {promised / 1e6:.1f}' * bool(promised)} MB"
                    )
    except urllib.error.HTTPError as error:
        error.close()
        hint = if_missing if error.code == 404 else "Try again later."
        raise BuildError(f"{url} answered {error.code} ({error.reason}). {hint}") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = (
            getattr(error, "reason", error) if isinstance(error, urllib.error.URLError) else error
        )
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise BuildError(
                f"the certificate of {url} is not trusted ({cause.verify_message}). Update the "
                "system's "
                "root certificates, or add your proxy's. Or download it elsewhere, and pass "
                "--archive."
            ) from None
        words = reason(cause) if isinstance(cause, Exception) else cause
        raise BuildError(
            f"the download of {url} failed or was cut off: {words}. Try again."
        ) from None
    if size < promised:
        raise BuildError(
            f"the download of {url} was cut off at {size:,} of {promised:,} bytes. Try again."
        )
    if not size:
        raise BuildError(
            f"the download of {url} has 0 bytes. Is a proxy or an antivirus in the way?"
        )
