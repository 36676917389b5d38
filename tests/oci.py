"""Images for tests, as OCI layouts."""

import gzip
import hashlib
import io
import json
import shutil
import subprocess
import tarfile
from pathlib import Path

import zstandard

from tests.support import ROOT, with_libraries

DEBIAN = ROOT / ".venv/debian.tar"
WITH_PYTEST = ROOT / ".venv/debian-with-pytest.tar"
HELLO = ROOT.parent / "shared/data/overlaybd-hello"
HELLO_SHA256 = "d3f7d10e296e5c626ea78539cb38cd8dffd043bea3627da35ce3b20c0ac68014"

TYPES = "application/vnd.oci.image"
PACKERS = {"": bytes, "+gzip": lambda x: gzip.compress(x, 1), "+zstd": zstandard.compress}


def entry(name, data=b"", kind=tarfile.REGTYPE, mode=0o644, xattrs=(), **fields):
    member = tarfile.TarInfo(name)
    member.type, member.mode, member.size, member.mtime = kind, mode, len(data), 1_700_000_000
    member.pax_headers = {
        f"SCHILY.xattr.{key}": value.decode(errors="surrogateescape")
        for key, value in dict(xattrs).items()
    }
    for key, value in fields.items():
        setattr(member, key, value)
    return member, data


def folder(name, mode=0o755, **fields):
    return entry(name, kind=tarfile.DIRTYPE, mode=mode, **fields)


def link(name, target, kind=tarfile.SYMTYPE):
    return entry(name, kind=kind, linkname=target)


def layer(*entries):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.PAX_FORMAT) as tar:
        for member, data in entries:
            tar.addfile(member, io.BytesIO(data))
    return archive.getvalue()


def busybox():
    program = Path(shutil.which("busybox"))
    applets = set(subprocess.check_output([program, "--list"], text=True).split()) - {"busybox"}
    return layer(
        folder("bin"),
        folder("tmp", 0o1777),
        entry("bin/busybox", program.read_bytes(), mode=0o755),
        *(link(f"bin/{name}", "busybox") for name in sorted(applets)),
    )


def programs(**names):
    """Return a layer with programs of this host, each under a name, and their libraries."""
    files = {}
    for name, original in names.items():
        program, *libraries = with_libraries(original)
        files |= {f"/bin/{name}": program} | {path: path for path in libraries}
    return layer(*(entry(x[1:], Path(y).read_bytes(), mode=0o755) for x, y in files.items()))


def debian(path=DEBIAN):
    assert path.exists(), f"{path} is missing: `make test` makes it"
    return path.read_bytes()


def layout(path, *layers, packers=("",), platforms=("amd64",), **config):
    """Write an image with the tag `latest`. Several platforms make an index."""
    (path / "blobs/sha256").mkdir(parents=True, exist_ok=True)

    def blob(kind, data):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        (path / "blobs/sha256" / digest(data)[7:]).write_bytes(data)
        return {"mediaType": f"{TYPES}.{kind}", "digest": digest(data), "size": len(data)}

    def document(kind, **fields):
        return blob(kind, {"schemaVersion": 2, "mediaType": f"{TYPES}.{kind}", **fields})

    ends = [packers[n % len(packers)] for n in range(len(layers))]
    packed = [
        blob(f"layer.v1.tar{end}", PACKERS[end](x)) for end, x in zip(ends, layers, strict=True)
    ]
    rootfs = {"type": "layers", "diff_ids": list(map(digest, layers))}
    manifests = []
    for architecture in platforms:
        platform = {"os": "linux", "architecture": architecture}
        described = blob("config.v1+json", platform | {"config": config, "rootfs": rootfs})
        manifest = document("manifest.v1+json", config=described, layers=packed)
        manifests.append(manifest | {"platform": platform})
    top = document("index.v1+json", manifests=manifests) if platforms[1:] else manifests[0]
    top["annotations"] = {"org.opencontainers.image.ref.name": "latest"}
    (path / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [top]}))
    (path / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return f"oci:{path}:latest"


def archive(source, path):
    """Write what `docker save` would."""
    subprocess.run(["skopeo", "copy", "-q", source, f"docker-archive:{path}:saved:1"], check=True)
    return f"docker-archive:{path}"


def unpacked_by_umoci(source, path):
    image = source.removeprefix("oci:")
    subprocess.run(["umoci", "raw", "unpack", "--image", image, path], check=True, umask=0o022)
    return path


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"
