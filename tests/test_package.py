import pytest

import agentenv_gym
from tests.support import command, printed_by


def test_importing_and_making_an_env_load_no_heavy_library():
    code = """
    import sys, agentenv_gym, gymnasium
    gymnasium.make("AgentEnv/Shell-v0")
    print([name for name in ("ray", "torch", "boto3", "trl") if name in sys.modules])
    """
    assert printed_by(code) == "[]"


def test_a_missing_extra_is_named_with_its_install_command():
    code = """
    import sys, agentenv_gym
    sys.modules["trl"] = None
    try:
        import agentenv_gym.integrations.trl
    except ImportError as error:
        print(isinstance(error, agentenv_gym.AgentEnvError), error)
    """
    printed = printed_by(code)
    assert printed.startswith("True") and printed.endswith("pip install 'agentenv-gym[trl]'")


@pytest.mark.parametrize(
    "imports",
    [
        "import agentenv_gym, gymnasium",
        "import gymnasium, agentenv_gym",
        "import agentenv_gym, importlib.util as u; u.find_spec('gymnasium'); import gymnasium",
        "from agentenv_gym import ShellEnv; import gymnasium",
    ],
)
def test_the_ids_are_registered_whichever_is_imported_first(imports):
    code = f"{imports}; print(*(x for x in gymnasium.registry if x.startswith('AgentEnv')))"
    assert printed_by(code) == "AgentEnv/Shell-v0 AgentEnv/Menu-v0"


def test_every_public_name_is_listed_and_can_be_imported():
    assert set(agentenv_gym.__all__) <= set(dir(agentenv_gym))
    assert [getattr(agentenv_gym, x).__name__ for x in agentenv_gym.__all__] == agentenv_gym.__all__
    assert not hasattr(agentenv_gym, "Sandboxes")


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        ("--help", {"numpy", "pydantic", "gymnasium"}),
        ("tasks list shell-basics", {"gymnasium"}),
        ("snapshots list", {"gymnasium"}),
        ("view --help", {"gymnasium"}),
        ("bench --help", set()),
    ],
)
def test_a_command_imports_no_heavy_library_that_it_does_not_need(arguments, unwanted):
    result = command(*arguments.split(), PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "typer" in imported
    assert not imported & {"ray", "boto3", "openai", *unwanted}
