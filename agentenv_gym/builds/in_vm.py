"""Building a Dockerfile in a VM of its own, which is restored from a chain of templates.

builder       BuildKit, started
with bases    that, with the images that the Dockerfile names
with prefix   that, after some first instructions that other Dockerfiles have too
"""

import logging
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from agentenv_gym.builds import instructions, prefixes, stubs
from agentenv_gym.builds.builder_image import builder_image
from agentenv_gym.builds.buildkit import BuildKit, MissingBase
from agentenv_gym.builds.log import BuildFailed, BuildTimedOut
from agentenv_gym.builds.prefixes import Prefix
from agentenv_gym.builds.source import Source
from agentenv_gym.builds.stubs import Stub
from agentenv_gym.errors import GuestError, LimitExceeded, SandboxOSError
from agentenv_gym.host import cpu
from agentenv_gym.images import catalog, reference
from agentenv_gym.images.convert import Converter
from agentenv_gym.images.image import BUILD_CACHE, IMAGES, Image, InvalidImage
from agentenv_gym.sandbox.templates.build import Template, WithImages, derived_template, save
from agentenv_gym.sandbox.templates.containers import Containers
from agentenv_gym.sandbox.vm.bundle import TEMPLATES, Manifest, Origin
from agentenv_gym.sandbox.vm.machine import Machine
from agentenv_gym.settings import Settings, VmSettings
from agentenv_gym.storage.local.cache import Cache, fingerprint
from agentenv_gym.storage.manifests.built import Built
from agentenv_gym.storage.stores import store_of
from agentenv_gym.vmm import open_backend

logger = logging.getLogger(__name__)

MAX_BASES = 8

_MAX_VCPUS = 4
_EXPORT_SECONDS = 3600.0
_TOP_LAYER = "top_layer"

_Converted = Mapping[str, Built[Image]]
"""Images that we have, by the chain id of the top layer that stands for each in a builder."""


@dataclass(frozen=True)
class _Builder:
    """A saved builder, with the stubs that it has by the names of their bases."""

    template: Template
    stubs: Mapping[str, Stub]
    converted: _Converted


class Build:
    """One build of one Dockerfile."""

    def __init__(
        self, settings: Settings, source: Source, seconds: float, show: Callable[[str], None]
    ) -> None:
        self._node, self._vm = settings.node, _vm_settings(settings)
        self._source, self._seconds, self._show = source, seconds, show

    def into(self, folder: Path) -> Image:
        """Build the image, and put its layers in an empty folder."""
        try:
            shared = prefixes.shared(store_of(self._node), self._source)
            based = self._with_last_base(self._started())
            while True:
                try:
                    return self._build(self._with_prefixes(based, shared), folder)
                except MissingBase as missing:
                    based = self._with_base(based, missing.name)
        except (BuildFailed, GuestError, LimitExceeded, SandboxOSError) as error:
            hint = self._source.line_ending_hint()
            raise InvalidImage(f"cannot build {self._source}: {error}{hint}".strip()) from error

    def _build(self, builder: _Builder, folder: Path) -> Image:
        with self._restored(builder.template) as machine:
            buildkit = BuildKit(machine.guest)
            buildkit.build(self._source, None, builder.stubs, self._seconds, self._show)
            return self._export(buildkit, builder.converted, folder)

    def _started(self) -> _Builder:
        template = derived_template(
            self._node,
            self._vm,
            builder_image(Cache.of(self._node)),
            "builder",
            lambda guest, _: BuildKit(guest).start(),
            Containers(spare_drives=MAX_BASES),
        )
        return _Builder(template, {}, {})

    def _with_last_base(self, builder: _Builder) -> _Builder:
        """Add the last stage's base if it is plain to see, which spares BuildKit asking for it."""
        _, found = instructions.split(self._source.text)
        stages = [each.arguments for each in found if each.keyword == "FROM" and each.arguments]
        own_names = {"scratch", *(words[-1].lower() for words in stages if words[1:])}
        name = stages[-1][0] if stages and not self._source.target else "scratch"
        if name.lower() in own_names or set(name) & set("$@\"'"):
            return builder
        return self._with_base(builder, str(reference.parse(name)))

    def _with_base(self, builder: _Builder, name: str) -> _Builder:
        if name in builder.stubs or len(builder.stubs) == MAX_BASES:
            raise BuildFailed(f"it cannot use {name}: a Dockerfile may name {MAX_BASES} images")
        if not isinstance(reference.parse(name), reference.InRegistry):
            raise BuildFailed(
                f"FROM {name} would read this host's files. Name the image in the setting "
                'image_map, or set builder="host" if you trust the Dockerfile.'
            )
        image, drive = catalog.named(self._node, name), len(builder.stubs) + 1
        stub = Stub(image.key, catalog.config_of(image), self._vm)

        def add(folder: Path) -> Manifest:
            with self._restored(WithImages(builder.template, {drive: image})) as machine:
                BuildKit(machine.guest).add_base(stub, drive)
                return save(self._node, self._vm, machine, folder, {})

        # Two names may stand for one image, which then keeps its first drive.
        is_there = stub.chain_id in builder.converted
        template = builder.template if is_there else self._template(builder, stub.archive, add)
        converted = {**builder.converted, stub.chain_id: image}
        return _Builder(template, {**builder.stubs, name: stub}, converted)

    def _with_prefixes(self, based: _Builder, shared: list[Prefix]) -> _Builder:
        builder = based
        for prefix in shared:
            try:
                builder = self._with_prefix(based, builder, prefix)
            except BuildTimedOut:
                raise
            except BuildFailed as error:
                # It may be a stage that the whole Dockerfile skips. If not, that fails too.
                logger.debug("The first instructions of %s failed: %s", self._source, error)
                break
        return builder

    def _with_prefix(self, based: _Builder, shorter: _Builder, prefix: Prefix) -> _Builder:
        def run(folder: Path) -> Manifest:
            source = replace(self._source, inline=prefix.text, target="")
            with self._restored(shorter.template) as machine:
                buildkit = BuildKit(machine.guest)
                buildkit.build(source, prefix.files, based.stubs, self._seconds, self._show)
                labels = {_TOP_LAYER: "".join(buildkit.result()[1][-1:])}
                return save(self._node, self._vm, machine, folder, labels)

        def export(folder: Path) -> Image:
            with self._restored(template) as machine:
                return self._export(BuildKit(machine.guest), shorter.converted, folder)

        names = {name: stub.name for name, stub in based.stubs.items()}
        template = self._template(based, [prefix.digest, names], run)
        top_layer = template.record().labels[_TOP_LAYER]
        key = IMAGES + BUILD_CACHE + fingerprint([template.key, top_layer])
        converted = {top_layer: Built(self._node, key, Image, export), **shorter.converted}
        return _Builder(template, based.stubs, converted)

    def _export(self, buildkit: BuildKit, converted: _Converted, folder: Path) -> Image:
        """Convert the image that was built last. Only the layers that we lack leave the VM."""
        config, layers = buildkit.result()
        known = max((n + 1 for n, layer in enumerate(layers) if layer in converted), default=0)
        converter = Converter(str(self._source), folder)
        if known:
            base = converted[layers[known - 1]].lay_out(folder)
            converter.start_from(base, Cache.of(self._node))
            config = stubs.without_lent_variables(config, base.config or {}, self._vm)
        for number, layer in enumerate(layers[known:], start=1):
            self._show(f"converting layer {number} of {len(layers) - known}")
            # A tar archive takes more room than its files do.
            max_bytes = 2 * (self._vm.disk_mib << 20)
            converter.add_overlay(buildkit.layer(layer, max_bytes, _EXPORT_SECONDS))
        return converter.finish(config)

    def _template(
        self, parent: _Builder, inputs: object, build: Callable[[Path], Manifest]
    ) -> Template:
        key = TEMPLATES + BUILD_CACHE + fingerprint([parent.template.key, inputs])
        return Built(self._node, key, Manifest, build)

    def _restored(self, origin: Origin) -> closing[Machine]:
        return closing(Machine.restore(origin, self._node, self._vm))


def _vm_settings(settings: Settings) -> VmSettings:
    is_parallel = open_backend(settings.node).runs_cpus_in_parallel
    return VmSettings(
        vcpus=min(cpu.count(), _MAX_VCPUS) if is_parallel else 1,
        memory_mib=settings.build_memory_mib,
        disk_mib=settings.build_disk_mib,
        network=settings.build_network or "none",
        allowed_hosts=settings.allowed_hosts if settings.build_network == "allowlist" else (),
        guest_variables=settings.guest_variables,
        ca_file=settings.ca_file,
        privileged=True,
    )
