"""A start that reads its image on demand, against one that downloads all of it first."""

import os
import tempfile
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest import mock

from agentenv_gym import Sandbox
from agentenv_gym.bench.services.proxy import Proxy
from agentenv_gym.bench.studies.support import MIB, run
from agentenv_gym.images import catalog
from agentenv_gym.settings import Settings
from agentenv_gym.storage.helper import views

_ENDPOINT = "AWS_ENDPOINT_URL"
# A file helper unmounts a few seconds after its last VM has ended.
_UNMOUNT_SECONDS = 8


def on_demand(image: str, gigabits: float = 1.0) -> None:
    """Start an image with an empty cache, from an S3 server behind a link of limited speed."""
    node = Settings.load().node
    if not (node.has_shared_store and os.environ.get(_ENDPOINT, "").startswith("http://")):
        raise SystemExit(f"set AGENTENV_STORE to s3://BUCKET, and {_ENDPOINT} to http://HOST:PORT")
    with ExitStack() as stack:
        caches = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback(time.sleep, _UNMOUNT_SECONDS)
        proxy = stack.enter_context(Proxy(os.environ[_ENDPOINT]))
        os.environ[_ENDPOINT] = f"http://{proxy.address}"
        Sandbox(image).close()
        size = catalog.named(node, image).record().size
        proxy.bytes_per_second = gigabits * 1e9 / 8
        print(f"an image of {size / MIB:.0f} MiB, at {gigabits:g} Gbit/s")
        times = {}
        for name, cache, manner in (
            ("on demand", "lazy", nullcontext()),
            ("a second VM", "lazy", nullcontext()),
            ("whole", "whole", mock.patch.object(views, "can_serve", lambda cache: False)),
        ):
            proxy.sent, started = 0, time.perf_counter()
            with manner:
                box = stack.enter_context(Sandbox(image, cache_dir=caches / cache))
            run(box, "ls /")
            times[name] = seconds = time.perf_counter() - started
            # What was being fetched ahead counts too.
            time.sleep(1)
            print(f"{name}: {seconds:.2f} s, {proxy.sent / MIB:.2f} MiB ({proxy.sent / size:.1%})")
        print(f"ratio of the times: {times['whole'] / times['on demand']:.1f}")
