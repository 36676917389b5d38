"""Install conda-forge's MinIO, the tests' S3 server, into the folder given."""

import asyncio
import os
import sys

import rattler


async def install(folder: str) -> None:
    system = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], ["minio-server"], virtual_packages=system)
    await rattler.install(records, folder, show_progress=False)


asyncio.run(install(sys.argv[1]))
# rattler's threads can crash the interpreter while it shuts down.
os._exit(0)
