"""The ids that `gym.make` and `gym.make_vec` know."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

SHELL_ID = "AgentEnv/Shell-v0"
MENU_ID = "AgentEnv/Menu-v0"


def register_on_import() -> None:
    """Register the ids now if Gymnasium has been imported, and otherwise as soon as it is."""
    if "gymnasium" in sys.modules:
        register(importlib.import_module("gymnasium"))
    else:
        sys.meta_path.insert(0, _ImportHook())


def register(gym: ModuleType) -> None:
    for name, kind in (SHELL_ID, "Shell"), (MENU_ID, "Menu"):
        if name not in gym.registry:
            gym.register(
                name,
                entry_point=f"agentenv_gym.env:{kind}Env",
                vector_entry_point=f"agentenv_gym.vector:make_{kind.lower()}_envs",
                # A menu's first observation may be drawn in the guest, which no seed reaches.
                nondeterministic=name == MENU_ID,
                # The env makes these checks itself, and raises our own errors.
                order_enforce=False,
                disable_env_checker=True,
            )


class _ImportHook:
    """Has Gymnasium's loader call `register` when it has run the module.

    Gymnasium has no plug-ins, and wrapt's hook takes longer to import than our whole command line.
    """

    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != "gymnasium" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                # The loader of an archive serves other modules too.
                if module.__name__ == name:
                    register(module)

            loader.exec_module = execute_and_register
        return spec
